"""Launches `kth.cu`. Lines that run across memory are first copied, some at a time, into rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from teletensor_protocol.blocks import blocks, shape_of
from teletensor_protocol.layout import Layout, Shape
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.divisor import struct
from teletensor_worker.backends.cuda.generator.mapping import prepare_copy
from teletensor_worker.backends.cuda.kernel import ADDRESS, VECTOR_BYTES, Kernel
from teletensor_worker.backends.cuda.space import ceil_div, power_of_two
from teletensor_worker.backends.cuda.topk import order_of

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

# As in kth.cu.
MAX_THREADS = 256
BINS_EACH = 8
THREAD_ELEMENTS = 16  # In one turn of a pass.
MEETING_BYTES = 72 + 8 * MAX_THREADS * (BINS_EACH + 2)

MAX_RANKS = 8  # Each is a search of its own, so for more a sort is quicker.
COUNTING_LENGTH = 32  # Counting takes the square of the length, but a thread and not a warp.
BLOCK_LENGTH = 1 << 16  # Longer lines are shared between blocks, unless there are plenty.
BLOCKS_EACH = 8  # So many fill a multiprocessor.
MAX_PART_LENGTH = 1 << 30  # A block counts in 32 bits.
COPY_BYTES = 32 << 20

# Takes the addresses of the values, the indices or null, the lines and the ranks. With null
# ranks, whose strides must be 0, it finds medians.
Select: TypeAlias = Callable[[int, int, int, int], None]


def prepare(gpu: Gpu, out: Layout, x: Layout, ranks: Layout, budget: int = COPY_BYTES) -> Select:
    """The values and the indices both lie as `out` does. Nothing is empty."""
    *outer, length = x.shape
    width = x.dtype.itemsize
    if x.strides[-1] == 1 or length <= MAX_THREADS or length * width > budget:
        return _prepare(gpu, out, x, ranks)

    @functools.cache
    def prepare_piece(shape: Shape, lead: int) -> tuple[Callable[[int, int], None], Select]:
        rows, cut = Layout.contiguous(x.dtype, (*shape, length)), (*shape, out.shape[-1])
        copy = prepare_copy(gpu, rows, x._replace(offset=lead, shape=rows.shape))
        return copy, _prepare(gpu, out._replace(shape=cut), rows, ranks._replace(shape=cut))

    axes = space.axes_of(tuple(outer), *(each.strides[:-1] for each in (out, x, ranks)))
    pieces, most = [], min(budget // (length * width), math.prod(outer))
    for block in blocks(outer, most):
        starts = space.corner(block, axes, 3)
        lead = (x.offset + starts[1]) % VECTOR_BYTES
        pieces.append((prepare_piece(shape_of(block), lead), starts))

    def select(values: int, indices: int, x: int, ranks: int) -> None:
        rows = gpu.empty(most * length * width, np.uint8)
        for (copy, search), (in_out, in_x, in_ranks) in pieces:
            copy(gpu.address(rows), x + in_x * width)
            results = values + in_out * width, indices and indices + in_out * 8
            search(*results, gpu.address(rows), ranks + in_ranks * 8)

    return select


def _kernel(itemsize: int, index_bits: int, is_shared: bool, items: str) -> Kernel:
    types = f"u{8 * itemsize}, u{32 if index_bits < 32 else 64}"
    return Kernel("kth.cu", f"kth<{types}, {int(is_shared)}, {items}>")


def _counting_kernel(itemsize: int, length: int, items: str) -> Kernel:
    held = max(power_of_two(length), 8)
    return Kernel("kth.cu", f"kth_by_counting<u{8 * itemsize}, {held}, {items}>")


def _prepare(gpu: Gpu, out: Layout, x: Layout, ranks: Layout) -> Select:
    length, step = x.shape[-1], x.strides[-1]
    items = space.pack(
        space.axes_of(out.shape, (*x.strides[:-1], 0), ranks.strides, out.strides), 3
    )
    order = order_of(x.dtype, False)
    if length <= COUNTING_LENGTH:
        kernel = _counting_kernel(x.dtype.itemsize, length, items.type)
        arguments = (*[ADDRESS] * 4, items.argument, order, np.int32(length), np.int64(step))
        return gpu.prepare(kernel, ceil_div(items.items, MAX_THREADS), MAX_THREADS, *arguments)
    threads = min(max(power_of_two(ceil_div(length, THREAD_ELEMENTS)), 32), MAX_THREADS)
    digit_bits, index_bits = (BINS_EACH * threads).bit_length() - 1, (length - 1).bit_length()

    wanted = BLOCKS_EACH * gpu.multiprocessors // items.items if length > BLOCK_LENGTH else 1
    turn, padded = threads * THREAD_ELEMENTS, length + THREAD_ELEMENTS
    part_length = min(ceil_div(padded, max(wanted, 1) * turn) * turn, MAX_PART_LENGTH)
    parts = ceil_div(padded, part_length)
    course = [length, step, parts, part_length, index_bits, digit_bits, MEETING_BYTES]
    kernel = _kernel(x.dtype.itemsize, index_bits, parts > 1, items.type)
    launch = gpu.prepare(
        *(kernel, items.items * parts, threads),
        *(*[ADDRESS] * 5, items.argument, order, struct(course, 64)),
    )
    if parts == 1:
        return lambda *addresses: launch(*addresses, 0)
    passes = ceil_div(8 * x.dtype.itemsize, digit_bits) + ceil_div(index_bits, digit_bits) + 1

    def select(*addresses: int) -> None:
        meetings = gpu.zeros(items.items * MEETING_BYTES, np.uint8)
        for _ in range(passes):  # Those that are not needed end at once.
            launch(*addresses, gpu.address(meetings))

    return select


def variants() -> Iterator[Kernel]:
    for itemsize in (1, 2, 4, 8):
        yield _kernel(itemsize, 31, itemsize > 2, "Space<i32, 1, 3>")
        yield _counting_kernel(itemsize, 4 * itemsize, "Space<i32, 1, 3>")
    yield _kernel(4, 32, True, "Space<i64, 2, 3>")
