"""Reductions that are made of others, and integrals and derivatives of samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import DTypeLike

from teletensor._base.args import Dims, as_dim, as_dims, as_distinct_dims, as_float, public
from teletensor._core.composite import composite
from teletensor._core.dispatch import deliver
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import delivered, inexact, wide
from teletensor._ops.indexing import cat
from teletensor._ops.reduction import result_dtype, total_dtype
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import require

__all__ = [
    "aminmax",
    "cumulative_trapezoid",
    "gradient",
    "msort",
    "nanmean",
    "nansum",
    "trapezoid",
    "trapz",
]


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


@composite
def _known_sum(x: Tensor, dims: Shape, keepdim: bool, dtype: DType) -> Tensor:
    return (x if x.dtype in dtypes.EXACT else x.where(x == x, 0)).sum(dims, keepdim, dtype=dtype)


@public
def nansum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`sum`, with NaN as 0."""
    total = total_dtype(input, dtype)
    return delivered(_known_sum(input, as_dims(dim, input.ndim), keepdim, total), out)


@composite
def _known_mean(x: Tensor, dims: Shape, keepdim: bool, dtype: DType) -> Tensor:
    """The sum may overflow where the mean does not, so it is also taken scaled down."""
    total = _known_sum(x, dims, keepdim, dtypes.promote(dtypes.widen_half(dtype), x.dtype))
    count = (x == x).sum(dims, keepdim)
    mean = total / count
    if x.dtype in dtypes.INEXACT and x.dtype != dtypes.float16:
        smaller = _known_sum(x * 2.0**-64, dims, keepdim, total.dtype)
        mean = mean.where(mean.isfinite(), smaller / count * 2.0**64)
    return mean.to(dtype)


@public
def nanmean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean of the elements that are not NaN, or NaN if there are none."""
    require(result := result_dtype(input, dtype), dtypes.INEXACT)
    return delivered(_known_mean(input, as_dims(dim, input.ndim), keepdim, result), out)


@public
def aminmax(
    input: Tensor,
    *,
    dim: int | None = None,
    keepdim: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> Extremes:
    """`amin` and `amax`."""
    return Extremes(*deliver([input.amin(dim, keepdim), input.amax(dim, keepdim)], out))


@public
def msort(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The values that `sort` gives along dim 0."""
    return delivered(input.sort(0).values, out)


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last along `dim`, and all but the first."""
    before = (slice(None),) * dim
    return x[(*before, slice(-1))], x[(*before, slice(1, None))]


def _wide_floats(x: Tensor) -> Tensor:
    """The difference of two halves soon overflows. Integers stay exact."""
    return x.to(dtypes.widen_half(x.dtype))


def _trapezoids(y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> tuple[Tensor, int]:
    """The areas, in float32 or wider, and the dimension that they lie along, from the end."""
    if not y._data.layout.shape:
        raise ValueError("a tensor of rank 0 has no dimensions")
    if x is not None and dx is not None:
        raise TypeError("pass x or dx, not both")
    dim = as_dim(dim, y.ndim)
    left, right = _neighbours(wide(y), dim)
    heights = left / 2 + right / 2  # Their sum might overflow.
    if x is None:
        return heights if dx is None else heights * as_float(dx, "dx"), dim - y.ndim
    if x.ndim == 1:
        if len(x) != y.shape[dim]:
            raise ValueError(f"x must have {y.shape[dim]} points")
        x = x.reshape(len(x), *[1] * (y.ndim - dim - 1))
    x = x.reshape((1,) * (y.ndim - x.ndim) + x.shape)
    start, end = _neighbours(_wide_floats(x), dim)
    return heights * (end - start), dim - y.ndim


def _area_dtype(y: Tensor, x: Tensor | None) -> DType:
    return inexact(y.dtype) if x is None else dtypes.promote(inexact(y.dtype), x.dtype)


@public
def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """The integral along `dim` by the trapezoidal rule, over points `x` or steps of `dx` or 1."""
    areas, dim = _trapezoids(y, x, dx, dim)
    return areas.sum(dim).to(_area_dtype(y, x))


trapz = trapezoid


@public
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1
) -> Tensor:
    """The running totals of `trapezoid`."""
    areas, dim = _trapezoids(y, x, dx, dim)
    return areas.cumsum(dim).to(_area_dtype(y, x))


def _slopes(halves: Tensor, steps: float | Tensor) -> Tensor:
    """From each point to the next. The difference of halves cannot overflow."""
    return (halves[..., 1:] - halves[..., :-1]) / steps * 2


@composite
def _derivative(input: Tensor, spacing: float | Tensor, edge_order: int) -> Tensor:
    """Along the last dimension: that of the parabola through each point and its neighbours."""
    if input.shape[-1] <= edge_order:
        raise ValueError(f"a dimension must have at least {edge_order + 1} points")
    halves, dtype = wide(input) * 0.5, input.dtype
    shares: list[float | Tensor] = [0.5, 0.5]  # Of each end's two steps, the outer one's.
    if isinstance(spacing, Tensor):
        dtype, spacing = dtypes.promote(dtype, spacing.dtype), _wide_floats(spacing)
    if isinstance(spacing, Tensor) and spacing.ndim:
        if spacing.shape != input.shape[-1:]:
            raise ValueError(f"the coordinates must be a vector of {input.shape[-1]}")
        steps = spacing[1:] - spacing[:-1]
        slopes = _slopes(halves, steps)
        before = steps[:-1].to(slopes.dtype) / (steps[1:] + steps[:-1])
        inner = slopes[..., :-1].lerp(slopes[..., 1:], before)
        starts, ends, shares = slopes[..., :2], slopes[..., -2:], [before[:1], 1 - before[-1:]]
    else:
        inner = (halves[..., 2:] - halves[..., :-2]) / spacing
        starts, ends = _slopes(halves[..., :3], spacing), _slopes(halves[..., -3:], spacing)
    first, last = starts[..., :1], ends[..., -1:]
    if edge_order == 2:
        first, last = first.lerp(starts[..., 1:], -shares[0]), last.lerp(ends[..., :1], -shares[1])
    return cat([first, inner, last], -1).to(dtype)


@public
def gradient(
    input: Tensor,
    *,
    spacing: float | Sequence[float] | Sequence[Tensor] | None = None,
    dim: Dims = None,
    edge_order: int = 1,
) -> tuple[Tensor, ...]:
    """The derivative along each `dim`, by central differences.

    `spacing` is one step, or a step or a vector of coordinates for each of them.
    """
    dims = range(input.ndim) if dim is None else as_distinct_dims(dim, input.ndim)
    each = (
        spacing
        if isinstance(spacing, Sequence)
        else [1 if spacing is None else spacing] * len(dims)
    )
    if len(each) != len(dims) or edge_order not in (1, 2):
        raise ValueError(f"expected {len(dims)} spacings, and an edge_order of 1 or 2")
    y = input.to(inexact(input.dtype))
    return tuple(
        _derivative(y.movedim(at, -1), step, edge_order).movedim(-1, at)
        for at, step in zip(dims, each, strict=True)
    )


class Methods:
    __slots__ = ()

    aminmax = aminmax
    msort = msort
    nanmean = nanmean
    nansum = nansum
