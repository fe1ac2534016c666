"""Set functions, which all begin by sorting.

The unique values come in ascending order, and the functions wait for their number. Each NaN is a
value of its own, and the two zeros are one.
"""

from typing import NamedTuple

from teletensor._base.args import public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor._ops.sets import Runs

__all__ = ["isin", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@public
def isin(x1: Tensor | int, x2: Tensor | int, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is anywhere in `x2`. It does not wait."""
    return tt.isin(x1, x2, invert=invert)


@public
def unique_all(x: Tensor, /) -> UniqueAll:
    """The unique values, where each first occurs, which each element is, and how many there are."""
    runs = Runs.of_sorted(tt.flatten(x), with_order=True)
    return UniqueAll(runs.values(), runs.origins(), runs.numbers(x.shape), runs.lengths())


@public
def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The unique values, and how often each occurs."""
    return UniqueCounts(*tt.unique(x, return_counts=True))


@public
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The unique values, and the indices into them that give `x` again."""
    return UniqueInverse(*tt.unique(x, return_inverse=True))


@public
def unique_values(x: Tensor, /) -> Tensor:
    """The unique values."""
    values: Tensor = tt.unique(x)
    return values
