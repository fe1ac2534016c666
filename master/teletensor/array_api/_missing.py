"""NumPy's functions that pass over NaN. They are beyond the standard, and xarray asks for them."""

import math

from teletensor._base.args import Dims, public
from teletensor._core.composite import composite
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor._ops.composites import wide
from teletensor._ops.ranges import shrinkage_along
from teletensor.array_api import _searching, _statistical
from teletensor.array_api._axes import as_axes, rank_of
from teletensor.array_api._statistical import averaged
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape

__all__ = [
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
]


def _filled(x: Tensor, value: float) -> Tensor:
    return x.masked_fill(x.isnan(), value) if x.dtype in dtypes.INEXACT else x


def _count(x: Tensor, axis: Dims, keepdims: bool) -> Tensor:
    return _searching.count_nonzero(x == x, axis=axis, keepdims=keepdims)


@public
def nansum(
    x: Tensor, /, *, axis: Dims = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """`sum`, with NaN taken as 0."""
    return _statistical.sum(_filled(x, 0), axis=axis, dtype=dtype, keepdims=keepdims)


@public
def nanprod(
    x: Tensor, /, *, axis: Dims = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """`prod`, with NaN taken as 1."""
    return _statistical.prod(_filled(x, 1), axis=axis, dtype=dtype, keepdims=keepdims)


@public
def nancumsum(x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None) -> Tensor:
    """`cumsum`, with NaN taken as 0."""
    return _statistical.cumsum(_filled(x, 0), axis=axis, dtype=dtype)


@public
def nancumprod(x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None) -> Tensor:
    """`cumprod`, with NaN taken as 1."""
    return _statistical.cumprod(_filled(x, 1), axis=axis, dtype=dtype)


@public
def nanmean(
    x: Tensor, /, *, axis: Dims = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The mean of the elements that are not NaN, or NaN if there is none."""
    x = averaged(x, dtype)
    axes = as_axes(axis, rank_of(x))
    return tt.nanmean(x, axes, keepdims) if axes else x.clone()


@composite
def _spread(x: Tensor, axes: Shape, ddof: float, root: bool) -> Tensor:
    """It keeps the axes. The squares are of elements that are scaled to about 1."""
    factors = shrinkage_along(_filled(wide(x), 0), axes)
    scaled = x * factors
    squares = (scaled - tt.nanmean(scaled, axes, True)).abs().square()
    total = squares.masked_fill(x.isnan(), 0).sum(axes, True)
    freedom = _count(x, axes, True).to(total.dtype) - ddof
    variance = (total / freedom).masked_fill(freedom <= 0, math.nan)
    result = variance.sqrt() / factors if root else variance / factors / factors
    return result.to(dtypes.real_part(x.dtype))


def _known_spread(x: Tensor, axis: Dims, ddof: float, keepdims: bool, *, root: bool) -> Tensor:
    axes = as_axes(axis, rank_of(x))
    if not axes:  # Each element is a group.
        return _spread(x.unsqueeze(0), (0,), ddof, root)[0]
    result = _spread(x, tuple(axes), ddof, root)
    return result if keepdims else result.squeeze(axes)


@public
def nanvar(
    x: Tensor,
    /,
    *,
    axis: Dims = None,
    dtype: DType | None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """The variance of the elements that are not NaN, or NaN if there are `ddof` or fewer."""
    return _known_spread(averaged(x, dtype), axis, ddof, keepdims, root=False)


@public
def nanstd(
    x: Tensor,
    /,
    *,
    axis: Dims = None,
    dtype: DType | None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """The square root of `nanvar`."""
    return _known_spread(averaged(x, dtype), axis, ddof, keepdims, root=True)


def _unless_all_nan(found: Tensor, x: Tensor, axis: Dims, keepdims: bool) -> Tensor:
    is_real = x.dtype in dtypes.FLOATING
    return found.masked_fill(_count(x, axis, keepdims) == 0, math.nan) if is_real else found


@public
def nanmax(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """The greatest element that is not NaN, or NaN if there is none."""
    found = _statistical.max(_filled(x, -math.inf), axis=axis, keepdims=keepdims)
    return _unless_all_nan(found, x, axis, keepdims)


@public
def nanmin(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """The least element that is not NaN, or NaN if there is none."""
    found = _statistical.min(_filled(x, math.inf), axis=axis, keepdims=keepdims)
    return _unless_all_nan(found, x, axis, keepdims)


def _require_a_number(x: Tensor, axis: int | None) -> None:
    if x.dtype in dtypes.INEXACT and not _count(x, axis, False).all():
        raise ValueError("All-NaN slice encountered")


@public
def nanargmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """`argmax` of the elements that are not NaN. It waits, to raise if there is none."""
    _require_a_number(x, axis)
    return _searching.argmax(_filled(x, -math.inf), axis=axis, keepdims=keepdims)


@public
def nanargmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """`argmin` of the elements that are not NaN. It waits, to raise if there is none."""
    _require_a_number(x, axis)
    return _searching.argmin(_filled(x, math.inf), axis=axis, keepdims=keepdims)
