"""From ceilings to the k best rows, without waiting for the GPU. See neighbours_refine.cu."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops.neighbours import METRICS, POINTS, Metric
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.kernel import ADDRESS, Kernel, Late
from teletensor_worker.backends.cuda.neighbours_common import (
    MASK,
    THREADS,
    Measured,
    is_in_vectors,
    kernel,
    mask_fields,
    side_by_side,
)
from teletensor_worker.backends.cuda.space import ceil_div
from teletensor_worker.backends.search import MIN_NORM, summing_error

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu, Launch

SOURCE = "neighbours_refine.cu"
_CLEAR = kernel(SOURCE, "clear", dtypes.uint64)

# Fixed by the kernels.
CAPACITY = 2048
ROUND = 128
FOUND_BYTES = 16
RESIDENT = 3

MAX_K = CAPACITY // 2
MIN_SLICES = 256
SLICES_FOR_EACH_K = 8  # The more there are, the fewer of the best rows hide one another.

# The kernels' structs.
_PROBLEM, _CEILINGS, _NOTES = Late("13q2d"), Late("5q"), Late("6q")


def variants() -> Iterator[Kernel]:
    yield _CLEAR
    for at, dtype in enumerate(POINTS):  # Each dtype and each metric, but not each pair.
        yield kernel(SOURCE, "measure_queries", dtype)
        for name in ("set_bars", "score_hopefuls", "score_listed"):
            yield kernel(SOURCE, name, dtype, at % len(METRICS))
    for name in ("find_peaks", "keep_best"):
        yield from (kernel(SOURCE, name, dtype) for dtype in (dtypes.float32, dtypes.float64))


def measuring(gpu: Gpu, queries: Layout) -> Launch:
    """It takes the queries' address, and a `Measured`."""
    blocks = ceil_div(32 * queries.shape[0], THREADS)
    return gpu.prepare(
        *(kernel(SOURCE, "measure_queries", queries.dtype), blocks, THREADS, ADDRESS),
        *(*map(np.int64, (*queries.shape, *queries.strides)), np.float64(MIN_NORM)),
        *(ADDRESS, ADDRESS, ADDRESS),
    )


def _problem_fields(corpus: Layout, metric: Metric, scores: Layout) -> tuple[float, ...]:
    """Those that follow the addresses."""
    return (
        *(scores.shape[0], *corpus.shape, *corpus.strides, is_in_vectors(corpus)),
        *(METRICS.index(metric), scores.dtype == dtypes.float64, scores.shape[1]),
        *(MIN_NORM, summing_error(corpus.shape[1], dtypes.float64)),
    )


def score_listed(
    gpu: Gpu, queries: Measured, corpus: Array, rows: Array, metric: Metric, out: Array
) -> None:
    count, each = rows.shape
    scorer = kernel(SOURCE, "score_listed", corpus.dtype, METRICS.index(metric))
    launch = gpu.prepare(
        *(scorer, count * ceil_div(each, ROUND), THREADS),
        *(_PROBLEM, rows, np.int64(each), out),
    )
    fields = _problem_fields(gpu.layout(corpus), metric, gpu.layout(out))
    launch(*queries, gpu.address(corpus), *fields)


class Refinement:
    """Prepared once, and then called with addresses. The outputs are contiguous, with k <= MAX_K.

    `start` is the index of the corpus's first row. Unless that is 0, the outputs must hold the best
    of the rows before it.
    """

    def __init__(
        self,
        gpu: Gpu,
        corpus: Layout,
        mask: Layout | None,
        ceilings: Layout,
        group: int,
        metric: Metric,
        scores: Layout,
    ) -> None:
        (count, k), groups = scores.shape, ceilings.shape[0]
        slices = min(groups, CAPACITY, max(MIN_SLICES, SLICES_FOR_EACH_K * k))
        blocks = max(1, RESIDENT * gpu.multiprocessors // count)  # For each query.
        threads = 4 * THREADS * gpu.multiprocessors
        splits = max(1, min(threads // (count * slices), groups // (8 * slices)))
        self._room = min(blocks, slices) * k
        notes = 8 * count * slices, 8 * count * slices, 8 * count, 8 * count
        *self._starts, self.scratch_bytes = side_by_side(*notes, count * self._room * FOUND_BYTES)
        self._problem, self._mask = _problem_fields(corpus, metric, scores), mask_fields(mask)
        self._ceilings = ceilings.strides[0], group, groups, slices

        self._clear = gpu.prepare(
            *(_CLEAR, ceil_div(self._starts[-1] // 8, THREADS), THREADS),
            *(ADDRESS, np.int64(self._starts[-1] // 8)),
        )
        self._find_peaks = gpu.prepare(
            kernel(SOURCE, "find_peaks", ceilings.dtype),
            *(ceil_div(count * slices * splits, THREADS), THREADS),
            *(_CEILINGS, np.int64(count), np.int64(splits), _NOTES),
        )
        self._scorers = [
            gpu.prepare(
                *(
                    kernel(SOURCE, name, corpus.dtype, METRICS.index(metric)),
                    count * parts,
                    THREADS,
                ),
                *(_PROBLEM, _CEILINGS, MASK, np.int32(parts), _NOTES),
            )
            for name, parts in [("set_bars", min(blocks, k)), ("score_hopefuls", self._room // k)]
        ]
        self._keep_best = gpu.prepare(
            *(kernel(SOURCE, "keep_best", scores.dtype), count, THREADS),
            *(_PROBLEM, _NOTES, Late("q"), ADDRESS, ADDRESS),
        )

    def __call__(
        self,
        queries: Measured,
        corpus: int,
        mask: int,
        ceilings: int,
        start: int,
        outputs: tuple[int, int],
        scratch: int,
    ) -> None:
        problem, known = (*queries, corpus, *self._problem), (ceilings, *self._ceilings)
        notes = (*[scratch + each for each in self._starts], self._room)
        self._clear(scratch)
        self._find_peaks(*known, *notes)
        for launch in self._scorers:
            launch(*problem, *known, mask, *self._mask, *notes)
        self._keep_best(*problem, *notes, start, *outputs)
