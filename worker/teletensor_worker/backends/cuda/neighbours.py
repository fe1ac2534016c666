"""The steps of a nearest-neighbour search on the GPU. See search.py.

Ceilings may be loose, so the corpus is multiplied as it lies, on the tensor cores, by queries
rounded to its dtype. The precision comes back when winners are scored.

For most corpora one fused kernel does that. The rest take three passes, each bound by memory: row
norms, the product from cuBLAS, and each group's maximum.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops.neighbours import METRICS, Metric
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import neighbours_fused as fused
from teletensor_worker.backends.cuda import neighbours_refine as refine
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES, Kernel
from teletensor_worker.backends.cuda.neighbours_common import (
    QUERY_MULTIPLE,
    TEAM,
    THREADS,
    Measured,
    is_in_vectors,
    kernel,
    mask_fields,
)
from teletensor_worker.backends.cuda.space import ceil_div
from teletensor_worker.backends.search import MIN_NORM, Best, Queries, slack

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.blas import Blas
    from teletensor_worker.backends.cuda.gpu import Gpu

SOURCE = "neighbours.cu"
FIRST_WITH_BFLOAT16 = 80
BUDGET = 1 << 25

# What the three passes cost beyond the fused one, in bytes moved or coordinates scored.
_BYTES_FOR_A_PRODUCT = 16
_BYTES_FOR_THE_LAUNCHES = 1 << 28


def variants() -> Iterator[Kernel]:
    for dtype in dtypes.FLOATING:
        wide = dtypes.widen_half(dtype)
        yield from (kernel(SOURCE, "row_terms", dtype, wide, n) for n in (1, _lanes(dtype)))
        for mask_varies in (0, 1):
            yield kernel(SOURCE, "group_ceilings", _product_dtype(dtype), wide, mask_varies)


def _lanes(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def _product_dtype(factors: DType) -> DType:
    """Products in bfloat16 would double a slack that is already wide."""
    return dtypes.float32 if factors == dtypes.bfloat16 else factors


def fused_group(gpu: Gpu, corpus: Layout, count: int, k: int) -> int | None:
    """None unless a fused kernel is best. Scoring its long groups can cost more than it saves."""
    tiling, (rows, width) = fused.tiling_for(gpu, corpus, count), corpus.shape
    if tiling is None:
        return None
    scored = min(2 * k * tiling.group, rows) * width
    saved = corpus.nbytes + _BYTES_FOR_A_PRODUCT * rows * count + _BYTES_FOR_THE_LAUNCHES
    return tiling.group if count * scored <= saved else None


def _addresses(gpu: Gpu, queries: Queries) -> Measured:
    return Measured(*map(gpu.address, queries))


def _place(gpu: Gpu, mask: Array | None) -> tuple[Layout | None, int]:
    return (None, 0) if mask is None else (gpu.layout(mask), gpu.address(mask))


def _mask_argument(gpu: Gpu, mask: Array | None) -> np.void:
    layout, address = _place(gpu, mask)
    return np.void(np.array([address, *mask_fields(layout)], np.int64).tobytes())


@dataclass
class _GpuBest:
    gpu: Gpu
    steps: GpuSteps
    metric: Metric
    queries: Queries
    scores: Array
    indices: Array

    def consider(self, corpus: Array, mask: Array | None, start: int, group: int) -> None:
        gpu, (allowed, address) = self.gpu, _place(self.gpu, mask)
        ceilings = self.steps.ceilings(self.queries, corpus, mask, self.metric, group)
        run = refine.Refinement(
            *(gpu, gpu.layout(corpus), allowed, gpu.layout(ceilings), group),
            *(self.metric, gpu.layout(self.scores)),
        )
        scratch = gpu.empty(run.scratch_bytes, np.uint8)
        run(
            *(_addresses(gpu, self.queries), gpu.address(corpus), address, gpu.address(ceilings)),
            *(start, (gpu.address(self.scores), gpu.address(self.indices)), gpu.address(scratch)),
        )


class GpuSteps:
    def __init__(self, gpu: Gpu, blas: Blas, budget: int = BUDGET, tile: int = 1 << 29) -> None:
        self.budget = budget
        self._gpu, self._blas = gpu, blas
        self._tile = tile  # In bytes: of the corpus, and of its product with the queries.

    def group(self, corpus: Array, count: int, k: int) -> int | None:
        return fused_group(self._gpu, self._gpu.layout(corpus), count, k)

    def measure(self, queries: Array) -> Queries:
        gpu, (count, width) = self._gpu, queries.shape
        points = gpu.empty(count * width, np.float64).reshape(count, width)
        measured = Queries(points, gpu.empty(count, np.float64), gpu.empty(count, np.float64))
        refine.measuring(gpu, gpu.layout(queries))(*map(gpu.address, (queries, *measured)))
        return measured

    def best(self, metric: Metric, queries: Queries, scores: Array, indices: Array) -> Best | None:
        if scores.shape[1] > refine.MAX_K:
            return None
        return _GpuBest(self._gpu, self, metric, queries, scores, indices)

    def score(
        self, queries: Queries, corpus: Array, rows: Array, metric: Metric, out: Array
    ) -> None:
        refine.score_listed(self._gpu, _addresses(self._gpu, queries), corpus, rows, metric, out)

    def ceilings(
        self, queries: Queries, corpus: Array, mask: Array | None, metric: Metric, group: int
    ) -> Array:
        gpu, (count, width), factors = self._gpu, queries.points.shape, corpus.dtype
        tiling = fused.tiling_for(gpu, layout := gpu.layout(corpus), count)
        if tiling and tiling.group == group:
            mask_layout, address = _place(gpu, mask)
            run = fused.FusedCeilings(gpu, tiling, count, layout, mask_layout, metric)
            out = gpu.empty(run.out_bytes // 4, np.float32).reshape(run.out.shape[0], -1)
            scratch = gpu.empty(run.scratch_bytes, np.uint8)
            rest = gpu.address(corpus), address, gpu.address(out), gpu.address(scratch)
            run(_addresses(gpu, queries), *rest)
            return out[:, :count]

        if factors == dtypes.int8:
            factors = dtypes.float16
        elif factors == dtypes.bfloat16 and gpu.capability < FIRST_WITH_BFLOAT16:
            factors = dtypes.float32
        narrow, wide = _product_dtype(factors), dtypes.widen_half(factors)
        padded = ceil_div(count, QUERY_MULTIPLE) * QUERY_MULTIPLE
        groups = ceil_div(len(corpus), group)
        units = gpu.zeros(padded * width, factors).reshape(padded, width)
        units[:count] = (queries.points / queries.norms[:, None]).astype(wide).astype(factors)
        weights = gpu.zeros(padded, wide)
        weights[:count] = 2 * queries.norms if metric == "l2" else 1
        out = gpu.empty(groups * padded, wide).reshape(groups, padded)

        step = min(groups, max(1, self._tile // (max(padded, width) * narrow.itemsize * group)))
        products = gpu.empty(step * group * padded, narrow).reshape(-1, padded)
        terms = gpu.empty(step * group * 4, wide)
        mask_varies = int(mask is not None and mask.strides[0] != 0)
        for first in range(0, groups, step):
            part = slice(first * group, (first + step) * group)
            tile = self._blas.operand(corpus[part], factors)
            allowed = None if mask is None else mask[:, part]
            self._row_terms(tile, allowed, metric, terms)
            self._blas.dots(tile, units, products[: len(tile)])
            blocks = ceil_div(ceil_div(len(tile), group) * padded // _lanes(narrow), THREADS)
            gpu.launch(
                *(kernel(SOURCE, "group_ceilings", narrow, wide, mask_varies), blocks, THREADS),
                *(products, terms, weights, *map(np.int64, (len(tile), padded, group))),
                *(_mask_argument(gpu, allowed), out[first:]),
            )
        return out[:, :count]

    def _row_terms(self, tile: Array, mask: Array | None, metric: Metric, terms: Array) -> None:
        gpu, (rows, width), dtype = self._gpu, tile.shape, tile.dtype
        lanes = _lanes(dtype) if is_in_vectors(gpu.layout(tile)) else 1
        bounds = (*slack(width, dtype, _product_dtype(dtype)), MIN_NORM)
        gpu.launch(
            kernel(SOURCE, "row_terms", dtype, terms.dtype, lanes),
            *(ceil_div(rows * TEAM, THREADS), THREADS),
            *(tile, *map(np.int64, (rows, width, tile.strides[0] // tile.itemsize))),
            *(_mask_argument(gpu, mask), np.int32(METRICS.index(metric))),
            *(*map(terms.dtype.type, bounds), terms),
        )
