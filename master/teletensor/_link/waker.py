"""Lets a thread sleep until a socket stirs or another thread wakes it."""

import contextlib
import os
import socket
import threading
import weakref

import zmq

from teletensor_protocol import polling

_POLLIN = int(zmq.POLLIN)


class Waker:
    def __init__(self) -> None:
        self._bell, self._ear = socket.socketpair()
        for end in (self._bell, self._ear):
            end.setblocking(False)
            weakref.finalize(self, end.close).atexit = False

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell.send(b"!")

    def sleep(self, fd: int, seconds: float, *, eager: bool = False) -> None:
        ear = self._ear.fileno()
        watched = [(fd, _POLLIN), (ear, _POLLIN)]
        for ready, _ in polling.poll(watched, seconds, eager=eager):
            if ready == ear:
                self._ear.recv(4096)


_threads = threading.local()


def own_waker() -> Waker:
    """The calling thread's. A forked child gets a new one, or it would steal its parent's calls."""
    if getattr(_threads, "pid", None) != os.getpid():
        _threads.waker = Waker()
        _threads.pid = os.getpid()
    waker: Waker = _threads.waker
    return waker
