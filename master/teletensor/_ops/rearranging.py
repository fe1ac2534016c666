"""Other shapes of a tensor, and copies of it in which a part is replaced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from teletensor._base.args import Size, as_dim, as_distinct_dims, as_int, as_ints, public
from teletensor._core.dispatch import wrap
from teletensor._core.tensor import Tensor
from teletensor._ops import conventions, pointwise, stacking, views
from teletensor._ops.shaping import diag, stack
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops.rules import require, require_broadcast

__all__ = [
    "adjoint",
    "alias_copy",
    "as_strided_copy",
    "diag_embed",
    "diagflat",
    "diagonal_copy",
    "diagonal_scatter",
    "expand_copy",
    "fill",
    "fliplr",
    "flipud",
    "narrow_copy",
    "permute_copy",
    "ravel",
    "rot90",
    "select_copy",
    "select_scatter",
    "slice_scatter",
    "split_with_sizes_copy",
    "squeeze_copy",
    "t_copy",
    "transpose_copy",
    "unbind_copy",
    "unflatten",
    "unfold_copy",
    "unsqueeze_copy",
    "view_as_complex",
    "view_as_real",
    "view_copy",
]

P = ParamSpec("P")
Views = TypeVar("Views", Tensor, tuple[Tensor, ...])


@public
def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector: a view if possible, else a copy."""
    return input.contiguous().reshape(-1)


