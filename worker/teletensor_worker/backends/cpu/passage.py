"""A passage in shared memory."""

import contextlib
import mmap
import os
from typing import Self

import numpy as np

from teletensor_protocol.nameless import nameless_file
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.passage import Key, Passage


class SharedPassage(Passage):
    slots = 4
    slot_bytes = 2 << 20

    def __init__(self, descriptor: int, access: int) -> None:
        self._memory = mmap.mmap(descriptor, self.slots * self.slot_bytes, access=access)
        self._filled: set[int] = set()
        self.key = Key(b"", [])

    @classmethod
    def create(cls) -> Self:
        descriptor = nameless_file(cls.slots * cls.slot_bytes)
        try:
            passage = cls(descriptor, mmap.ACCESS_WRITE)
        except BaseException:
            os.close(descriptor)
            raise
        passage.key = Key(b"", [descriptor])
        return passage

    @classmethod
    def open(cls, key: Key) -> Self:
        if len(key.descriptors) != 1:
            raise OSError("the other worker has another backend")
        return cls(key.descriptors[0], mmap.ACCESS_READ)

    def put(self, slot: int, array: Array) -> None:
        self._filled.add(slot)
        self._like(array, slot)[...] = array

    def get(self, slot: int, array: Array) -> None:
        array[...] = self._like(array, slot)

    def give_back(self, slot: int) -> None:
        if slot in self._filled:
            self._filled.remove(slot)
            with contextlib.suppress(OSError):  # Not every kernel can.
                self._memory.madvise(mmap.MADV_REMOVE, slot * self.slot_bytes, self.slot_bytes)

    def close(self) -> None:
        self._memory.close()
        for descriptor in self.key.descriptors:
            os.close(descriptor)

    def _like(self, array: Array, slot: int) -> Array:
        return np.ndarray(array.shape, array.dtype, self._memory, slot * self.slot_bytes)
