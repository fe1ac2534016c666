"""A whole search as launches that are prepared once, so that a call costs the host little."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from teletensor_protocol.layout import Layout
from teletensor_protocol.ops.neighbours import Metric
from teletensor_worker.backends.cuda import neighbours_fused as fused
from teletensor_worker.backends.cuda import neighbours_refine as refine
from teletensor_worker.backends.cuda.neighbours_common import Measured, side_by_side
from teletensor_worker.backends.search import Batch

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu, Launch


class _Segment(NamedTuple):
    start: int
    ceilings: fused.FusedCeilings
    refinement: refine.Refinement


def _first(matrix: Layout, rows: int, columns: int | None = None) -> Layout:
    return matrix._replace(shape=(rows, matrix.shape[1] if columns is None else columns))


class Search:
    """For batches that the fused kernels all take, and a mask of shape (queries, rows), or none."""

    def __init__(
        self,
        gpu: Gpu,
        batches: Sequence[Batch],
        scores: Layout,
        queries: Layout,
        corpus: Layout,
        mask: Layout | None,
        metric: Metric,
    ) -> None:
        @functools.cache
        def prepare(count: int, rows: int) -> tuple[fused.FusedCeilings, refine.Refinement]:
            tiling, part = fused.tiling_for(gpu, corpus, count), _first(corpus, rows)
            assert tiling is not None
            allowed, own = mask and _first(mask, count, rows), _first(scores, count)
            ceilings = fused.FusedCeilings(gpu, tiling, count, part, allowed, metric)
            group = tiling.group
            return ceilings, refine.Refinement(gpu, part, allowed, ceilings.out, group, metric, own)

        self._batches: list[tuple[int, Launch, list[_Segment]]] = []
        for own, _, parts in batches:
            segments = [_Segment(part.start, *prepare(len(own), len(part))) for part in parts]
            measure = refine.measuring(gpu, _first(queries, len(own)))
            self._batches.append((own.start, measure, segments))
        every = [segment for _, _, segments in self._batches for segment in segments]
        count = len(batches[0].queries)
        *self._starts, self._scratch_bytes = side_by_side(
            *(8 * count * corpus.shape[1], 8 * count, 8 * count),
            max(each.ceilings.out_bytes for each in every),
            max(max(each.ceilings.scratch_bytes, each.refinement.scratch_bytes) for each in every),
        )
        self._gpu, self._mask_steps = gpu, mask.strides if mask else (0, 0)
        self._pitches = [x.strides[0] * x.dtype.itemsize for x in (scores, queries, corpus)]
        self._index_pitch = 8 * scores.shape[1]

    def __call__(self, scores: int, indices: int, queries: int, corpus: int, mask: int = 0) -> None:
        memory = self._gpu.empty(self._scratch_bytes, np.uint8)
        base = self._gpu.address(memory)
        points, squares, norms, out, scratch = [base + start for start in self._starts]
        measured = Measured(points, squares, norms)
        (score_pitch, query_pitch, row_pitch), (down, across) = self._pitches, self._mask_steps
        for top, measure, segments in self._batches:
            measure(queries + top * query_pitch, *measured)
            outputs = scores + top * score_pitch, indices + top * self._index_pitch
            for start, ceilings, refinement in segments:
                rows, allowed = corpus + start * row_pitch, mask + top * down + start * across
                ceilings(measured, rows, allowed, out, scratch)
                refinement(measured, rows, allowed, out, start, outputs, scratch)
