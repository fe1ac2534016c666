"""From ceilings to the k best rows, without waiting for the GPU. See neighbours_refine.cu."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from teletensor_protocol import dtypes
from teletensor_protocol.ops.neighbours import METRICS, POINTS, Metric
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.kernel import Kernel
from teletensor_worker.backends.cuda.neighbours_common import (
    THREADS,
    by_value,
    is_in_vectors,
    kernel,
    mask_argument,
)
from teletensor_worker.backends.cuda.topk_plan import ceil_div
from teletensor_worker.backends.search import MIN_NORM, Queries, Steps, summing_error

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

SOURCE = "neighbours_refine.cu"

# Fixed by the kernels.
CAPACITY = 2048
ROUND = 128
FOUND_BYTES = 16
RESIDENT = 3

MAX_K = CAPACITY // 2
MIN_SLICES = 256
SLICES_FOR_EACH_K = 8  # The more there are, the fewer of the best rows hide one another.


def variants() -> Iterator[Kernel]:
    for name in ("measure_queries", "set_bars", "score_hopefuls", "score_listed"):
        yield from (kernel(SOURCE, name, dtype) for dtype in POINTS)
    for name in ("find_peaks", "keep_best"):
        yield from (kernel(SOURCE, name, dtype) for dtype in (dtypes.float32, dtypes.float64))


def measure(gpu: Gpu, queries: Array) -> Queries:
    count, width = queries.shape
    points = gpu.empty(count * width, np.float64).reshape(count, width)
    measured = Queries(points, gpu.empty(count, np.float64), gpu.empty(count, np.float64))
    sizes = (count, width, *(stride // queries.itemsize for stride in queries.strides))
    gpu.launch(
        *(kernel(SOURCE, "measure_queries", queries.dtype), ceil_div(32 * count, THREADS), THREADS),
        *(queries, *map(np.int64, sizes), np.float64(MIN_NORM), *measured),
    )
    return measured


def _problem(
    gpu: Gpu, queries: Queries, corpus: Array, metric: Metric, scores: Array
) -> npt.NDArray[np.void]:
    return by_value(
        "13q2d",
        *map(gpu.address, (*queries, corpus)),
        *(len(scores), *corpus.shape, *(stride // corpus.itemsize for stride in corpus.strides)),
        *(is_in_vectors(gpu, corpus), METRICS.index(metric), scores.dtype == dtypes.float64),
        *(scores.shape[1], MIN_NORM, summing_error(corpus.shape[1], dtypes.float64)),
    )


def score(
    gpu: Gpu, queries: Queries, corpus: Array, rows: Array, metric: Metric, out: Array
) -> None:
    count, each = rows.shape
    gpu.launch(
        *(kernel(SOURCE, "score_listed", corpus.dtype), count * ceil_div(each, ROUND), THREADS),
        *(_problem(gpu, queries, corpus, metric, out), rows, np.int64(each), out),
    )


class GpuBest:
    """The `Best` of search.py, for a k of at most MAX_K. The outputs are contiguous."""

    def __init__(
        self,
        gpu: Gpu,
        steps: Steps,
        metric: Metric,
        queries: Queries,
        scores: Array,
        indices: Array,
    ) -> None:
        self._gpu, self._steps, self._metric = gpu, steps, metric
        self._queries, self._scores, self._indices = queries, scores, indices

    def consider(self, corpus: Array, mask: Array | None, start: int, group: int) -> None:
        gpu, scores, dtype = self._gpu, self._scores, corpus.dtype
        values = self._steps.ceilings(self._queries, corpus, mask, self._metric, group)
        (count, k), groups = scores.shape, len(values)
        slices = min(groups, CAPACITY, max(MIN_SLICES, SLICES_FOR_EACH_K * k))
        pitch = values.strides[0] // values.itemsize
        ceilings = by_value("5q", gpu.address(values), pitch, group, groups, slices)
        problem = _problem(gpu, self._queries, corpus, self._metric, scores)

        blocks = max(1, RESIDENT * gpu.multiprocessors // count)  # For each query.
        room = min(blocks, slices) * k
        zeros = gpu.zeros(2 * count * (slices + 1), np.uint64)
        found = gpu.empty(count * room * FOUND_BYTES, np.uint8)
        starts = (0, slices, 2 * slices, 2 * slices + 1)
        addresses = (gpu.address(zeros) + 8 * count * at for at in starts)
        notes = by_value("6q", *addresses, gpu.address(found), room)

        threads = 4 * THREADS * gpu.multiprocessors
        splits = max(1, min(threads // (count * slices), groups // (8 * slices)))
        gpu.launch(
            kernel(SOURCE, "find_peaks", values.dtype),
            *(ceil_div(count * slices * splits, THREADS), THREADS),
            *(ceilings, np.int64(count), np.int64(splits), notes),
        )
        allowed = mask_argument(gpu, mask)
        for name, parts in ("set_bars", min(blocks, k)), ("score_hopefuls", min(blocks, slices)):
            arguments = problem, ceilings, allowed, np.int32(parts), notes
            gpu.launch(kernel(SOURCE, name, dtype), count * parts, THREADS, *arguments)
        gpu.launch(
            *(kernel(SOURCE, "keep_best", scores.dtype), count, THREADS),
            *(problem, notes, np.int64(start), scores, self._indices),
        )
