"""The steps of a nearest-neighbour search, a cache-sized tile at a time. See search.py."""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import runs
from teletensor_protocol.ops.neighbours import Metric
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cpu.elements import widen
from teletensor_worker.backends.search import MIN_NORM, Queries, slack

SCORED_AT_ONCE = 1 << 15  # Coordinates.


class CpuSteps:
    def __init__(self, budget: int = 1 << 22, tile: int = 1 << 19) -> None:
        self.budget = budget
        self._tile = tile  # In elements: of the corpus, and of its product with the queries.

    def group(self, corpus: Array, count: int, k: int) -> None:
        return None

    def measure(self, queries: Array) -> Queries:
        points = widen(queries, dtypes.float64)
        squares = _dots(points, points)
        return Queries(points, squares, np.maximum(np.sqrt(squares), MIN_NORM))

    def best(self, metric: Metric, queries: Queries, scores: Array, indices: Array) -> None:
        return None

    def ceilings(
        self, queries: Queries, corpus: Array, mask: Array | None, metric: Metric, group: int
    ) -> Array:
        count, width = queries.points.shape
        dtype = dtypes.float64 if corpus.dtype == dtypes.float64 else dtypes.float32
        units = (queries.points / queries.norms[:, None]).astype(dtype).T
        doubled = (2 * queries.norms).astype(dtype)
        relative = slack(width, dtype, dtype).relative  # MIN_NORM times this dwarfs any underflow.
        out = np.empty((-(-len(corpus) // group), count), dtype)
        step = min(len(out), max(1, self._tile // (max(count, width) * group)))
        space = np.empty((step * group, count), dtype)
        for first in range(0, len(out), step):
            part = slice(first * group, (first + step) * group)
            tile = widen(corpus[part], dtype)
            merits = np.matmul(tile, units, out=space[: len(tile)])
            squares = np.einsum("ij,ij->i", tile, tile)[:, None]
            norms = np.maximum(np.sqrt(squares), MIN_NORM)
            merits += relative * norms
            if metric == "cosine":
                merits /= norms
            elif metric == "l2":
                merits *= doubled
                merits -= squares * (1 - relative)
                np.maximum(merits, np.finfo(dtype).min, out=merits)  # -inf is for masked rows.
            if mask is not None:
                merits[~(mask[:, part].T if mask.strides[0] else mask[0, part])] = -np.inf
            space[len(tile) :] = -np.inf
            highest = out[first : first + step]
            space.reshape(step, group, count)[: len(highest)].max(axis=1, out=highest)
        return out

    def score(
        self, queries: Queries, corpus: Array, rows: Array, metric: Metric, out: Array
    ) -> None:
        which, slots = np.nonzero(rows >= 0)
        step = max(1, SCORED_AT_ONCE // corpus.shape[1])
        for run in runs(len(which), step):
            pairs = which[run], slots[run]
            q, c = queries.points[pairs[0]], widen(corpus[rows[pairs]], dtypes.float64)
            if metric == "l2":
                q = c = q - c
            scores = _dots(q, c)
            if metric == "cosine":
                scores /= _norms(q) * _norms(c)
            out[pairs] = scores


def _dots(a: Array, b: Array) -> Array:
    """Not by BLAS, whose order of summing may depend on where a row lies."""
    dots: Array = (a * b).sum(axis=1)
    return dots


def _norms(x: Array) -> Array:
    norms: Array = np.maximum(np.sqrt(_dots(x, x)), MIN_NORM)
    return norms
