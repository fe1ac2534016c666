"""Views share their storage, as in PyTorch. Making one sends nothing to the worker."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from teletensor._args import Dims, Size, as_dim, as_int, as_ints, public
from teletensor._dispatch import wrap
from teletensor_protocol.layout import Shape, check_shape

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = ["narrow", "permute", "reshape", "select", "squeeze", "transpose", "unsqueeze"]

_ALL = slice(None)


def _along(input: Tensor, dim: int, item: int | slice | None) -> Tensor:
    """Indexes one dimension, or with None inserts one."""
    after = input.ndim - dim - (item is not None)
    return wrap(input._data.index((*[_ALL] * dim, item, *[_ALL] * after)))


def _sized_dim(input: Tensor, dim: int) -> tuple[int, int]:
    shape = input._data.layout.shape
    if not shape:
        raise IndexError("a tensor of rank 0 has no dimensions")
    dim = as_dim(dim, len(shape))
    return dim, shape[dim]


def position(index: int, size: int, dim: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for dim {dim}, of size {size}")
    return index % size


@public
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` elements along `dim`, from `start`."""
    dim, size = _sized_dim(input, dim)
    start, length = as_int(start, "start"), as_int(length, "length")
    if not -size <= start <= size:
        raise IndexError(f"start {start} is out of range for dim {dim}, of size {size}")
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise ValueError(f"{length} elements from {start} do not fit dim {dim}, of size {size}")
    return _along(input, dim, slice(start, start + length))


@public
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of the slice at `index` along `dim`, which it lacks."""
    dim, size = _sized_dim(input, dim)
    return _along(input, dim, position(as_int(index, "index"), size, dim))


@public
def permute(input: Tensor, *dims: Size) -> Tensor:
    """A view with the dimensions in the order given."""
    rank = len(input._data.layout.shape)
    order = tuple(as_dim(dim, rank) for dim in as_ints(dims, "a dim"))
    if sorted(order) != list(range(rank)):
        raise ValueError(f"{order} does not name each of the {rank} dimensions once")
    return wrap(input._data.permute(order))


@public
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped."""
    rank = len(input._data.layout.shape)
    a, b = as_dim(dim0, rank), as_dim(dim1, rank)
    return wrap(input._data.permute(tuple({a: b, b: a}.get(dim, dim) for dim in range(rank))))


@public
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """A view without the dimensions of size 1, or without those of them that `dim` names."""
    shape = input._data.layout.shape
    named = (
        range(len(shape)) if dim is None else [as_dim(d, len(shape)) for d in as_ints(dim, "dim")]
    )
    if len(set(named)) < len(named):
        raise ValueError(f"a dim is repeated in {dim}")
    key = tuple(0 if size == 1 and at in named else _ALL for at, size in enumerate(shape))
    return wrap(input._data.index(key))


@public
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size 1 at `dim`."""
    return _along(input, as_dim(dim, len(input._data.layout.shape) + 1), None)


def _same_count(input: Tensor, sizes: tuple[Size, ...]) -> Shape:
    dtype, _, old, _ = input._data.layout
    shape = given = as_ints(sizes, "a size")
    if given.count(-1) == 1 and (known := -math.prod(given)) > 0:
        shape = tuple(math.prod(old) // known if size == -1 else size for size in given)
    if math.prod(shape) != math.prod(old) or -1 in shape:
        raise ValueError(f"shape {given} does not fit {math.prod(old)} elements")
    check_shape(shape, dtype)
    return shape


@public
def reshape(input: Tensor, *shape: Size) -> Tensor:
    """The same elements in another shape: a view if possible, else a copy. One size may be -1."""
    new = _same_count(input, shape)
    data = input._data.view(new) or input.clone()._data.view(new)
    assert data is not None
    return wrap(data)


class Methods:
    __slots__ = ()

    narrow = narrow
    permute = permute
    reshape = reshape
    select = select
    squeeze = squeeze
    transpose = transpose
    unsqueeze = unsqueeze

    @public
    def view(self: Tensor, *shape: Size) -> Tensor:
        """Like `reshape`, but raises ValueError rather than copy."""
        new = _same_count(self, shape)
        data = self._data.view(new)
        if data is None:
            raise ValueError(f"strides {self.stride()} allow no view of shape {new}; use reshape()")
        return wrap(data)

    @public
    def expand(self: Tensor, *sizes: Size) -> Tensor:
        """A view that repeats dimensions of size 1, and may add some in front. -1 keeps a size."""
        given = as_ints(sizes, "a size")
        added = len(given) - self.ndim
        kept = list(zip(self.shape, given[added:], strict=False))
        if added < 0 or any(old != 1 and new not in (old, -1) for old, new in kept):
            raise ValueError(f"cannot expand to {given}")
        shape = (*given[:added], *(old if new == -1 else new for old, new in kept))
        check_shape(shape, self.dtype)
        return wrap(self._data.expand(shape))

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        return self.view(other.shape)

    @property
    def T(self: Tensor) -> Tensor:
        """A view with the dimensions reversed."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self: Tensor) -> Tensor:
        """A view with the last two dimensions swapped."""
        return self.transpose(-2, -1)
