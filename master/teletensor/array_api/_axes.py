"""The standard's `axis`, as the `dim` of our ops.

PyTorch's conventions differ in two ways: rank 0 has a dim 0, and no dims means all of them.
"""

from collections.abc import Callable

from teletensor._base.args import Dims, as_int, as_ints
from teletensor._core.tensor import Tensor
from teletensor_protocol.layout import Shape


def rank_of(x: Tensor) -> int:
    """Unlike `x.ndim`, it fails for a foreign array, in the way that `@public` puts into words."""
    return len(x._data.layout.shape)


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= (number := as_int(axis, "axis")) < rank:
        raise IndexError(f"axis {number} is out of range for {rank} dimensions")
    return number % rank


def as_axes(axis: Dims, rank: int) -> Shape:
    """Counted from the front, in the order given. None means all."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(as_axis(each, rank) for each in as_ints(axis, "axis"))
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis is repeated in {axis}")
    return axes


def reduce(
    reduction: Callable[..., Tensor], x: Tensor, axis: Dims, keepdims: bool, **options: object
) -> Tensor:
    """To reduce along no axes is to reduce along a new one, of size 1."""
    if axes := as_axes(axis, rank_of(x)):
        return reduction(x, dim=axes, keepdim=keepdims, **options)
    return reduction(x.unsqueeze(0), dim=0, keepdim=False, **options)
