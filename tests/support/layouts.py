"""Between NumPy's views and the layouts that the worker's plans take."""

import numpy as np

from teletensor_protocol.layout import Layout


def storage_of(array):
    """The flat array that a view lies in."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.reshape(-1, order="A")


def layout_of(array):
    offset = (array.ctypes.data - storage_of(array).ctypes.data) // array.itemsize
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Layout(array.dtype, offset, array.shape, strides)


def view_of(storage, layout):
    """Raises ValueError if the layout reaches outside."""
    steps = [stride * layout.dtype.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype, storage.view(np.uint8), layout.start, steps)
