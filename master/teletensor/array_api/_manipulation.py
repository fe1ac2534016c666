"""Manipulation functions. Those that give views send nothing to the worker."""

from collections.abc import Sequence

from teletensor._base.args import Dims, Size, as_int, as_ints, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api._axes import as_axes, as_axis, rank_of
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import broadcast, require, resized

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "moveaxis",
    "permute_dims",
    "repeat",
    "reshape",
    "roll",
    "squeeze",
    "stack",
    "tile",
    "transpose",
    "unstack",
]


@public
def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Views of the arrays, all in the shape that they broadcast to."""
    shape = broadcast(*(x._data.layout.shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


@public
def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    return broadcast(*(as_ints(shape, "a size") for shape in shapes))


@public
def broadcast_to(x: Tensor, /, shape: Shape) -> Tensor:
    """A view that repeats axes of size 1, and may add some in front."""
    return tt.broadcast_to(x, shape)


@public
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Joins arrays along an axis that they have, or with None joins them flattened."""
    return tt.cat([tt.flatten(x) for x in arrays]) if axis is None else tt.cat(arrays, axis)


@public
def expand_dims(x: Tensor, /, axis: Size = 0) -> Tensor:
    """A view with new axes of size 1. `axis` says where they are in the result."""
    rank = rank_of(x) + len(as_ints(axis, "axis"))
    new = as_axes(axis, rank)
    return x[tuple(None if each in new else slice(None) for each in range(rank))]


@public
def flip(x: Tensor, /, *, axis: Dims = None) -> Tensor:
    """A view with the order reversed along each `axis`, by default along all."""
    axes = as_axes(axis, rank_of(x))
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


@public
def moveaxis(x: Tensor, source: Size, destination: Size, /) -> Tensor:
    """A view with the axes `source` moved to `destination`, and the others kept in order."""
    return tt.movedim(x, source, destination)


@public
def permute_dims(x: Tensor, /, axes: Shape) -> Tensor:
    """A view with the axes in the order given."""
    return tt.permute(x, axes)


@public
def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, or else each element, so many times over.

    If `repeats` is an array, with a count for each, this waits for their sum.
    """
    x, dim = (tt.flatten(x), 0) if axis is None else (x, as_axis(axis, rank_of(x)))
    size = x.shape[dim]
    if isinstance(repeats, Tensor):
        require(repeats.dtype, dtypes.INTEGER, "repeats")
        counts = repeats.long().expand(size)
        total, negative = tt.stack([counts.sum(), (counts < 0).sum()]).tolist()
    else:
        count = as_int(repeats, "repeats")
        total, negative = size * count, count < 0
    if negative:
        raise ValueError("repeats cannot be negative")
    if not isinstance(repeats, Tensor):
        copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], count, *x.shape[dim + 1 :])
        return copies.clone().reshape(resized(x.shape, dim, total))
    return tt.repeat_interleave(x, counts, dim, output_size=total)


@public
def reshape(x: Tensor, /, shape: Shape, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape: by default a view if possible, else a copy."""
    if copy is False:
        return Tensor.view(x, shape)
    return tt.reshape(tt.clone(x) if copy else x, shape)


@public
def roll(x: Tensor, /, shift: Size, *, axis: Dims = None) -> Tensor:
    """Shifts elements along each `axis`, or in row-major order. Those that leave come round."""
    if axis is None:
        return tt.roll(x, shift)
    shifts, axes = as_ints(shift, "shift"), as_ints(axis, "axis")
    if len(shifts) == 1:
        shifts *= len(axes)
    return tt.roll(x, shifts, axes) if shifts or axes else tt.clone(x)


@public
def squeeze(x: Tensor, /, axis: Size) -> Tensor:
    """A view without each `axis`, which must have size 1."""
    axes = as_axes(axis, rank_of(x))
    if any(x.shape[each] != 1 for each in axes):
        raise ValueError(f"axis {axis} must have size 1")
    return tt.squeeze(x, axes)


@public
def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Joins arrays of one shape along a new axis."""
    return tt.stack(arrays, axis)


@public
def tile(x: Tensor, repetitions: Shape, /) -> Tensor:
    """The whole array, so many times along each of the last axes."""
    counts = as_ints(repetitions, "a count")
    return Tensor.repeat(x, (1,) * (rank_of(x) - len(counts)) + counts)


@public
def transpose(x: Tensor, /, axes: Shape | None = None) -> Tensor:
    """NumPy's `permute_dims`, which reverses the axes by default. xarray asks for it."""
    return tt.permute(x, tuple(reversed(range(rank_of(x)))) if axes is None else axes)


@public
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Views of all the slices along `axis`."""
    return tt.unbind(x, axis)
