"""Lets a thread or a task sleep until a socket stirs or another thread wakes it."""

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Callable

import zmq

from teletensor_protocol import polling

_POLLIN = int(zmq.POLLIN)


class Waker:
    def __init__(self) -> None:
        self._bell, self._ear = socket.socketpair()
        for end in (self._bell, self._ear):
            end.setblocking(False)
            weakref.finalize(self, end.close).atexit = False
        self._ear_fd = self._ear.fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # It has been rung enough, or is closed.
            self._bell.send(b"!")

    def close(self) -> None:
        self._bell.close()
        self._ear.close()

    def sleep(
        self, fd: int, seconds: float, *, eager: bool = False, also: int | None = None
    ) -> bool:
        """Returns whether `fd` has stirred. It wakes for `also` too."""
        watched = [(fd, _POLLIN), (self._ear_fd, _POLLIN)]
        if also is not None:
            watched.append((also, _POLLIN))
        stirred = False
        for ready, _ in polling.poll(watched, seconds, eager=eager):
            stirred |= ready == fd
            if ready == self._ear_fd:
                self._ear.recv(4096)
        return stirred


class TaskWaker:
    """For the running asyncio task, which wants to be woken only once `ready`."""

    def __init__(self, ready: Callable[[], bool]) -> None:
        import asyncio  # It takes a while to load, and whoever comes here has done so.

        self._ready = ready
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        if self._ready():
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._woken.set)

    async def sleep(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            self._woken.clear()
            timer.cancel()


_threads = threading.local()


def own_waker() -> Waker:
    """The calling thread's."""
    try:
        waker: Waker = _threads.waker
    except AttributeError:
        waker = _threads.waker = Waker()
    return waker


if hasattr(os, "register_at_fork"):  # Or a forked child would steal its parent's calls.
    os.register_at_fork(after_in_child=lambda: vars(_threads).clear())
