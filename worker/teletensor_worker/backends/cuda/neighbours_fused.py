"""Ceilings in one pass over the corpus, on the tensor cores. See neighbours_fused.cu."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops.neighbours import METRICS, Metric
from teletensor_worker.backends.cuda.kernel import ADDRESS, VECTOR_BYTES, Kernel
from teletensor_worker.backends.cuda.neighbours_common import (
    MASK,
    QUERY_MULTIPLE,
    THREADS,
    Measured,
    kernel,
    mask_fields,
    side_by_side,
)
from teletensor_worker.backends.cuda.space import ceil_div
from teletensor_worker.backends.search import MIN_NORM, summing_error

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

SOURCE = "neighbours_fused.cu"
_PACK_MASKS = kernel(SOURCE, "pack_masks", dtypes.uint32)
LINE_BYTES = 128
FIRST_WITH_ASYNC_COPIES = 80
HOPPER = 90
WIDE = 512  # From here, scoring longer groups costs more than keeping more ceilings.
MAX_WIDTH = 1 << 16  # The kernel counts the queries' pieces in 32 bits.
MIN_FLOAT32_WIDTH = 32  # With fewer coordinates, neighbours lie too close for TF32 to tell apart.

_GRAINS = (VECTOR_BYTES, 8, 4)  # The copies that a GPU can make in the background.

# What rounding the factors can do to u.c, as a share of |c|. TF32 cuts both, and the norm too.
_ROUNDING = {
    dtypes.float16: 2.0**-11,
    dtypes.int8: 2.0**-11,
    dtypes.bfloat16: 2.0**-8,
    dtypes.float32: 3.01 * 2.0**-10,
}


class Tiling(NamedTuple):
    """One of the kernels, for a corpus of one dtype."""

    source: str
    name: str
    dtype: DType
    shape: tuple[int, ...]  # Its last template arguments.
    threads: int
    group: int
    rows: int  # That a block takes at once.
    queries: int
    ring_bytes: int
    other_bytes: int  # Of shared memory.
    resident: int  # Blocks on a multiprocessor, if its shared memory allows.

    def kernel(self, metric: Metric, has_bits: bool) -> Kernel:
        settings = METRICS.index(metric), int(has_bits)
        return kernel(self.source, self.name, self.dtype, *settings, *self.shape)


def _by_warps(
    dtype: DType,
    grain: int,
    groups: int,
    side: int,
    down: int,
    across: int,
    stages: int,
    resident: int,
) -> Tiling:
    """From the template arguments of `fused_ceilings`."""
    rows, queries = 16 * down * groups, 8 * across * side
    parts = _factors(dtype).itemsize // dtype.itemsize
    return Tiling(
        *(SOURCE, "fused_ceilings", dtype, (grain, groups, side, down, across, stages, resident)),
        *(32 * groups * side, 16 * down, rows, queries),
        *(stages * (rows + parts * queries) * LINE_BYTES, 8 * rows, resident),
    )


def _by_warpgroups(dtype: DType, grain: int, group: int) -> Tiling:
    entry = "neighbours_hopper.cu", "hopper_ceilings", dtype, (grain, group)
    return Tiling(*entry, 384, group, 256, 128, 4 * 384 * LINE_BYTES + 1024, 11 << 10, 1)


@functools.cache
def _tilings(dtype: DType, grain: int) -> list[Tiling]:
    """Narrowest first."""
    shapes = (4, 1, 2, 2, 3, 4), (4, 1, 2, 4, 3, 3), (4, 1, 2, 8, 3, 3), (2, 2, 4, 8, 3, 2)
    return [_by_warps(dtype, grain, *shape) for shape in shapes]


def variants() -> Iterator[Kernel]:
    yield _PACK_MASKS
    tilings = []
    for dtype in _ROUNDING:
        yield kernel(SOURCE, "unit_queries", dtype)
        tilings += _tilings(dtype, VECTOR_BYTES)
        if dtype != dtypes.int8:
            tilings += [_by_warpgroups(dtype, VECTOR_BYTES, n) for n in (32, 64)]
    for grain in _GRAINS[1:]:  # It only changes the copies, so one of each kernel will do.
        tilings += _tilings(dtypes.float16, grain)[0], _by_warpgroups(dtypes.float16, grain, 64)
    for at, tiling in enumerate(tilings):  # Likewise for the metrics and the masks.
        yield tiling.kernel(METRICS[at % len(METRICS)], at % 5 == 0)


def _factors(corpus: DType) -> DType:
    return dtypes.float16 if corpus == dtypes.int8 else corpus


def tiling_for(gpu: Gpu, corpus: Layout, count: int) -> Tiling | None:
    """How `count` queries are taken, or None where no kernel applies."""
    dtype, offset, (_, width), (pitch, step) = corpus
    alignment = math.gcd(offset, pitch) * dtype.itemsize
    grain = next((each for each in _GRAINS if alignment % each == 0), None)
    if not (
        gpu.capability >= FIRST_WITH_ASYNC_COPIES
        and dtype in _ROUNDING
        and (MIN_FLOAT32_WIDTH if dtype == dtypes.float32 else 1) <= width <= MAX_WIDTH
        and step == 1
        and grain
    ):
        return None
    fitting = [
        x for x in _tilings(dtype, grain) if x.ring_bytes + x.other_bytes <= gpu.max_shared_bytes
    ]
    if gpu.capability == HOPPER and dtype != dtypes.int8:
        fitting[-1] = _by_warpgroups(dtype, grain, 32 if width >= WIDE else 64)
    return next((each for each in fitting if each.queries >= count), fitting[-1])


class FusedCeilings:
    """Prepared once, and then called with addresses. `out` is the layout of what it writes."""

    def __init__(
        self,
        gpu: Gpu,
        tiling: Tiling,
        count: int,
        corpus: Layout,
        mask: Layout | None,
        metric: Metric,
    ) -> None:
        dtype, _, (rows, width), (pitch, _) = corpus
        underflow = math.sqrt(width) * 2.0**-25  # Of a unit's small coordinates, in float16.
        relative = _ROUNDING[dtype] + underflow + summing_error(width, dtypes.float32)
        slack = np.float32(relative), np.float32(MIN_NORM)
        shares, tiles = ceil_div(count, tiling.queries), ceil_div(rows, tiling.rows)
        padded, columns = shares * tiling.queries, ceil_div(count, QUERY_MULTIPLE) * QUERY_MULTIPLE
        length = ceil_div(width * dtype.itemsize, LINE_BYTES) * LINE_BYTES // dtype.itemsize
        words = tiles * tiling.rows // 32 if mask and mask.strides[0] else 0

        self.out = Layout(dtypes.float32, 0, (ceil_div(rows, tiling.group), count), (columns, 1))
        self.out_bytes = 4 * self.out.shape[0] * columns
        sizes = padded * length * _factors(dtype).itemsize, 8 * padded, 4 * words * columns
        _, self._terms, self._bits, self.scratch_bytes = side_by_side(*sizes)
        self._mask, self._has_bits = mask_fields(mask), words > 0
        self._units = gpu.prepare(
            *(kernel(SOURCE, "unit_queries", dtype), padded, THREADS, ADDRESS, ADDRESS),
            *(np.int64(count), np.int64(padded), np.int32(width), np.int32(length)),
            *(np.int32(METRICS.index(metric)), *slack, ADDRESS, ADDRESS),
        )
        self._pack = gpu.prepare(
            *(_PACK_MASKS, ceil_div(words * columns, THREADS), THREADS, MASK),
            *(np.int64(rows), np.int64(words), np.int32(columns), ADDRESS),
        )
        room = gpu.max_shared_bytes // (tiling.ring_bytes + tiling.other_bytes)
        self._ceilings = gpu.prepare(
            tiling.kernel(metric, self._has_bits),
            min(tiles * shares, min(tiling.resident, room) * gpu.multiprocessors),
            tiling.threads,
            *(ADDRESS, np.int64(rows), np.int32(width * dtype.itemsize)),
            *(np.int64(pitch * dtype.itemsize), MASK, ADDRESS, *slack),
            *(ADDRESS, ADDRESS, np.int32(columns), ADDRESS),
            shared_bytes=tiling.ring_bytes,
        )

    def __call__(self, queries: Measured, corpus: int, mask: int, out: int, scratch: int) -> None:
        terms, bits = scratch + self._terms, scratch + self._bits if self._has_bits else 0
        self._units(queries.points, queries.norms, scratch, terms)
        if bits:
            self._pack(mask, *self._mask, bits)
        self._ceilings(corpus, mask, *self._mask, bits, scratch, terms, out)
