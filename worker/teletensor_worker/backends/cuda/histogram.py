"""Launches `histogram.cu`."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.generator.mapping import prepare_copy
from teletensor_worker.backends.cuda.kernel import ADDRESS, VECTOR_BYTES, WATCH, Kernel, c_type
from teletensor_worker.backends.cuda.space import Axis, ceil_div

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

THREADS = 512  # As in histogram.cu.
RESIDENT_BLOCKS = 2
BLOCK_ITEMS = 8 * THREADS  # With fewer, a block spends more on its bins than on its elements.
MAX_BLOCK_ELEMENTS = 1 << 31  # A block counts in 32 bits.
LOCAL_BYTES = 32 << 10
GUESSED_BINS = 1 << 20  # The most that bincount fills before it knows how many there will be.

_EXTREMES_BYTES = 16


def _kernel(x: DType, run: int, weights: DType | None, binner: str, items: str) -> Kernel:
    sums = "u8, u32, u64" if weights is None else f"{c_type(weights)}, double, double"
    return Kernel("histogram.cu", f"tally<{c_type(x)}, {run}, {sums}, {binner}, {items}>")


def _prepare(
    gpu: Gpu, x: Layout, weights: Layout | None, bins: int, binner: str, fields: bytes = b"\0"
) -> Callable[[int, int, int, int], None]:
    """Returns a function of the addresses of the totals, the extremes, `x` and the weights."""
    axes = space.axes_of(x.shape, x.strides, weights.strides if weights else [0] * len(x.shape))
    axes = space.merged(space.in_memory_order(axes), 2)
    run, before, after = VECTOR_BYTES // x.dtype.itemsize, 0, 0
    *outer, (length, (step, _)) = axes
    if weights or step != 1 or length < 2 * run:
        run = 1
    elif not outer:
        before = -x.offset % run
        after = (length - before) % run
    elif math.gcd(x.offset, length, *(axis.strides[0] for axis in outer)) % run:
        run = 1
    if run > 1:
        axes = [Axis(size, (stride // run, 0)) for size, (stride, _) in outer]
        axes.append(Axis((length - before) // run, (1, 0)))
    items, width = space.pack(axes, 2), 8 if weights else 4
    local = min(bins, LOCAL_BYTES // width)
    copies = min(space.power_of_two(LOCAL_BYTES // width // max(local, 1) + 1) // 2, 32)
    copies = copies if weights else 1
    blocks = min(ceil_div(items.items, BLOCK_ITEMS), RESIDENT_BLOCKS * gpu.multiprocessors)
    launch = gpu.prepare(
        _kernel(x.dtype, run, weights.dtype if weights else None, binner, items.type),
        *(max(blocks, ceil_div(items.items * run, MAX_BLOCK_ELEMENTS)), THREADS),
        *(ADDRESS, ADDRESS, ADDRESS, ADDRESS, WATCH, items.argument),
        *(np.void(struct.pack("5q", bins, local, copies, before, after)), np.void(fields)),
        shared_bytes=local * copies * width,
    )
    return lambda *addresses: launch(*addresses, gpu.watch)


def _by_range(dtype: DType) -> str:
    return f"ByRange<{c_type(dtype)}, {str(dtype in (*dtypes.HALF, dtypes.float32)).lower()}>"


def _measure(dtype: DType) -> str:
    return f"Measure<{c_type(dtype)}, {c_type(dtypes.widen_half(dtype))}>"


def prepare_histc(
    gpu: Gpu, out: Layout, x: Layout, low: float, high: float
) -> Callable[[int, int], None]:
    """Returns a function of the addresses of `out` and `x`. It may raise the op's flag."""
    (bins,) = out.shape
    measure = _prepare(gpu, x, None, 0, _measure(x.dtype)) if low == high else None
    count = _prepare(gpu, x, None, bins, _by_range(x.dtype), struct.pack("2d", low, high))
    convert = prepare_copy(gpu, out, Layout.contiguous(dtypes.uint64, out.shape))

    def histc(out: int, x: int) -> None:
        scratch = gpu.zeros(_EXTREMES_BYTES + 8 * bins, np.uint8)
        extremes, totals = gpu.address(scratch), gpu.address(scratch) + _EXTREMES_BYTES
        if measure:
            measure(totals, extremes, x, 0)
        count(totals, extremes, x, 0)
        convert(out, totals)

    return histc


@functools.lru_cache(maxsize=256)
def _by_value(
    gpu: Gpu, x: Layout, weights: Layout | None, bins: int
) -> Callable[[int, int, int, int], None]:
    return _prepare(gpu, x, weights, bins, f"ByValue<{c_type(x.dtype)}>")


def bincount(
    gpu: Gpu, x: Array, weights: Array | None, allocate: Callable[[int, int], Array]
) -> tuple[Array, Array]:
    """Returns `allocate(least, greatest)`, and the totals, which may be that. `x` is not empty.

    The number of bins follows from the greatest value. So one pass counts into a guess while it
    finds that, and there is a second only if the guess was short or there are weights.
    """
    layout, address = gpu.layout(x), gpu.address(x)
    guess = min(GUESSED_BINS, max(x.size, LOCAL_BYTES // 4)) if weights is None else 0
    scratch = gpu.zeros(2 + guess, np.uint64)
    extremes = gpu.address(scratch)
    _by_value(gpu, layout, None, guess)(extremes + _EXTREMES_BYTES, extremes, address, 0)
    greatest, not_least = scratch[:2].tolist()
    zero = 2**63 if x.dtype in dtypes.SIGNED else 0
    out = allocate(2**64 - 1 - not_least - zero, greatest := greatest - zero)
    if out.size <= guess:
        return out, scratch[2 : 2 + out.size]
    totals = out if out.itemsize == 8 else gpu.empty(out.size, np.float64)
    totals.fill(0)
    count = _by_value(gpu, layout, None if weights is None else gpu.layout(weights), greatest + 1)
    count(gpu.address(totals), extremes, address, 0 if weights is None else gpu.address(weights))
    return out, totals


def variants() -> Iterator[Kernel]:
    """Each binner on a few dtypes."""
    flat, strided = "Space<i32, 1, 2>", "Space<i64, 2, 2>"
    for dtype in (dtypes.bfloat16, dtypes.float32, dtypes.float64, dtypes.int32):
        yield _kernel(dtype, 1, None, _by_range(dtype), strided)
        yield _kernel(dtype, VECTOR_BYTES // dtype.itemsize, None, _measure(dtype), flat)
    yield _kernel(dtypes.int64, 2, None, "ByValue<i64>", flat)
    yield _kernel(dtypes.uint8, 1, dtypes.float16, "ByValue<u8>", strided)