@public
def unflatten(input: Tensor, dim: int, sizes: Size) -> Tensor:
    """A view in which `dim` is split into `sizes`. One of them may be -1."""
    shape, given = input._data.layout.shape, as_ints(sizes, "a size")
    if not shape or not given:
        raise ValueError("there must be a dimension to split, and sizes to split it into")
    dim = as_dim(dim, len(shape))
    if given.count(-1) == 1 and (known := -math.prod(given)) > 0:
        given = tuple(shape[dim] // known if size == -1 else size for size in given)
    if math.prod(given) != shape[dim] or min(given) < 0:
        raise ValueError(f"sizes {sizes} do not make up dim {dim}, of size {shape[dim]}")
    return input.reshape(*shape[:dim], *given, *shape[dim + 1 :])


@public
def adjoint(input: Tensor) -> Tensor:
    """`input.mH`."""
    return input.mH


def _of_rank(input: Tensor, least: int) -> Tensor:
    if len(input._data.layout.shape) < least:
        raise ValueError(f"expected at least {least} dimensions")
    return input


@public
def fliplr(input: Tensor) -> Tensor:
    """`flip` along dim 1."""
    return _of_rank(input, 2).flip(1)


@public
def flipud(input: Tensor) -> Tensor:
    """`flip` along dim 0."""
    return _of_rank(input, 1).flip(0)


@public
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy, turned `k` times by a right angle from the first of `dims` towards the second."""
    plane = as_distinct_dims(dims, _of_rank(input, 2).ndim)
    if len(plane) != 2:
        raise ValueError(f"expected 2 dims, not {dims}")
    turns = as_int(k, "k") % 4
    turned = input.transpose(*plane) if turns % 2 else input
    return turned.flip([(), plane[:1], plane, plane[1:]][turns])


@public
def view_as_real(input: Tensor) -> Tensor:
    """A view with each complex number's parts along a new last dimension. If sharded, a copy."""
    require(input._data.layout.dtype, dtypes.COMPLEX)
    if len(input._data.parts) > 1:
        return stack([input.real, input.imag], -1)
    dtype, offset, shape, strides = input.real._data.layout
    return wrap(input._data.restride(Layout(dtype, offset, (*shape, 2), (*strides, 1))))


@public
def view_as_complex(input: Tensor) -> Tensor:
    """The inverse of `view_as_real`: a view, or a copy if sharded."""
    dtype, offset, shape, strides = input._data.layout
    require(dtype, (dtypes.float32, dtypes.float64))
    if shape[-1:] != (2,):
        raise ValueError("the last dimension must have size 2")
    if len(input._data.parts) > 1:
        return pointwise.complex(*input.unbind(-1))
    steps = [stride for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    if input.numel() and (strides[-1] != 1 or math.gcd(offset, *steps) % 2):
        raise ValueError(f"strides {strides} do not keep the parts in pairs; use contiguous()")
    halved = tuple(stride // 2 for stride in strides[:-1])
    joined = dtypes.promote(dtype, dtypes.complex64)
    return wrap(input._data.restride(Layout(joined, offset // 2, shape[:-1], halved)))


@public
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices in `dim1` and `dim2` with the last dimension of `input` on a diagonal."""
    *batch, length = _of_rank(input, 1).shape
    size = length + abs(as_int(offset, "offset"))
    result = input.new_zeros(*batch, size, size)
    result.diagonal(offset, -2, -1).copy_(input)
    return result.movedim((-2, -1), (dim1, dim2)).contiguous()


@public
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """A matrix with all elements of `input` on a diagonal."""
    return diag(input.reshape(-1), offset)


@public
def fill(input: Tensor, value: Number | Tensor) -> Tensor:
    """A tensor like `input`, with `value` everywhere."""
    return input.new_empty(input.shape).fill_(value)


def _replacing(input: Tensor, src: Tensor, part: Callable[[Tensor], Tensor]) -> Tensor:
    result = input.clone()
    if (place := part(result)).shape != src._data.layout.shape:
        raise ValueError(f"src must have shape {place.shape}")
    place.copy_(src)
    return result


@public
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in the part that `select` gives."""
    return _replacing(input, src, lambda x: x.select(dim, index))


@public
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """A copy with `src` in the slice `start:end:step` along `dim`."""
    key = (*[slice(None)] * as_dim(dim, input.ndim), slice(start, end, step))
    return _replacing(input, src, lambda x: x[key])


@public
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """A copy with `src` in the part that `diagonal` gives."""
    return _replacing(input, src, lambda x: x.diagonal(offset, dim1, dim2))


def _copying(view: Callable[P, Views], name: str) -> Callable[P, Views]:
    @functools.wraps(view)
    def function(*args: P.args, **kwargs: P.kwargs) -> Views:
        result = view(*args, **kwargs)
        if isinstance(result, Tensor):
            return result.clone()
        return tuple(map(Tensor.clone, result))

    function.__name__, function.__doc__ = f"{name}_copy", f"`{name}`, as a contiguous copy."
    return public(function)


alias_copy = _copying(conventions.detach, "detach")
as_strided_copy = _copying(views.as_strided, "as_strided")
diagonal_copy = _copying(views.diagonal, "diagonal")
expand_copy = _copying(views.broadcast_to, "expand")
narrow_copy = _copying(views.narrow, "narrow")
permute_copy = _copying(views.permute, "permute")
select_copy = _copying(views.select, "select")
split_with_sizes_copy = _copying(stacking.split_with_sizes, "split_with_sizes")
squeeze_copy = _copying(views.squeeze, "squeeze")
t_copy = _copying(views.t, "t")
transpose_copy = _copying(views.transpose, "transpose")
unbind_copy = _copying(views.unbind, "unbind")
unfold_copy = _copying(views.Methods.unfold, "unfold")
unsqueeze_copy = _copying(views.unsqueeze, "unsqueeze")
view_copy = _copying(views.reshape, "view")


class Methods:
    __slots__ = ()

    adjoint = adjoint
    diag_embed = diag_embed
    diagflat = diagflat
    diagonal_scatter = diagonal_scatter
    fliplr = fliplr
    flipud = flipud
    narrow_copy = narrow_copy
    ravel = ravel
    rot90 = rot90
    select_scatter = select_scatter
    slice_scatter = slice_scatter
    unflatten = unflatten

    @property
    def H(self: Tensor) -> Tensor:
        """The conjugate transpose of a matrix."""
        return views.t(self).conj()

    @public
    def fill_diagonal_(self: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
        """Sets the elements whose indices are all equal. `wrap` goes on down a tall matrix."""
        if _of_rank(self, 2).ndim > 2 and len(set(self.shape)) > 1:
            raise ValueError("with more than 2 dimensions, all must have one size")
        for part in self.split(self.shape[1] + 1) if wrap else [self]:
            while part.ndim > 1:
                part = part.diagonal()
            part.fill_(fill_value)
        return self

    @public
    def sum_to_size(self: Tensor, *size: Size) -> Tensor:
        """Sums over whatever broadcasting `size` to this tensor's shape would repeat."""
        shape = as_ints(size, "a size")
        require_broadcast(shape, self.shape)
        added = self.ndim - len(shape)
        dims = [
            dim for dim in range(self.ndim) if dim < added or shape[dim - added] != self.shape[dim]
        ]
        return self.sum(dims, keepdim=True).reshape(shape) if dims else self
