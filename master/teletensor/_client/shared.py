"""Memory that we share with a worker that we started, for bulk data.

It has no name in any file system, so it is gone with the last of the two, however they end.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Callable
from typing import Self

from teletensor_protocol import board, copying, limits
from teletensor_protocol.nameless import nameless_file

SLOT_BYTES = copying.THREADS * copying.PIECE_BYTES
# A window for what is in flight, and another for what has been read but not yet copied out.
_SLOTS = 2 * limits.WINDOW_BYTES // SLOT_BYTES


class Slot:
    """A part of the memory. It is ours alone until this object is collected."""

    __slots__ = ("__weakref__", "data", "offset")

    def __init__(self, offset: int, data: memoryview) -> None:
        self.offset = offset
        self.data = data


class SharedMemory:
    """A context manager, in which `fd` can be passed to a child. It takes no room until used."""

    def __init__(self) -> None:
        self.fd = nameless_file(_SLOTS * SLOT_BYTES + board.BYTES)
        try:
            self._memory = memoryview(mmap.mmap(self.fd, 0))
        except BaseException:
            os.close(self.fd)
            raise
        self.board = board.Board(self._memory) if board.IS_SAFE else None
        # Nothing has to give a slot back, so no error and no Ctrl-C can lose one.
        self._holders: list[Callable[[], Slot | None]] = [lambda: None] * _SLOTS
        self._lock = threading.Lock()

    def lease(self, nbytes: int) -> Slot | None:
        """None if all are taken. The socket will do instead."""
        count, free = -(-nbytes // SLOT_BYTES), 0  # A long one takes several in a row.
        if not self._lock.locked():  # Its holder may be this thread, under a signal handler.
            with self._lock:
                holders = self._holders
                for end, holder in enumerate(holders, 1):
                    free = free + 1 if holder() is None else 0
                    if free == count:
                        offset = (end - count) * SLOT_BYTES
                        slot = Slot(offset, self._memory[offset : offset + nbytes])
                        holders[end - count : end] = [weakref.ref(slot)] * count
                        return slot
        return None

    def release(self) -> None:
        """Gives the memory back as soon as no slot is in use."""
        self._holders, self._memory, self.board = [], memoryview(b""), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self.fd)
