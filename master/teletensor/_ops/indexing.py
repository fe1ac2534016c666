"""Finding, picking and joining elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from teletensor._base.args import as_bool, as_dim, public
from teletensor._core.dispatch import Value, call, deliver
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import tensor
from teletensor._ops.views import reshape
from teletensor_protocol.blocks import runs
from teletensor_protocol.codec import HostArray
from teletensor_protocol.limits import MAX_OPERANDS
from teletensor_protocol.ops import indexing
from teletensor_protocol.ops.rules import broadcast, resized

__all__ = ["cat", "gather", "index_select", "masked_select", "nonzero", "take", "take_along_dim"]


def with_dim(input: Tensor, dim: int) -> tuple[Tensor, int]:
    """The tensor and `dim` as a row takes them: rank 0 acts as a vector of one element."""
    rank = len(input._data.layout.shape)
    return input if rank else input.reshape(1), as_dim(dim, rank)


def host_index(index: object) -> HostArray:
    """An index that is not a tensor, as an array. An empty list is one of integers."""
    array = np.asarray(index)
    return array if array.size or hasattr(index, "dtype") else array.astype(np.int64)


def as_index(index: Value, input: Tensor, dim: int, *, from_end: bool = False) -> Tensor:
    """An index into `dim` of `input`. If its values are here, they are checked and uploaded."""
    if isinstance(index, Tensor):
        return index
    array, size = host_index(index), input.shape[dim]
    if array.dtype.kind not in "iu":
        raise TypeError(f"the index must be integer, not {array.dtype}")
    for value in map(int, [array.min(), array.max()] if array.size else []):
        if not (-size if from_end else 0) <= value < size:
            raise IndexError(f"index {value} is out of range for dim {dim}, of size {size}")
    return tensor(array, device=input.device)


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
def index_select(input: Tensor, dim: int, index: Value, *, out: Tensor | None = None) -> Tensor:
    """The slices along `dim` at `index`, a vector of integers from 0 to the size of `dim`.

    If `index` is a tensor, only the worker can see one out of range. The IndexError then comes
    when the result is read.
    """
    lifted, dim = with_dim(input, dim)
    index = as_index(index, lifted, dim)
    result = call(indexing.index_select, [lifted, index], {"dim": dim})[0]
    return deliver([result if lifted is input else result.reshape(())], out)[0]


def _gather(input: Tensor, dim: int, index: Tensor, from_end: bool) -> Tensor:
    lifted = index if index.ndim else index.reshape(1)
    result = call(indexing.gather, [input, lifted], {"dim": dim, "from_end": from_end})[0]
    return result if lifted is index else result.reshape(())


@public
def gather(input: Tensor, dim: int, index: Value, *, out: Tensor | None = None) -> Tensor:
    """One element for each of `index`. On dim 1, `result[i][j]` is `input[i][index[i][j]]`.

    `index` has the rank of `input`, is no larger in the other dimensions, and is not negative.
    """
    input, dim = with_dim(input, dim)
    return deliver([_gather(input, dim, as_index(index, input, dim), from_end=False)], out)[0]


@public
def take_along_dim(
    input: Tensor, indices: Value, dim: int | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Like `gather`, but the other dimensions broadcast and a negative index counts from the end.

    It applies what `argsort` or `argmax` found. With no `dim`, both tensors are flattened.
    """
    source, at = with_dim(input, dim) if dim is not None else (reshape(input, -1), 0)
    index = as_index(indices, source, at, from_end=True)
    if dim is None:
        index = index.reshape(-1)
    if index.ndim != source.ndim and input.ndim:
        raise ValueError(f"the indices must have {source.ndim} dimensions, not {index.ndim}")
    if source.ndim > 1:
        shape = broadcast(resized(source.shape, at, 1), resized(index.shape, at, 1))
        source, index = (each.expand(resized(shape, at, -1)) for each in (source, index))
    return deliver([_gather(source, at, index, from_end=True)], out)[0]


@public
def take(input: Tensor, index: Value) -> Tensor:
    """The elements at `index`, counting through `input` in row-major order, or from its end."""
    flat = reshape(input, -1)
    return call(indexing.index, [flat, as_index(index, flat, 0, from_end=True)], {"dim": 0})[0]


@public
def masked_select(input: Tensor, mask: Value, *, out: Tensor | None = None) -> Tensor:
    """A vector of the elements where `mask` is true, after both are broadcast.

    It waits for their number.
    """
    return deliver(call(indexing.masked_select, [input, mask]), out)[0]


def as_tensors(parts: Sequence[Tensor | HostArray]) -> list[Tensor]:
    """For an op that looks at its operands first: uploads arrays to where the first tensor is."""
    if not isinstance(parts, list | tuple):
        raise TypeError(f"expected a list or tuple of tensors, not {type(parts).__name__}")
    device = next((part.device for part in parts if isinstance(part, Tensor)), None)
    return [tensor(part, device=device) if isinstance(part, np.ndarray) else part for part in parts]


@public
def cat(
    tensors: Sequence[Tensor | HostArray], dim: int = 0, *, out: Tensor | None = None
) -> Tensor:
    """Joins tensors along a dimension that they have. Their other sizes must agree."""
    tensors = as_tensors(tensors)
    if len(tensors) > MAX_OPERANDS:
        groups = [cat(tensors[run], dim) for run in runs(len(tensors), MAX_OPERANDS)]
        return cat(groups, dim, out=out)
    # As in PyTorch, a tensor of shape (0,) joins with any other.
    shapes = [part._data.layout.shape for part in tensors]
    model = next((shape for shape in shapes if shape != (0,)), (0,))
    dim = as_dim(dim, len(model))
    parts = [x.reshape(resized(model, dim, 0)) if x.shape == (0,) else x for x in tensors]
    return deliver(call(indexing.cat, parts, {"dim": dim}), out)[0]


class Methods:
    __slots__ = ()

    gather = gather
    index_select = index_select
    masked_select = masked_select
    nonzero = nonzero
    take = take
    take_along_dim = take_along_dim
