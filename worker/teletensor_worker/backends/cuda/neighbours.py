"""The two steps of a nearest-neighbour search on the GPU. See search.py.

Ceilings may be loose, so a float16 corpus is multiplied as it lies, on the tensor cores, by queries
rounded to float16 and into float16 products. The precision comes back when winners are scored.

In general that takes three passes, each bound by memory: row norms, the product, and each group's
maximum. For a large float16 corpus with aligned rows, one fused kernel does all three.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.neighbours import METRICS, Metric
from teletensor_worker.backends.cuda.kernel import Kernel, c_type
from teletensor_worker.backends.cuda.topk_plan import ceil_div
from teletensor_worker.backends.search import MIN_NORM, Queries, slack

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.blas import Blas
    from teletensor_worker.backends.cuda.gpu import Gpu

# Fixed by the kernels.
THREADS = 256
TEAM = 8
VECTOR_BYTES = 16
FUSED_GROUP = 128
LINE_BYTES = 128

QUERY_MULTIPLE = 8  # Aligns each row of products, for the tensor cores and for vector loads.
FIRST_WITH_BFLOAT16 = 80
FIRST_WITH_ASYNC_COPIES = 80
MAX_FUSED_WIDTH = 1024  # In wider rows the product takes most of the time, and cuBLAS does as well.


class Tiling(NamedTuple):
    """The template arguments of `fused_ceilings`."""

    queries: int  # That a block takes at once.
    stages: int
    resident: int  # Blocks on a multiprocessor.

    @property
    def ring_bytes(self) -> int:
        return self.stages * (FUSED_GROUP + self.queries) * LINE_BYTES

    @property
    def shared_bytes(self) -> int:
        """The ring, four floats for each row, and two for each query."""
        return self.ring_bytes + 16 * FUSED_GROUP + 8 * self.queries


TILINGS = (Tiling(64, 4, 2), Tiling(128, 3, 2), Tiling(256, 4, 1))  # Narrowest first.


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
    yield from (_kernel("fused_ceilings", *tiling) for tiling in TILINGS)


def _lanes(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def _product_dtype(factors: DType) -> DType:
    """Products in bfloat16 would double a slack that is already wide."""
    return dtypes.float32 if factors == dtypes.bfloat16 else factors


def _row_settings(mask: Any, metric: Metric, width: int, factors: DType) -> tuple[Any, ...]:
    """The arguments, from `mask` to `min_norm`, of both kernels that work out a row's terms."""
    bounds = (*slack(width, factors, _product_dtype(factors)), MIN_NORM)
    allowed = (mask, np.int64(0 if mask is None else mask.strides[0]))
    return *allowed, np.int32(METRICS.index(metric)), *map(dtypes.widen_half(factors).type, bounds)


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
        out = gpu.empty(groups * padded, wide).reshape(groups, padded)

        if tiling := self._tiling(corpus, count, group):
            pieces, pitch = width // _lanes(factors), corpus.strides[0] // VECTOR_BYTES
            source = (corpus, np.int64(len(corpus)), np.int32(pieces), np.int64(pitch))
            settings = _row_settings(mask, metric, width, factors)
            arguments = (*source, *settings, units, weights, np.int64(padded), out)
            tasks = groups * ceil_div(padded, tiling.queries)
            blocks = min(tasks, tiling.resident * gpu.multiprocessors)
            kernel = _kernel("fused_ceilings", *tiling)
            gpu.launch(kernel, blocks, THREADS, *arguments, shared_bytes=tiling.ring_bytes)
            return out[:, :count]

        step = min(groups, max(1, self._tile // (max(padded, width) * narrow.itemsize * group)))
        products = gpu.empty(step * group * padded, narrow).reshape(-1, padded)
        terms = gpu.empty(step * group * 4, wide)
        kernel = _kernel("group_ceilings", narrow, wide)
        for first in range(0, groups, step):
            part = slice(first * group, (first + step) * group)
            tile = self._blas.operand(corpus[part], factors)
            self._row_terms(tile, None if mask is None else mask[part], metric, terms)
            self._blas.dots(tile, units, products[: len(tile)])
            blocks = ceil_div(ceil_div(len(tile), group) * padded // _lanes(narrow), THREADS)
            sizes = map(np.int64, (len(tile), padded, group))
            gpu.launch(kernel, blocks, THREADS, products, terms, weights, *sizes, out[first:])
        return out[:, :count]

    def _tiling(self, corpus: Any, count: int, group: int) -> Tiling | None:
        """How the fused kernel takes `count` queries, or None where it does not apply."""
        gpu = self._gpu
        if not (
            gpu.capability >= FIRST_WITH_ASYNC_COPIES
            and group == FUSED_GROUP
            and corpus.dtype == dtypes.float16
            and 0 < corpus.shape[1] <= MAX_FUSED_WIDTH
            and self._is_in_vectors(corpus)
        ):
            return None
        fitting = [each for each in TILINGS if each.shared_bytes <= gpu.max_shared_bytes]
        # With more queries than a block takes at once, cuBLAS is faster.
        return next((each for each in fitting if each.queries >= count), None)

    def _is_in_vectors(self, x: Any) -> bool:
        """Whether each row is a run of whole, aligned vectors."""
        spans = (self._gpu.address(x), x.strides[0], x.shape[1] * x.itemsize)
        return x.strides[1] == x.itemsize and not any(span % VECTOR_BYTES for span in spans)

    def _row_terms(self, tile: Any, mask: Any, metric: Metric, terms: Any) -> None:
        (rows, width), pitch = tile.shape, tile.strides[0]
        lanes = _lanes(tile.dtype) if self._is_in_vectors(tile) else 1
        kernel = _kernel("row_terms", tile.dtype, terms.dtype, lanes)
        source = (tile, *map(np.int64, (rows, width, pitch // tile.itemsize)))
        arguments = (*source, *_row_settings(mask, metric, width, tile.dtype), terms)
        self._gpu.launch(kernel, ceil_div(rows * TEAM, THREADS), THREADS, *arguments)

    def score(self, points: Any, corpus: Any, rows: Any, metric: Metric, out: Any) -> None:
        kernel = _kernel("score", corpus.dtype, out.dtype)
        pitch, step = (stride // corpus.itemsize for stride in corpus.strides)
        source = (points, corpus, *map(np.int64, (corpus.shape[1], pitch, step)))
        pairs = (rows, np.int64(rows.size), np.int64(rows.shape[1]))
        settings = (np.int32(METRICS.index(metric)), np.float64(MIN_NORM))
        blocks = ceil_div(rows.size * TEAM, THREADS)
        self._gpu.launch(kernel, blocks, THREADS, *source, *pairs, *settings, out)
