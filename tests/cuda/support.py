"""Puts NumPy's views on the GPU with their strides and alignment, for prepared launches."""

import numpy as np

from tests.support.layouts import layout_of, storage_of, view_of


class Placed:
    """A copy of the whole storage that a view lies in."""

    def __init__(self, gpu, array):
        self.layout = layout_of(array)
        host = storage_of(array).view(np.uint8)
        self._memory = gpu.empty(host.size, np.uint8)
        self._memory.set(host)
        self.address = gpu.address(self._memory) + self.layout.start

    def get(self):
        return view_of(self._memory.get(), self.layout)


def poisoned(gpu, shape, dtype):
    """An output in which an element that is not written will show."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xCD
    return Placed(gpu, array)
