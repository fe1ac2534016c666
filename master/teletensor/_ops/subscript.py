"""`x[key]` and `x[key] = value`.

Integers, slices, None and Ellipsis make a view. Masks and arrays of integers then pick from that
view, and so make a copy. The arrays broadcast together, and their shape takes the place of the
dimensions that they index, or comes first if a slice or None lies between two of them. As in
PyTorch and unlike in NumPy, a plain integer has no say in that: its dimension is gone by then.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from teletensor._base.args import as_bool, public
from teletensor._base.striding import ALL
from teletensor._core.backing import Key
from teletensor._core.dispatch import Value, call, wrap
from teletensor._core.tensor import Tensor
from teletensor._ops.indexing import as_index, host_index
from teletensor._ops.memory import as_source
from teletensor._ops.views import position
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import Number
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import indexing

__all__ = ["index_put"]

_BASIC = frozenset({int, slice, type(None), type(Ellipsis)})

_Array: TypeAlias = "Tensor | HostArray"


class _Pick(NamedTuple):
    """A mask or an array of integers, and the first dimension of the view that it indexes."""

    array: _Array
    dim: int


def _is_mask(array: _Array) -> bool:
    return array.dtype == dtypes.bool_


def _as_item(item: object) -> Any:
    """A basic index, or else a tensor or an array that holds bools or integers."""
    if type(item) in _BASIC:
        return item
    if not isinstance(item, Tensor):
        if not isinstance(item, bool | np.bool_ | np.ndarray) and hasattr(item, "__index__"):
            return item.__index__()
        item = host_index(item)
    if item.dtype.kind not in "biu":
        raise TypeError(
            "an index must be an integer, a slice, None, Ellipsis, a mask or an array of integers, "
            f"not of {item.dtype}"
        )
    plain = isinstance(item, np.ndarray) and item.ndim == 0 and not _is_mask(item)
    return int(item) if plain else item


def _dims_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if type(item) not in _BASIC and _is_mask(item) else 1


def _empty_mask(given: Shape, shape: Shape, dim: int) -> HostArray:
    """In the Array API standard, a mask's sizes may be 0 where the tensor's are not."""
    sizes = shape[dim : dim + len(given)]
    if any(own not in (0, size) for own, size in zip(given, sizes, strict=True)):
        raise IndexError(f"a mask of shape {given} does not fit {shape} at dim {dim}")
    return np.broadcast_to(False, sizes)


def _parse(key: object, shape: Shape) -> tuple[Key, list[_Pick]]:
    """Splits a key into the basic index that makes a view, and what is picked from that view."""
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = len(shape) - sum(map(_dims_used, items))
    if spare < 0:
        raise IndexError(f"too many indices for {len(shape)} dimensions")
    basic: list[int | slice | None] = []
    picks = []
    dim = dropped = 0
    seen_ellipsis = False
    for item in items:
        if type(item) is int:
            basic.append(position(item, shape[dim], dim))
            dim, dropped = dim + 1, dropped + 1
        elif item is None or type(item) is slice:
            basic.append(item)
            dim += item is not None
        elif item is Ellipsis:
            if seen_ellipsis:
                raise IndexError("an index has one Ellipsis at most")
            basic += [ALL] * spare
            dim, seen_ellipsis = dim + spare, True
        else:
            used = _dims_used(item)
            if _is_mask(item) and item.shape != shape[dim : dim + used]:
                item = _empty_mask(item.shape, shape, dim)
            # A mask of rank 0 gets a new dimension of size 1 to pick from.
            picks.append(_Pick(item if used else item.reshape(1), len(basic) - dropped))
            basic += [ALL if used else None] * (used or 1)
            dim += used
    return (*basic, *[ALL] * (len(shape) - dim)), picks


def _gathered(view: Tensor, picks: list[_Pick]) -> tuple[Tensor, list[Tensor], int]:
    """The view with its indexed dimensions side by side, an index for each, and the first's dim.

    It waits for the number of elements that a mask picks, if the mask is a tensor.
    """
    indices = {}
    for array, first in picks:
        if not _is_mask(array):
            parts: Sequence[_Array] = [array]
        else:
            parts = array.nonzero() if isinstance(array, np.ndarray) else list(array.nonzero().T)
        for dim, part in enumerate(parts, first):
            indices[dim] = as_index(part, view, dim, from_end=True)
    kept = [dim for dim in range(view.ndim) if dim not in indices]
    # A tensor of rank 0 counts as the plain integer that it holds.
    places = {sum(k < dim for k in kept) for dim, index in indices.items() if index.ndim}
    at = places.pop() if len(places) == 1 else 0
    return view.permute(*kept[:at], *indices, *kept[at:]), list(indices.values()), at


def _fitted(source: Tensor | Number, rank: int) -> Tensor | Number:
    """As in NumPy, a value may have more dimensions than its place, if they lead and are 1."""
    while isinstance(source, Tensor) and source.ndim > rank and len(source) == 1:
        source = source[0]
    return source


def _put(
    view: Tensor, picks: list[_Pick], value: Value, accumulate: bool, in_place: bool
) -> Tensor:
    """Returns the view as it is afterwards: itself, or else a new tensor."""
    source = as_source(value, view)
    moved, indices, dim = _gathered(view, picks)
    shape = indexing.indexed_shape(moved.shape, [index.shape for index in indices], dim)
    if isinstance(source, Tensor):
        source = _fitted(source.to(view.dtype), len(shape))
    attrs = {"dim": dim, "combine": "add" if accumulate else "replace", "from_end": True}
    inputs = [moved, source, *indices]
    results = call(indexing.index_put, inputs, attrs, target=moved if in_place else None)
    return view if in_place else results[0]


def _leading_picks(input: Tensor, indices: Sequence[Value]) -> list[_Pick]:
    if not isinstance(indices, tuple | list):
        raise TypeError(f"indices must be a tuple of tensors, not {type(indices).__name__}")
    shape = input._data.layout.shape
    items = [each if isinstance(each, Tensor) else host_index(each) for each in indices]
    basic, picks = _parse(tuple(items), shape)
    if not picks or basic != (ALL,) * len(shape):
        raise ValueError("indices must be masks or arrays of integers, one at least")
    return picks


@public
def index_put(
    input: Tensor, indices: Sequence[Value], values: Value, accumulate: bool = False
) -> Tensor:
    """A copy of `input` after `input[indices] = values`, for a tuple of masks and integer arrays.

    With `accumulate` the values are added instead, as often as an element is named.
    """
    picks = _leading_picks(input, indices)
    return _put(input, picks, values, as_bool(accumulate, "accumulate"), in_place=False)


class Methods:
    __slots__ = ()

    index_put = index_put

    @public
    def index_put_(
        self: Tensor, indices: Sequence[Value], values: Value, accumulate: bool = False
    ) -> Tensor:
        """`index_put`, in place."""
        picks = _leading_picks(self, indices)
        return _put(self, picks, values, as_bool(accumulate, "accumulate"), in_place=True)

    @public
    def __getitem__(self: Tensor, key: object) -> Tensor:
        """A view, or a copy if the key has masks or arrays. Only a mask that is a tensor waits."""
        basic, picks = _parse(key, self._data.layout.shape)
        view = wrap(self._data.index(basic))
        if not picks:
            return view
        first = picks[0].array
        if isinstance(first, Tensor) and _is_mask(first) and first.ndim == view.ndim:
            return view.masked_select(first)
        view, indices, dim = _gathered(view, picks)
        return call(indexing.index, [view, *indices], {"dim": dim})[0]

    @public
    def __setitem__(self: Tensor, key: object, value: Value) -> None:
        """Of several writes to one element the last wins. One value under one mask never waits."""
        basic, picks = _parse(key, self._data.layout.shape)
        view = wrap(self._data.index(basic))
        source = _fitted(as_source(value, view), 0 if picks else view.ndim)
        if not picks:
            view.copy_(source)
        elif len(picks) == 1 and _is_mask(picks[0].array) and not getattr(source, "ndim", 0):
            ((mask, dim),) = picks
            mask = mask.reshape(mask.shape + (1,) * (view.ndim - dim - mask.ndim))
            view.masked_fill_(mask, source.to(view.dtype) if hasattr(source, "to") else source)
        else:
            _put(view, picks, source, accumulate=False, in_place=True)
