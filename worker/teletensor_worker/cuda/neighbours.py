"""The two steps of a nearest-neighbour search on the GPU. See search.py.

Ceilings may be loose, so a float16 corpus is multiplied as it lies, on the tensor cores, by queries
rounded to float16 and into float16 products. The precision comes back when winners are scored.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.neighbours import METRICS, Metric
from teletensor_worker.cuda.kernel import Kernel, c_type
from teletensor_worker.cuda.topk_plan import ceil_div
from teletensor_worker.search import MIN_NORM, Queries, slack

if TYPE_CHECKING:
    from teletensor_worker.cuda.blas import Blas
    from teletensor_worker.cuda.gpu import Gpu

# Fixed by the kernels.
THREADS = 256
TEAM = 8
VECTOR_BYTES = 16

QUERY_MULTIPLE = 8  # Aligns each row of products, for the tensor cores and for vector loads.
FIRST_WITH_BFLOAT16 = 80


@functools.cache
def _kernel(name: str, *arguments: DType | int) -> Kernel:
    words = (str(each) if isinstance(each, int) else c_type(each) for each in arguments)
    return Kernel("neighbours.cu", f"{name}<{', '.join(words)}>")


def variants() -> Iterator[Kernel]:
    for dtype in dtypes.FLOATING:
        wide = dtypes.widen_half(dtype)
        yield from (_kernel("row_terms", dtype, wide, n) for n in (1, _lanes(dtype)))
        yield from (_kernel("score", dtype, out) for out in (wide, dtypes.float64))
        yield _kernel("group_ceilings", _product_dtype(dtype), wide)


def _lanes(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def _product_dtype(factors: DType) -> DType:
    """Products in bfloat16 would double a slack that is already wide."""
    return dtypes.float32 if factors == dtypes.bfloat16 else factors


class GpuSteps:
    def __init__(self, gpu: Gpu, blas: Blas, budget: int = 1 << 25, tile: int = 1 << 29) -> None:
        self.budget = budget
        self._gpu, self._blas = gpu, blas
        self._tile = tile  # In bytes: of the corpus, and of its product with the queries.

    def ceilings(self, queries: Queries, corpus: Any, mask: Any, metric: Metric, group: int) -> Any:
        gpu, (count, width), factors = self._gpu, queries.points.shape, corpus.dtype
        if factors == dtypes.bfloat16 and gpu.capability < FIRST_WITH_BFLOAT16:
            factors = dtypes.float32
        narrow, wide = _product_dtype(factors), dtypes.widen_half(factors)
        padded = ceil_div(count, QUERY_MULTIPLE) * QUERY_MULTIPLE
        groups = ceil_div(len(corpus), group)
        units = gpu.zeros(padded * width, factors).reshape(padded, width)
        units[:count] = (queries.points / queries.norms[:, None]).astype(wide).astype(factors)
        weights = gpu.zeros(padded, wide)
        weights[:count] = 2 * queries.norms if metric == "l2" else 1

        step = min(groups, max(1, self._tile // (max(padded, width) * narrow.itemsize * group)))
        out = gpu.empty(groups * padded, wide).reshape(groups, padded)
        products = gpu.empty(step * group * padded, narrow).reshape(-1, padded)
        terms = gpu.empty(step * group * 4, wide)
        settings = [wide.type(each) for each in (*slack(width, factors, narrow), MIN_NORM)]
        kernel = _kernel("group_ceilings", narrow, wide)
        for first in range(0, groups, step):
            part = slice(first * group, (first + step) * group)
            tile = self._blas.operand(corpus[part], factors)
            self._row_terms(tile, None if mask is None else mask[part], metric, settings, terms)
            self._blas.dots(tile, units, products[: len(tile)])
            blocks = ceil_div(ceil_div(len(tile), group) * padded // _lanes(narrow), THREADS)
            sizes = map(np.int64, (len(tile), padded, group))
            gpu.launch(kernel, blocks, THREADS, products, terms, weights, *sizes, out[first:])
        return out[:, :count]

    def _row_terms(
        self, tile: Any, mask: Any, metric: Metric, settings: list[Any], terms: Any
    ) -> None:
        (rows, width), pitch = tile.shape, tile.strides[0]
        spans = (self._gpu.address(tile), pitch, width * tile.itemsize)
        lanes = 1 if any(span % VECTOR_BYTES for span in spans) else _lanes(tile.dtype)
        kernel = _kernel("row_terms", tile.dtype, terms.dtype, lanes)
        source = (tile, *map(np.int64, (rows, width, pitch // tile.itemsize)))
        allowed = (mask, np.int64(0 if mask is None else mask.strides[0]))
        arguments = (*source, *allowed, np.int32(METRICS.index(metric)), *settings, terms)
        self._gpu.launch(kernel, ceil_div(rows * TEAM, THREADS), THREADS, *arguments)

    def score(self, points: Any, corpus: Any, rows: Any, metric: Metric, out: Any) -> None:
        kernel = _kernel("score", corpus.dtype, out.dtype)
        pitch, step = (stride // corpus.itemsize for stride in corpus.strides)
        source = (points, corpus, *map(np.int64, (corpus.shape[1], pitch, step)))
        pairs = (rows, np.int64(rows.size), np.int64(rows.shape[1]))
        settings = (np.int32(METRICS.index(metric)), np.float64(MIN_NORM))
        blocks = ceil_div(rows.size * TEAM, THREADS)
        self._gpu.launch(kernel, blocks, THREADS, *source, *pairs, *settings, out)
