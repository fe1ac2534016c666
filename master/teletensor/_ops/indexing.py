"""Finding, picking and joining elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from teletensor import _tensor
from teletensor._args import as_bool, as_dim, as_int, public
from teletensor._backing import Key
from teletensor._dispatch import Value, call, deliver, wrap
from teletensor._ops.memory import as_source
from teletensor._ops.views import position
from teletensor_protocol.layout import Shape
from teletensor_protocol.limits import MAX_OPERANDS
from teletensor_protocol.ops import indexing
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = ["cat", "index_select", "nonzero"]


@overload
def nonzero(
    input: Tensor, *, out: Tensor | None = None, as_tuple: Literal[False] = False
) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@public
def nonzero(input: Tensor, *, out: Tensor | None = None, as_tuple: bool = False) -> Any:
    """The coordinates of the elements that are not zero: int64 (rows, ndim), in row-major order.

    It waits for the number of rows. `as_tuple` gives one vector for each dimension instead.
    """
    rank = len(input._data.layout.shape)
    if not as_bool(as_tuple, "as_tuple"):
        return deliver(call(indexing.nonzero, [input]), out)[0]
    if out is not None:
        raise TypeError("out cannot go with as_tuple=True")
    return tuple(nonzero(input if rank else input.reshape(1)).T)


@public
def index_select(input: Tensor, dim: int, index: Value) -> Tensor:
    """The slices along `dim` at `index`, a vector of integers from 0 to the size of `dim`.

    If `index` is a tensor, only the worker can see one out of range. The IndexError then comes
    when the result is read.
    """
    shape = input._data.layout.shape
    dim = as_dim(dim, len(shape))
    if not isinstance(index, _tensor.Tensor):
        index = np.asarray(index, None if np.size(index) else np.int64)
        if shape and index.dtype.kind in "iu":
            for bad in index[(index < 0) | (index >= shape[dim])][:1]:
                raise IndexError(f"index {bad} is out of range for dim {dim}, of size {shape[dim]}")
    if not shape:
        return index_select(input.reshape(1), 0, index).reshape(())
    return call(indexing.index_select, [input, index], {"dim": dim})[0]


@public
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along a dimension that they have. Their other sizes must agree."""
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"expected a list or tuple of tensors, not {type(tensors).__name__}")
    if len(tensors) > MAX_OPERANDS:
        starts = range(0, len(tensors), MAX_OPERANDS)
        return cat([cat(tensors[start : start + MAX_OPERANDS], dim) for start in starts], dim)
    # As in PyTorch, a tensor of shape (0,) joins with any other.
    shapes = [part._data.layout.shape for part in tensors]
    model = next((shape for shape in shapes if shape != (0,)), (0,))
    dim = as_dim(dim, len(model))
    parts = [x.reshape(resized(model, dim, 0)) if x.shape == (0,) else x for x in tensors]
    return call(indexing.cat, parts, {"dim": dim})[0]


def basic_key(key: Any, shape: Shape) -> Key:
    """Checks an index of integers, slices, None and Ellipsis, and spells it out in full."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1 or used > len(shape):
        raise IndexError(f"too many indices for {len(shape)} dimensions")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - used)
    dims = iter(enumerate(shape))
    for at, item in enumerate(items):
        if item is not None:
            dim, size = next(dims)
            if not isinstance(item, slice):
                items[at] = position(as_int(item, "an index"), size, dim)
    return tuple(items)


class Methods:
    __slots__ = ()

    index_select = index_select
    nonzero = nonzero

    @public
    def __getitem__(self: Tensor, key: Any) -> Tensor:
        return wrap(self._data.index(basic_key(key, self.shape)))

    @public
    def __setitem__(self: Tensor, key: Any, value: Value) -> None:
        target = self[key]
        source = as_source(value, target)
        while isinstance(source, _tensor.Tensor) and source.ndim > target.ndim and len(source) == 1:
            source = source[0]
        target.copy_(source)
