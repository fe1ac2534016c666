"""Ceilings in one pass over the corpus, on the tensor cores. See neighbours_fused.cu."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.neighbours import METRICS, Metric
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.kernel import Kernel
from teletensor_worker.backends.cuda.neighbours_common import (
    QUERY_MULTIPLE,
    THREADS,
    VECTOR_BYTES,
    is_in_vectors,
    kernel,
    mask_argument,
)
from teletensor_worker.backends.cuda.topk_plan import ceil_div
from teletensor_worker.backends.search import MIN_NORM, Queries, summing_error

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

SOURCE = "neighbours_fused.cu"
LINE_BYTES = 128
FIRST_WITH_ASYNC_COPIES = 80
MAX_WIDTH = 1 << 16  # The kernel counts the queries' pieces in 32 bits.
MIN_FLOAT32_WIDTH = 32  # With fewer coordinates, neighbours lie too close for TF32 to tell apart.

# What rounding the factors can do to u.c, as a share of |c|. TF32 cuts both, and the norm too.
_ROUNDING = {
    dtypes.float16: 2.0**-11,
    dtypes.int8: 2.0**-11,
    dtypes.bfloat16: 2.0**-8,
    dtypes.float32: 3.01 * 2.0**-10,
}


class Tiling(NamedTuple):
    """The template arguments of `fused_ceilings`."""

    groups: int
    side: int
    down: int
    across: int
    stages: int
    resident: int  # Blocks on a multiprocessor, if its shared memory allows.

    @property
    def group(self) -> int:
        return 16 * self.down

    @property
    def rows(self) -> int:
        return self.groups * self.group

    @property
    def queries(self) -> int:
        return 8 * self.side * self.across

    def ring_bytes(self, dtype: DType) -> int:
        parts = _factors(dtype).itemsize // dtype.itemsize
        return self.stages * (self.rows + parts * self.queries) * LINE_BYTES

    def shared_bytes(self, dtype: DType) -> int:
        """The ring, and two floats for each row."""
        return self.ring_bytes(dtype) + 8 * self.rows


# Narrowest first.
TILINGS = (
    Tiling(4, 1, 2, 2, 4, 3),
    Tiling(4, 1, 2, 4, 3, 3),
    Tiling(4, 1, 2, 8, 3, 3),
    Tiling(2, 2, 4, 8, 3, 2),
)


def variants() -> Iterator[Kernel]:
    for dtype in _ROUNDING:
        yield kernel(SOURCE, "unit_queries", dtype)
        yield from (kernel(SOURCE, "fused_ceilings", dtype, *tiling) for tiling in TILINGS)


def _factors(corpus: DType) -> DType:
    return dtypes.float16 if corpus == dtypes.int8 else corpus


def tiling_for(gpu: Gpu, corpus: Array, count: int) -> Tiling | None:
    """How the kernel takes `count` queries, or None where it does not apply."""
    dtype, width = corpus.dtype, corpus.shape[1]
    if not (
        gpu.capability >= FIRST_WITH_ASYNC_COPIES
        and dtype in _ROUNDING
        and (MIN_FLOAT32_WIDTH if dtype == dtypes.float32 else 1) <= width <= MAX_WIDTH
        and is_in_vectors(gpu, corpus)
    ):
        return None
    fitting = [each for each in TILINGS if each.shared_bytes(dtype) <= gpu.max_shared_bytes]
    return next((each for each in fitting if each.queries >= count), fitting[-1])


def ceilings(
    gpu: Gpu, tiling: Tiling, queries: Queries, corpus: Array, mask: Array | None, metric: Metric
) -> Array:
    (count, width), rows, dtype = queries.points.shape, len(corpus), corpus.dtype
    underflow = math.sqrt(width) * 2.0**-25  # Of a unit's small coordinates, in float16.
    relative = _ROUNDING[dtype] + underflow + summing_error(width, dtypes.float32)
    settings = np.int32(METRICS.index(metric)), np.float32(relative), np.float32(MIN_NORM)

    shares = ceil_div(count, tiling.queries)
    padded = shares * tiling.queries
    length = ceil_div(width * dtype.itemsize, LINE_BYTES) * LINE_BYTES // dtype.itemsize
    units, terms = gpu.empty(padded * length, _factors(dtype)), gpu.empty(2 * padded, np.float32)
    gpu.launch(
        *(kernel(SOURCE, "unit_queries", dtype), padded, THREADS, queries.points, queries.norms),
        *(np.int64(count), np.int64(padded), np.int32(width), np.int32(length)),
        *(*settings, units, terms),
    )

    groups, columns = ceil_div(rows, tiling.group), ceil_div(count, QUERY_MULTIPLE) * QUERY_MULTIPLE
    out = gpu.empty(groups * columns, np.float32).reshape(groups, columns)
    resident = min(tiling.resident, gpu.max_shared_bytes // tiling.shared_bytes(dtype))
    gpu.launch(
        kernel(SOURCE, "fused_ceilings", dtype, *tiling),
        min(ceil_div(rows, tiling.rows) * shares, resident * gpu.multiprocessors),
        32 * tiling.groups * tiling.side,
        *(corpus, np.int64(rows), np.int32(width * dtype.itemsize // VECTOR_BYTES)),
        *(np.int64(corpus.strides[0] // VECTOR_BYTES), mask_argument(gpu, mask), *settings),
        *(units, terms, np.int32(columns), out),
        shared_bytes=tiling.ring_bytes(dtype),
    )
    return out[:, :count]
