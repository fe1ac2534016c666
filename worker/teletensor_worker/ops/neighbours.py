"""Exact nearest neighbours, by filtering and refining.

A matrix product is fast, but it cannot rank: it cancels for near points, and may round two equal
rows differently. So it only gives each group of rows a ceiling (see search.py). Groups are scored
exactly, highest ceiling first, until the next cannot reach the k-th best score so far. That takes
one round for most data. Where the ceilings tell nothing apart, it ends by scoring every row.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, cast

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import runs
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import Attrs, Op, neighbours
from teletensor_protocol.ops.neighbours import Metric
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cpu.neighbours import CpuSteps
from teletensor_worker.backends.cuda import neighbours as gpu_neighbours
from teletensor_worker.backends.cuda.neighbours_refine import MAX_K
from teletensor_worker.backends.cuda.neighbours_search import Search
from teletensor_worker.backends.search import Batch, Queries, Steps, summing_error
from teletensor_worker.ops.indexing import true_places
from teletensor_worker.ops.registry import Kernel, implements, launches

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

MIN_BATCH = 512  # Queries that share one pass over the corpus.
MAX_BATCH = 16384
MAX_GROUP = 128
SCORED_SHARE = 2048  # Groups are as long as lets the first round score one row in this many.
GROWTH = 8  # From one round to the next.


@cache
def _steps(backend: Backend) -> Steps:
    if backend.gpu is None:
        return CpuSteps()
    from teletensor_worker.backends.cuda.blas import Blas

    return gpu_neighbours.GpuSteps(backend.gpu, Blas())


@implements(neighbours.knn)
def knn(
    backend: Backend,
    outputs: list[Array],
    queries: Array,
    corpus: Array,
    mask: Array | None = None,
    *,
    k: int,
    metric: Metric,
) -> None:
    search(backend, _steps(backend), outputs, queries, corpus, mask, metric)


def search(
    backend: Backend,
    steps: Steps,
    outputs: list[Array],
    queries: Array,
    corpus: Array,
    mask: Array | None,
    metric: Metric,
) -> None:
    scores, indices = outputs
    if scores.size == 0:
        return
    (count, k), rows = scores.shape, len(corpus)
    if rows == 0:
        scores.fill(math.inf if metric == "l2" else -math.inf)
        indices.fill(-1)
        return
    if mask is not None and mask.ndim == 1:
        mask = backend.xp.broadcast_to(mask, (count, rows))
    for batch in _batches(count, corpus.shape, k, steps.budget, partial(steps.group, corpus)):
        own = slice(batch.queries.start, batch.queries.stop)
        batched = metric, steps.measure(queries[own]), scores[own], indices[own]
        best = steps.best(*batched) or _Rounds(backend, steps, *batched)
        for segment in batch.segments:
            part = slice(segment.start, segment.stop)
            allowed = None if mask is None else mask[own, part]
            best.consider(corpus[part], allowed, segment.start, batch.group)
        if isinstance(best, _Rounds) and metric == "l2" and mask is not None:
            backend.xp.copyto(best.scores, math.inf, where=best.indices < 0)


@launches(neighbours.knn)
def _launcher(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    (scores, _), (queries, corpus, *masks) = outputs, cast("Sequence[Layout]", inputs)
    (count, k), rows = scores.shape, corpus.shape[0]
    if not (count and rows and 0 < k <= MAX_K):
        return None
    group_for = partial(gpu_neighbours.fused_group, gpu, corpus)
    batches = _batches(count, corpus.shape, k, gpu_neighbours.BUDGET, group_for)
    if not all(group_for(len(batch.queries), k) for batch in batches):
        return None
    mask = masks[0] if masks else None
    if mask and len(mask.shape) == 1:
        mask = mask._replace(shape=(count, rows), strides=(0, *mask.strides))
    search = Search(gpu, batches, scores, queries, corpus, mask, attrs["metric"])
    return Kernel(launch=search, capturable=True)


def _batches(
    count: int, shape: Shape, k: int, budget: int, group_for: Callable[[int, int], int | None]
) -> list[Batch]:
    """`group_for` takes a number of queries and k, as `Steps.group` does."""
    rows, width = shape
    short = max(1, min(rows // (_first_round(k) * SCORED_SHARE), MAX_GROUP))
    held = max(rows // (group_for(count, k) or 1), 4 * (width + _first_round(k)))
    size = min(count, max(MIN_BATCH, min(MAX_BATCH, budget // held) // MIN_BATCH * MIN_BATCH))
    batches = []
    for own in _cut(count, size):
        group = group_for(len(own), k) or short
        batches.append(Batch(own, group, _cut(rows, max(1, budget // size) * group)))
    return batches


def _cut(length: int, size: int) -> list[range]:
    return [range(run.start, run.stop) for run in runs(length, size)]


def _first_round(k: int) -> int:
    return k + k // 2 + 8


class _Rounds:
    """A `Best` that works in rounds, after each of which the host sees who is left."""

    def __init__(
        self,
        backend: Backend,
        steps: Steps,
        metric: Metric,
        queries: Queries,
        scores: Array,
        indices: Array,
    ) -> None:
        self.backend, self.xp, self.steps, self.metric = backend, backend.xp, steps, metric
        self.queries, self.scores, self.indices = queries, scores, indices
        self.last = math.nan if metric == "l2" else -math.inf  # What topk ranks last.
        scores.fill(self.last)
        indices.fill(-1)

    def consider(self, corpus: Array, mask: Array | None, start: int, group: int) -> None:
        xp, reach = self.xp, _first_round(self.scores.shape[1])
        ceilings = self.steps.ceilings(self.queries, corpus, mask, self.metric, group).T
        unsettled, done = xp.arange(len(ceilings)), 0
        while True:
            reach = min(reach, ceilings.shape[1])
            highest, groups = self._topk(ceilings, reach, largest=True)
            step = max(1, self.steps.budget // (8 * group * len(unsettled)))
            for at in range(done, reach, step):
                hopeful = self._could_win(unsettled, highest[:, at : at + step])
                rows = groups[:, at : at + step, None] * group + xp.arange(group)
                wanted = hopeful[:, :, None] & (rows < len(corpus))
                if mask is not None:
                    wanted &= mask[unsettled[:, None, None], xp.minimum(rows, len(corpus) - 1)]
                rows = xp.where(wanted, rows, -1).reshape(len(unsettled), -1)
                self._merge(unsettled, corpus, rows, start)
            if reach == ceilings.shape[1]:
                return
            (left,) = true_places(self.backend, self._could_win(unsettled, highest[:, -1:])[:, 0])
            if len(left) == 0:
                return
            unsettled, ceilings, done, reach = (
                unsettled[left],
                ceilings[left],
                reach,
                reach * GROWTH,
            )

    def _could_win(self, which: Array, ceilings: Array) -> Array:
        """Whether a row under each ceiling might beat or tie the k-th best. NaN says it might."""
        hope, bar = ceilings.astype(dtypes.float64), self.scores[:, -1][which][:, None]
        if self.metric == "ip":
            hope *= self.queries.norms[which][:, None]
        elif self.metric == "l2":
            margin = summing_error(self.queries.points.shape[1], dtypes.float64)
            hope -= self.queries.squares[which][:, None] * (1 - margin)
        # A NaN is beaten by any distance, and on the other metrics by nothing finite.
        bar = -bar if self.metric == "l2" else self.xp.fmin(bar, math.inf)
        # Scores are ranked once they are rounded, and rounding keeps a bound a bound.
        doubtful: Array = ~(hope.astype(bar.dtype) < bar) & (ceilings != -math.inf)
        return doubtful

    def _merge(self, which: Array, corpus: Array, rows: Array, start: int) -> None:
        xp, k = self.xp, self.scores.shape[1]
        scores = xp.full(rows.shape, self.last, self.scores.dtype)
        self.steps.score(
            Queries(*(each[which] for each in self.queries)), corpus, rows, self.metric, scores
        )
        scores = xp.concatenate([self.scores[which], scores], axis=1)
        rows = xp.concatenate([self.indices[which], xp.where(rows < 0, rows, rows + start)], axis=1)
        # In the order of their indices, topk settles ties. Unsigned, -1 comes after every row.
        rows, order = self._topk(rows.view(dtypes.uint64), rows.shape[1], largest=False)
        best, won = self._topk(self._pick(scores, order), k, largest=self.metric != "l2")
        self.scores[which], self.indices[which] = best, self._pick(rows.view(dtypes.int64), won)

    def _topk(self, x: Array, k: int, *, largest: bool) -> tuple[Array, Array]:
        values, indices = (self.xp.empty((len(x), k), dtype) for dtype in (x.dtype, dtypes.int64))
        self.backend.topk(x, values, indices, k=k, dim=1, largest=largest)
        return values, indices

    def _pick(self, x: Array, columns: Array) -> Array:
        return x.take(columns + self.xp.arange(0, x.size, x.shape[1])[:, None])
