"""Launches `search.cu`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.kernel import ADDRESS, Kernel
from teletensor_worker.backends.cuda.topk import order_of

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu, Launch

THREADS = 256  # As in search.cu.


def _kernel(itemsize: int, items: str) -> Kernel:
    return Kernel("search.cu", f"search_sorted<u{8 * itemsize}, {items}>")


def prepare(gpu: Gpu, out: Layout, sequence: Layout, values: Layout, right: bool) -> Launch:
    """Returns a function of the three addresses. The inputs have one dtype, and are not empty."""
    length, (*rows, step) = sequence.shape[-1], sequence.strides
    of_sequence = (*rows, 0) if rows else [0] * len(out.shape)
    axes = space.axes_of(out.shape, out.strides, of_sequence, values.strides)
    items = space.pack(axes, 3, length * max(abs(step), 1))
    kernel = _kernel(values.dtype.itemsize, items.type)
    return gpu.prepare(
        *(kernel, space.ceil_div(items.items, THREADS), THREADS),
        *(*[ADDRESS] * 3, items.argument, order_of(values.dtype, False)),
        *(np.int64(length), np.int64(step), np.bool_(right)),
    )


def variants() -> Iterator[Kernel]:
    yield from (_kernel(2, "Space<i32, 1, 3>"), _kernel(8, "Space<i64, 2, 3>"))
