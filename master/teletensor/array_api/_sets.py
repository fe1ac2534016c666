"""Set functions, which all begin by sorting.

The unique values come in ascending order, and the functions wait for their number. Each NaN is a
value of its own, and the two zeros are one.
"""

from typing import NamedTuple

import numpy as np

from teletensor._base.args import public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api._creation import asarray
from teletensor.array_api._utility import diff
from teletensor_protocol import dtypes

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


class _Runs:
    """An array's elements in order, where equal ones form runs."""

    def __init__(self, x: Tensor) -> None:
        flat = tt.flatten(x)
        if x.dtype in dtypes.COMPLEX:  # The sort is stable, so the last key counts the most.
            by_imag = flat.imag.argsort()
            self.order = by_imag[flat.real[by_imag].argsort()]
            self.sorted = flat[self.order]
        else:
            self.sorted, self.order = flat.sort()
        first = tt.ones_like(flat[:1], dtype=tt.bool)
        self.is_start = tt.cat([first, self.sorted[1:] != self.sorted[:-1]])
        self.shape = x.shape

    def starts(self) -> Tensor:
        return self.is_start.nonzero().squeeze(1)

    def lengths(self, starts: Tensor) -> Tensor:
        return diff(starts, append=starts.new_full(1, self.order.size))

    def numbers(self) -> Tensor:
        """For each element of the array, which run it is in."""
        return self.order.scatter(0, self.order, self.is_start.cumsum(0) - 1).reshape(self.shape)


@public
def isin(x1: Tensor | int, x2: Tensor | int, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is anywhere in `x2`. It does not wait."""
    if isinstance(x1, Tensor) and isinstance(x2, np.ndarray | list):  # xarray passes a NumPy array.
        x2 = asarray(x2, device=x1.device)
    if not isinstance(x1, Tensor):
        found = tt.eq(x1, x2).any()
    elif not isinstance(x2, Tensor):
        found = tt.eq(x1, x2)
    elif x2.size == 0:
        found = tt.zeros_like(x1, dtype=tt.bool)
    elif x1.dtype in dtypes.COMPLEX or x2.dtype in dtypes.COMPLEX:  # Search their runs' numbers.
        numbers = _Runs(tt.cat([x1.flatten(), x2.flatten()])).numbers()
        found = isin(numbers[: x1.size].reshape(x1.shape), numbers[x1.size :])
    else:
        members = x2.flatten().sort().values
        found = members.take(tt.searchsorted(members[:-1], x1)) == x1
    return ~found if invert else found


@public
def unique_all(x: Tensor, /) -> UniqueAll:
    """The unique values, where each first occurs, which each element is, and how many there are."""
    runs = _Runs(x)
    starts = runs.starts()
    return UniqueAll(runs.sorted[starts], runs.order[starts], runs.numbers(), runs.lengths(starts))


@public
def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The unique values, and how often each occurs."""
    runs = _Runs(x)
    starts = runs.starts()
    return UniqueCounts(runs.sorted[starts], runs.lengths(starts))


@public
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The unique values, and the indices into them that give `x` again."""
    runs = _Runs(x)
    return UniqueInverse(runs.sorted[runs.is_start], runs.numbers())


@public
def unique_values(x: Tensor, /) -> Tensor:
    """The unique values."""
    runs = _Runs(x)
    return runs.sorted[runs.is_start]
