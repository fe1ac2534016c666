"""What each backend supplies to the nearest-neighbour search of ops/neighbours.py.

A *ceiling* is a number that a row's merit for a query cannot exceed, whatever rounding did to the
matrix product that it comes from. With u = q / |q|, merit is u.c for "ip", u.c / |c| for "cosine",
and 2 |q| u.c - |c|^2 for "l2". So higher is better on every metric.
"""

from typing import Any, NamedTuple, Protocol

import ml_dtypes

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.neighbours import Metric
from teletensor_worker.backends.base import Array

MIN_NORM = 1e-12  # Norms are raised to this before anything is divided by them.

_finfo: Any = ml_dtypes.finfo  # NumPy's does not know bfloat16.


class Queries(NamedTuple):
    """In float64."""

    points: Array
    squares: Array  # |q|^2
    norms: Array  # |q|, or MIN_NORM


class Batch(NamedTuple):
    """Queries that share a pass over the corpus, which goes a segment at a time."""

    queries: range
    group: int
    segments: list[range]


class Best(Protocol):
    """The k best rows so far for a batch of queries, which it keeps in the search's outputs."""

    def consider(self, corpus: Array, mask: Array | None, start: int, group: int) -> None:
        """Takes in the rows of `corpus`, the first of which has the index `start`."""


class Steps(Protocol):
    """A mask has the shape (queries, rows). One that all queries share has a stride of 0."""

    budget: int  # How many ceilings to hold at once.

    def group(self, corpus: Array, count: int, k: int) -> int | None:
        """How many rows should share a ceiling, if it matters to `ceilings`."""

    def measure(self, queries: Array) -> Queries: ...

    def best(self, metric: Metric, queries: Queries, scores: Array, indices: Array) -> Best | None:
        """The backend's own way to refine, if it has one for these outputs."""

    def ceilings(
        self, queries: Queries, corpus: Array, mask: Array | None, metric: Metric, group: int
    ) -> Array:
        """The highest ceiling in each run of `group` rows, with shape (groups, queries).

        It is -inf only where the mask allows none of them, and inf or NaN where nothing is known.
        """

    def score(
        self, queries: Queries, corpus: Array, rows: Array, metric: Metric, out: Array
    ) -> None:
        """Scores each query against its own `rows`, in float64. Leaves `out` alone where one is -1.

        The order of the sum is fixed, so equal rows get equal scores wherever they lie.
        """


class ErrorBound(NamedTuple):
    """A computed u.c is within `relative` |c| + min(`absolute`, 2 |c|) of the true one."""

    relative: float
    absolute: float


def summing_error(width: int, dtype: DType) -> float:
    """Four times the usual bound, to cover tensor cores, which truncate, and the steps around."""
    return 2 * (width + 8) * float(_finfo(dtype).eps)


def slack(width: int, factors: DType, products: DType) -> ErrorBound:
    """For u rounded to `factors`, summed in float32 or wider, and stored as `products`."""
    inputs, outputs = _finfo(factors), _finfo(products)
    rounding = (float(inputs.eps) + float(outputs.eps)) / 2
    summing = summing_error(width, dtypes.widen_half(products))
    return ErrorBound(rounding + summing, float(outputs.smallest_subnormal))
