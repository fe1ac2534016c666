"""Prepared copies, for ops that must bring an operand into a form that they take."""

from collections.abc import Callable

import cupy

from teletensor_protocol.layout import Layout
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.gpu import Gpu


def _array(layout: Layout, address: int) -> Array:
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 0, None), 0)
    steps = [stride * layout.dtype.itemsize for stride in layout.strides]
    return cupy.ndarray(layout.shape, layout.dtype, pointer, steps)


def prepare_copy(gpu: Gpu, target: Layout, source: Layout) -> Callable[[int, int], None]:
    return lambda to, of: cupy.copyto(_array(target, to), _array(source, of), casting="unsafe")


def prepare_sum(gpu: Gpu, target: Layout, source: Layout) -> Callable[[int, int], None]:
    """Adds the source to the target."""
    return lambda to, of: _array(target, to).__iadd__(_array(source, of))
