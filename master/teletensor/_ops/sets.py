"""Distinct values and membership. Each NaN is a value of its own, and the two zeros are one."""

from __future__ import annotations

import math
from typing import Any

from teletensor._base.args import as_bool, public
from teletensor._core.dispatch import Value, call, deliver, is_offered
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import arange, ones, tensor
from teletensor._ops.indexing import cat, with_dim
from teletensor._ops.order import searchsorted
from teletensor._ops.running import diff
from teletensor._sharded.joining import balanced, in_any_order, sorted_shards
from teletensor_protocol import dtypes
from teletensor_protocol.ops import selection as rows

__all__ = ["isin", "unique", "unique_consecutive"]

_TURNS = 12


class Runs:
    """The runs of equal slices along the first dimension of a tensor."""

    def __init__(self, ordered: Tensor, order: Tensor | None = None) -> None:
        self.ordered = ordered
        self.order = order  # Where each slice came from, if they were sorted.
        differs = ordered[1:] != ordered[:-1]
        if differs.ndim > 1:
            differs = differs.any(range(1, differs.ndim))
        first = ones(min(len(ordered), 1), dtype=dtypes.bool_, device=ordered.device)
        self.is_start = cat([first, differs])

    @staticmethod
    def of_sorted(x: Tensor, *, with_order: bool) -> Runs:
        """Slices sort by their first element, then by their second. Real parts come first."""
        if x.ndim == 1 and not x.is_complex():
            if not with_order and is_offered(rows.sort_values, x):
                return Runs(call(rows.sort_values, [x])[0])
            return Runs(*x.sort())
        order = arange(len(x), device=x.device)
        for column in reversed(x.reshape(len(x), math.prod(x.shape[1:])).unbind(1)):
            # The sort is stable, so the last key counts the most.
            for key in (column.imag, column.real) if x.is_complex() else (column,):
                order = order[key[order].argsort()]
        return Runs(x[order], order)

    def values(self) -> Tensor:
        return self.ordered[self.is_start]

    def lengths(self) -> Tensor:
        starts = self.is_start.nonzero().squeeze(1)
        return diff(starts, append=starts.new_full(1, len(self.is_start)))

    def numbers(self) -> Tensor:
        """For each slice, in its first order, which run it is in. It lets go of the slices."""
        del self.ordered
        numbers = self.is_start.cumsum(0).sub_(1)
        if self.order is None:
            return numbers
        # Across shards, placing takes several indices for each element. So it goes in turns.
        placed = self.order.new_empty(len(numbers))
        turns = _TURNS if placed.sharded_dim is not None and placed.size > _TURNS << 12 else 1
        for turn in range(turns):
            placed[self.order[turn::turns]] = numbers[turn::turns]
        return placed


def _summary(runs: Runs, return_inverse: bool, return_counts: bool) -> list[Tensor]:
    values = runs.values()
    counts = [runs.lengths()] if as_bool(return_counts, "return_counts") else []
    return [
        values,
        *([runs.numbers()] if as_bool(return_inverse, "return_inverse") else []),
        *counts,
    ]


def _few_values(vector: Tensor, return_counts: bool) -> list[Tensor] | None:
    """If its shards hold few distinct values, only those need move."""
    if (
        vector.sharded_dim is None
        or vector.is_complex()
        or not is_offered(rows.sort_values, vector)
    ):
        return None
    local = Runs(sorted_shards(vector))
    if int(local.is_start.count_nonzero()) * len(vector.shards) > len(vector):
        return None
    values = Runs.of_sorted(local.values(), with_order=False).values()
    if not as_bool(return_counts, "return_counts"):
        return [values]
    # Across shards, a search adds up what it finds in each.
    ends = searchsorted(local.ordered, values, right=True)
    return [values, diff(ends, prepend=ends.new_zeros(1)).masked_fill(values != values, 1)]


def _shaped(input: Tensor, dim: int | None, results: list[Tensor], has_inverse: bool) -> Any:
    values, *rest = results
    if dim is None and has_inverse:
        rest[0] = rest[0].reshape(input.shape)
    if len(rest) > has_inverse:
        rest[-1] = balanced(rest[-1])
    values = balanced(values).movedim(0, dim or 0).contiguous()
    return (values, *rest) if rest else values


def _slices(input: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return input.reshape(-1)
    input, dim = with_dim(input, dim)
    return input.movedim(dim, 0)


@public
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, ascending whatever `sorted` says. It waits.

    If asked, they come in a tuple: with the index among them of each element of `input`, and with
    how often each occurs.
    """
    as_bool(sorted, "sorted")
    is_ordered = as_bool(return_inverse, "return_inverse") or dim is not None
    x = _slices(input, dim) if is_ordered else in_any_order(input)
    results = None if is_ordered else _few_values(x, return_counts)
    if results is None:
        runs = Runs.of_sorted(x, with_order=return_inverse)
        results = _summary(runs, return_inverse, return_counts)
    return _shaped(input, dim, results, return_inverse)


@public
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Like `unique`, but it keeps the order, and drops only what equals the one before it."""
    results = _summary(Runs(_slices(input, dim)), return_inverse, return_counts)
    return _shaped(input, dim, results, return_inverse)


@public
def isin(
    elements: Value,
    test_elements: Value,
    *,
    assume_unique: bool = False,
    invert: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Whether each of `elements` is anywhere in `test_elements`. It does not wait."""
    as_bool(assume_unique, "assume_unique")
    if not isinstance(elements, Tensor):
        if not isinstance(test_elements, Tensor):
            raise TypeError("one of elements and test_elements must be a Tensor")
        if isinstance(elements, dtypes.Number):
            found = (test_elements == elements).any()
        else:
            found = _members(tensor(elements, device=test_elements.device), test_elements)
    elif isinstance(test_elements, dtypes.Number):
        found = elements == test_elements
    elif isinstance(test_elements, Tensor):
        found = _members(elements, test_elements)
    else:
        found = _members(elements, tensor(test_elements, device=elements.device))
    return deliver([found.logical_not_() if as_bool(invert, "invert") else found], out)[0]


def _members(x: Tensor, members: Tensor) -> Tensor:
    members = in_any_order(members)
    if x.is_complex() or members.is_complex():  # Search the numbers of their runs.
        numbers = Runs.of_sorted(cat([x.flatten(), members]), with_order=True).numbers()
        return _members(numbers[: x.size].reshape(x.shape), numbers[x.size :])
    if is_offered(rows.isin, x):
        return call(rows.isin, [x, members])[0]
    if not members.size:
        return x.new_zeros(x.shape, dtype=dtypes.bool_)
    ordered = members.sort().values
    return ordered.take(searchsorted(ordered[:-1], x)) == x


class Methods:
    __slots__ = ()

    unique = unique
    unique_consecutive = unique_consecutive
