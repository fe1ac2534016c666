"""Views share their storage, as in PyTorch. Making one sends nothing to the worker."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from teletensor._base.args import Dims, Size, as_dim, as_distinct_dims, as_int, as_ints, public
from teletensor._base.striding import ALL
from teletensor._core.dispatch import Value, wrap
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout, Shape, check_shape

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = [
    "as_strided",
    "broadcast_to",
    "chunk",
    "diagonal",
    "flatten",
    "imag",
    "movedim",
    "narrow",
    "permute",
    "real",
    "reshape",
    "select",
    "split",
    "squeeze",
    "t",
    "transpose",
    "unbind",
    "unsqueeze",
]


def _along(input: Tensor, dim: int, item: int | slice | None) -> Tensor:
    """Indexes one dimension, or with None inserts one."""
    data = input._data
    after = len(data.layout.shape) - dim - (item is not None)
    return wrap(data.index((ALL,) * dim + (item,) + (ALL,) * after))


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
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of all the slices along `dim`, which they lack."""
    dim, size = _sized_dim(input, dim)
    return tuple(_along(input, dim, index) for index in range(size))


@public
def split(tensor: Tensor, split_size_or_sections: Size, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of pieces along `dim`: of the sizes listed, or of one size with the last cut short."""
    dim, size = _sized_dim(tensor, dim)
    if type(split_size_or_sections) is not int and np.ndim(split_size_or_sections):
        sizes = as_ints(split_size_or_sections, "a size")
        if sum(sizes) != size or min(sizes, default=0) < 0:
            raise ValueError(f"sizes {sizes} do not make up dim {dim}, of size {size}")
    else:
        step = as_int(split_size_or_sections, "the size")
        if step < min(size, 1):
            raise ValueError(f"dim {dim}, of size {size}, cannot be cut into pieces of {step}")
        sizes = (step,) * (-(-size // step) if size else 1)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(_along(tensor, dim, slice(*each)) for each in bounds)


@public
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of at most `chunks` pieces along `dim`, of one size with the last cut short."""
    dim, size = _sized_dim(input, dim)
    if (chunks := as_int(chunks, "chunks")) < 1:
        raise ValueError(f"chunks must be positive, not {chunks}")
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@public
def permute(input: Tensor, *dims: Size) -> Tensor:
    """A view with the dimensions in the order given."""
    rank = len(input._data.layout.shape)
    order = tuple(as_dim(dim, rank) for dim in as_ints(dims, "a dim"))
    if sorted(order) != list(range(rank)):
        raise ValueError(f"{order} does not name each of the {rank} dimensions once")
    return wrap(input._data.permute(order))


@public
def transpose(input: Tensor, dim0: int | Shape, dim1: int | None = None) -> Tensor:
    """A view with two dimensions swapped.

    One tuple of all dimensions is a `permute`, as in NumPy. opt_einsum calls it so.
    """
    if isinstance(dim0, tuple) and dim1 is None:
        return permute(input, dim0)
    if isinstance(dim0, tuple) or dim1 is None:
        raise TypeError("expected two dimensions")
    rank = len(input._data.layout.shape)
    a, b = as_dim(dim0, rank), as_dim(dim1, rank)
    return wrap(input._data.permute(tuple({a: b, b: a}.get(dim, dim) for dim in range(rank))))


@public
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view. Vectors and tensors of rank 0 stay as they are."""
    if len(input._data.layout.shape) > 2:
        raise ValueError("expected at most 2 dimensions; use transpose()")
    return input.T


@public
def movedim(input: Tensor, source: Size, destination: Size) -> Tensor:
    """A view with the dimensions `source` moved to `destination`, and the others kept in order."""
    rank = len(input._data.layout.shape)
    sources, destinations = as_distinct_dims(source, rank), as_distinct_dims(destination, rank)
    if len(sources) != len(destinations):
        raise ValueError(f"source {source} and destination {destination} differ in length")
    order = [dim for dim in range(rank) if dim not in sources]
    for at, dim in sorted(zip(destinations, sources, strict=True)):
        order.insert(at, dim)
    return permute(input, order[:rank])


@public
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """A view without the dimensions of size 1, or without those of them that `dim` names."""
    shape = input._data.layout.shape
    named = range(len(shape)) if dim is None else as_distinct_dims(dim, len(shape))
    key = tuple(0 if size == 1 and at in named else ALL for at, size in enumerate(shape))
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
    return wrap(input._data.view(new) or input.clone()._data.reshape(new))


@public
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the dimensions from `start_dim` to `end_dim`: a view if possible, else a copy."""
    shape = input._data.layout.shape
    start, stop = as_dim(start_dim, len(shape)), as_dim(end_dim, len(shape)) + 1
    if start >= stop:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


@public
def broadcast_to(input: Tensor, size: Size) -> Tensor:
    """A view that repeats dimensions of size 1, and may add some in front. -1 keeps a size."""
    dtype, _, old_shape, _ = input._data.layout
    given = as_ints(size, "a size")
    added = len(given) - len(old_shape)
    kept = list(zip(old_shape, given[added:], strict=False))
    if added < 0 or any(old != 1 and new not in (old, -1) for old, new in kept):
        raise ValueError(f"cannot expand to {given}")
    shape = (*given[:added], *(old if new == -1 else new for old, new in kept))
    check_shape(shape, dtype)
    return wrap(input._data.expand(shape))


@public
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view in which a diagonal of `dim1` and `dim2` replaces them, as the last dimension.

    A positive `offset` picks one above the main diagonal.
    """
    rows, columns = as_distinct_dims((dim1, dim2), len(input._data.layout.shape))
    return wrap(input._data.diagonal(as_int(offset, "offset"), rows, columns))


@public
def as_strided(
    input: Tensor, size: Size, stride: Size, storage_offset: int | None = None
) -> Tensor:
    """Any view that lies within the storage. The offset counts from the start of the storage."""
    dtype, offset, _, _ = input._data.layout
    if storage_offset is not None and (offset := as_int(storage_offset, "storage_offset")) < 0:
        raise ValueError(f"storage_offset cannot be negative, as {offset} is")
    if storage_offset is not None:
        input.storage_offset()  # So that a trace knows that the view depends on it.
    layout = Layout(dtype, offset, as_ints(size, "a size"), as_ints(stride, "a stride"))
    return wrap(input._data.restride(layout))


@public
def real(input: Tensor) -> Tensor:
    """A view of the real parts. A real tensor is returned as it is."""
    if input._data.layout.dtype not in dtypes.COMPLEX:
        return input
    return wrap(input._data.component(0))


class _NotComplexError(TypeError, AttributeError):
    """Libraries ask `hasattr(x, "imag")` of any array."""


@public
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts of a complex tensor."""
    if input._data.layout.dtype not in dtypes.COMPLEX:
        raise _NotComplexError(f"the dtype must be complex, not {input.dtype}")
    return wrap(input._data.component(1))


class Methods:
    __slots__ = ()

    as_strided = as_strided
    broadcast_to = broadcast_to
    chunk = chunk
    diagonal = diagonal
    flatten = flatten
    movedim = movedim
    narrow = narrow
    permute = permute
    reshape = reshape
    select = select
    squeeze = squeeze
    t = t
    transpose = transpose
    unbind = unbind
    unsqueeze = unsqueeze

    def split(self: Tensor, split_size: Size, dim: int = 0) -> tuple[Tensor, ...]:
        """Views of pieces along `dim`, as from `tt.split`."""
        return split(self, split_size, dim)

    @public
    def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
        """A view of windows of `size`, `step` apart along `dimension`. Each is a new last one."""
        dim = as_dim(dimension, self.ndim)
        size, step = as_int(size, "size"), as_int(step, "step")
        length = self.shape[dim] if self.ndim else 1
        if step < 1 or not 0 <= size <= length:
            raise ValueError(f"no windows of {size}, {step} apart, fit dim {dim}, of size {length}")
        if not self.ndim:
            return self.reshape(1)[:size]
        return wrap(self._data.unfold(dim, size, step))

    @public
    def view(self: Tensor, *shape: Size) -> Tensor:
        """Like `reshape`, but raises ValueError rather than copy."""
        new = _same_count(self, shape)
        data = self._data.view(new)
        if data is None:
            cuts = "" if self.sharded_dim is None else " and these shards"
            raise ValueError(f"strides {self.stride()}{cuts} allow no view of {new}; use reshape()")
        return wrap(data)

    @public
    def expand(self: Tensor, *size: Size) -> Tensor:
        """`broadcast_to`, with the sizes as separate arguments or as one."""
        return broadcast_to(self, as_ints(size, "a size"))

    def t_(self: Tensor) -> Tensor:
        """Makes this tensor the view that `t` gives."""
        return self.set_(t(self))

    def transpose_(self: Tensor, dim0: int, dim1: int) -> Tensor:
        """Makes this tensor the view that `transpose` gives."""
        return self.set_(transpose(self, dim0, dim1))

    def squeeze_(self: Tensor, dim: Dims = None) -> Tensor:
        """Makes this tensor the view that `squeeze` gives."""
        return self.set_(squeeze(self, dim))

    def unsqueeze_(self: Tensor, dim: int) -> Tensor:
        """Makes this tensor the view that `unsqueeze` gives."""
        return self.set_(unsqueeze(self, dim))

    def as_strided_(
        self: Tensor, size: Size, stride: Size, storage_offset: int | None = None
    ) -> Tensor:
        """Makes this tensor the view that `as_strided` gives."""
        return self.set_(as_strided(self, size, stride, storage_offset))

    def expand_as(self: Tensor, other: Tensor) -> Tensor:
        """`expand`, to the shape of `other`."""
        return self.expand(other.shape)

    def reshape_as(self: Tensor, other: Tensor) -> Tensor:
        """`reshape`, to the shape of `other`."""
        return self.reshape(other.shape)

    def view_as(self: Tensor, other: Tensor) -> Tensor:
        """`view`, with the shape of `other`."""
        return self.view(other.shape)

    @property
    def T(self: Tensor) -> Tensor:
        """A view with the dimensions reversed."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self: Tensor) -> Tensor:
        """A view with the last two dimensions swapped."""
        return self.transpose(-2, -1)

    @property
    def mH(self: Tensor) -> Tensor:
        """The conjugate of `mT`: a view if real, else a copy."""
        return self.mT.conj()

    @property
    def real(self: Tensor) -> Tensor:
        """A view of the real parts."""
        return real(self)

    @real.setter
    def real(self: Tensor, value: Value) -> None:
        real(self).copy_(value)

    @property
    def imag(self: Tensor) -> Tensor:
        """A view of the imaginary parts of a complex tensor."""
        return imag(self)

    @imag.setter
    def imag(self: Tensor, value: Value) -> None:
        imag(self).copy_(value)
