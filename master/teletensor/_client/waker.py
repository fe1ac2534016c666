"""Lets a thread or a task sleep until a socket stirs or another thread wakes it."""

import contextlib
import io
import os
import socket
import threading
import weakref
from collections.abc import Callable, Sequence

from teletensor_protocol import polling
from teletensor_protocol.sockets import POLLIN

_RING = (1).to_bytes(8, "little")


class Waker:
    def __init__(self) -> None:
        self._ends: tuple[io.RawIOBase, ...]
        fd: int | None
        if hasattr(os, "eventfd"):  # One descriptor serves for both ends.
            fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._ends = (io.FileIO(fd, "r+", closefd=False),)  # Or it would warn at the exit.
        else:
            fd, self._ends = None, tuple(map(_as_file, socket.socketpair()))
        self.close = weakref.finalize(self, _close, self._ends, fd)
        self.close.atexit = False
        self._ear = self._ends[-1].fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # It is closed.
            self._ends[0].write(_RING)

    def sleep(self, fd: int, seconds: float, also: Sequence[int] = (), *, awake: float = 0) -> bool:
        """Returns whether `fd` has stirred. It wakes for `also` too."""
        watched: polling.Watched = [(fd, POLLIN), (self._ear, POLLIN)]
        for other in also:
            watched.append((other, POLLIN))
        stirred = False
        for ready, _ in polling.poll(watched, seconds, awake=awake):
            stirred |= ready == fd
            if ready == self._ear:
                self._ends[-1].read(4096)
        return stirred


def _close(ends: Sequence[io.RawIOBase], fd: int | None) -> None:
    for end in ends:
        end.close()
    if fd is not None:
        os.close(fd)


def _as_file(end: socket.socket) -> io.RawIOBase:
    with end:  # The file keeps it open.
        end.setblocking(False)
        return end.makefile("rwb", buffering=0)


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
