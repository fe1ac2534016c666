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
from teletensor._sharded.cuts import GATHERED_ELEMENTS, index_dtype
from teletensor._sharded.joining import (
    balanced,
    in_any_order,
    parts_of_shards,
    sorted_shards,
    turns_to_permute,
)
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import selection as rows

__all__ = ["isin", "unique", "unique_consecutive"]

_LEAST_TURNS = 4  # They keep the placing of an inverse within three shares.


class Runs:
    """The runs of equal slices along the first dimension of a tensor.

    Indices take more room than most data. So across shards they are narrow until they are results,
    and each method lets go of what it is the last to need. Call them in their order here.
    """

    def __init__(self, ordered: Tensor, order: Tensor | None = None) -> None:
        self.ordered = ordered
        self.order = order  # Where each slice came from, if they were sorted.
        self._narrow = _index_dtype(ordered)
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
            ordered, order = x.sort()
            order = order.to(_index_dtype(x))
            return Runs(ordered, order)
        order = arange(len(x), device=x.device)
        for column in reversed(x.reshape(len(x), math.prod(x.shape[1:])).unbind(1)):
            # The sort is stable, so the last key counts the most.
            for key in (column.imag, column.real) if x.is_complex() else (column,):
                order = order[key[order].argsort()]
        return Runs(x[order], order)

    def values(self) -> Tensor:
        values = self.ordered[self.is_start]
        del self.ordered
        return balanced(values)

    def origins(self) -> Tensor:
        """For each run, where its first slice came from."""
        assert self.order is not None
        return balanced(self.order[self.is_start]).long()

    def numbers(self, shape: Shape) -> Tensor:
        """For each slice, in its first order, which run it is in."""
        numbers, order, self.order = (
            self.is_start.cumsum(0, dtype=self._narrow).sub_(1),
            self.order,
            None,
        )
        if order is not None:
            numbers = _placed(numbers, order)
            del order
        numbers = numbers.reshape(shape)
        return numbers.long()

    def lengths(self) -> Tensor:
        starts = self.is_start.nonzero().squeeze(1).to(self._narrow)
        lengths = diff(starts, append=starts.new_full(1, len(self.is_start)))
        del starts, self.is_start
        lengths = balanced(lengths)
        return lengths.long()


def _index_dtype(x: Tensor) -> dtypes.DType:
    return dtypes.int64 if x.sharded_dim is None else index_dtype(len(x))


def _placed(values: Tensor, order: Tensor) -> Tensor:
    """Across shards, placing takes several indices for each element. So it goes in turns."""
    placed, turns = order.new_empty(len(values), dtype=values.dtype), 1
    if placed.sharded_dim is not None and placed.size > GATHERED_ELEMENTS:
        turns = max(turns_to_permute(placed), _LEAST_TURNS)
    for turn in range(turns):
        placed[order[turn::turns]] = values[turn::turns]
    return placed


def _summary(runs: Runs, inverse: Shape | None, has_counts: bool) -> list[Tensor]:
    """`inverse` is the shape of that result, if it is wanted."""
    return [
        runs.values(),
        *([] if inverse is None else [runs.numbers(inverse)]),
        *([runs.lengths()] if has_counts else []),
    ]


def _few_values(x: Tensor, has_inverse: bool, has_counts: bool) -> list[Tensor] | None:
    """If its shards hold few distinct values, only those need move."""
    if x.sharded_dim is None or x.is_complex() or not is_offered(rows.sort_values, x):
        return None
    ordered, found = sorted_shards(x), []
    spare = len(ordered) // len(ordered.shards)
    # Comparing takes two bytes for each element, which is much beside a narrow dtype.
    for part in parts_of_shards(ordered, max(4 // x.dtype.itemsize, 1)):
        is_start = Runs(part).is_start
        if (spare := spare - int(is_start.count_nonzero())) < 0:
            return None
        found.append(part[is_start])
        del is_start
    values = Runs.of_sorted(cat(found), with_order=False).values()
    if has_inverse and values[-1:].isnan().any():  # A search cannot tell one NaN from another.
        return None
    counts = []
    if has_counts:  # Across shards, a search adds up what it finds in each.
        ends = searchsorted(ordered, values, right=True)
        lengths = diff(ends, prepend=ends.new_zeros(1)).masked_fill(values != values, 1)
        counts.append(balanced(lengths))
    del ordered, part
    return [values, *([searchsorted(values, x)] if has_inverse else []), *counts]


def _shaped(dim: int | None, results: list[Tensor]) -> Any:
    values, *rest = results
    values = values.movedim(0, dim or 0).contiguous()
    return (values, *rest) if rest else values


def _inverse_shape(input: Tensor, dim: int | None, return_inverse: bool) -> Shape | None:
    if not as_bool(return_inverse, "return_inverse"):
        return None
    return input.shape if dim is None else (-1,)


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
    inverse = _inverse_shape(input, dim, return_inverse)
    has_inverse, has_counts = inverse is not None, as_bool(return_counts, "return_counts")
    results = _few_values(input, has_inverse, has_counts) if dim is None else None
    if results is None:
        is_ordered = has_inverse or dim is not None
        runs = Runs.of_sorted(
            _slices(input, dim) if is_ordered else in_any_order(input), with_order=has_inverse
        )
        results = _summary(runs, inverse, has_counts)
    return _shaped(dim, results)


@public
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Like `unique`, but it keeps the order, and drops only what equals the one before it."""
    inverse = _inverse_shape(input, dim, return_inverse)
    has_counts = as_bool(return_counts, "return_counts")
    return _shaped(dim, _summary(Runs(_slices(input, dim)), inverse, has_counts))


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
        numbers = Runs.of_sorted(cat([x.flatten(), members]), with_order=True).numbers((-1,))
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
