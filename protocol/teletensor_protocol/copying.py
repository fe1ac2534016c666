"""Copies chunks as fast as the memory allows."""

import functools
import os
import threading
from queue import SimpleQueue  # Unlike an executor's locks, it cannot be left locked by Ctrl-C.
from typing import TypeAlias

import numpy as np

from teletensor_protocol import cores
from teletensor_protocol.codec import HostArray

# One core fills new pages at a fraction of what the memory takes. The other end needs cores too.
THREADS = min(max(cores.COUNT // 2, 1), 4)
PIECE_BYTES = 2 << 20  # For each thread: a huge page, and worth waking for.

_Task: TypeAlias = tuple[HostArray, HostArray, object, SimpleQueue[BaseException | None]]


@functools.cache
def keep_freed_chunks() -> None:
    """Stops glibc from giving each chunk's pages back, only to fault them in for the next.

    That takes longer than all of a chunk's copies together. glibc keeps up to twice the largest
    block that it has ever freed, if that was under 32 MiB. So it is enough to free one, untouched,
    as any program that works with arrays does sooner or later.
    """
    np.empty(30 << 20, np.uint8)


def copy(out: HostArray, source: HostArray, owner: object = None) -> None:
    """`out[...] = source`, of one shape. `owner` lives until that is over, even after Ctrl-C."""
    count = min(round(out.nbytes / PIECE_BYTES), THREADS)
    if count < 2:
        out[...] = source
        return
    dim = next((dim for dim, size in enumerate(out.shape) if size >= count), 0)
    ours, *others = zip(
        np.array_split(out, count, dim), np.array_split(source, count, dim), strict=True
    )
    done: SimpleQueue[BaseException | None] = SimpleQueue()
    for piece in others:
        _helpers().put((*piece, owner, done))
    np.copyto(*ours)
    for error in [done.get() for _ in others]:
        if error:
            raise error


@functools.cache
def _helpers() -> SimpleQueue[_Task]:
    tasks: SimpleQueue[_Task] = SimpleQueue()
    for _ in range(THREADS - 1):
        threading.Thread(target=_help, args=[tasks], name="teletensor-copy", daemon=True).start()
    return tasks


def _help(tasks: SimpleQueue[_Task]) -> None:
    while True:
        out, source, owner, done = tasks.get()
        failure = None
        try:
            np.copyto(out, source)
        except Exception as error:
            failure = error
        del out, source, owner
        done.put(failure)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.cache_clear)
