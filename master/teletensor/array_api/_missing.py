"""NumPy's functions that pass over NaN. They are beyond the standard, and xarray asks for them."""

import math

from teletensor._base.args import Dims, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api import _searching, _statistical
from teletensor.array_api._statistical import averaged
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType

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


def _summable(x: Tensor) -> Tensor:
    """A count or a total soon overflows 16 bits."""
    return x.to(dtypes.widen_half(x.dtype))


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
    total = nansum(_summable(x), axis=axis, keepdims=keepdims)
    return (total / _count(x, axis, keepdims)).to(x.dtype)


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
    x = averaged(x, dtype)
    wide = _summable(x)
    squares = (wide - nanmean(wide, axis=axis, keepdims=True)).abs().square()
    total = _statistical.sum(squares.masked_fill(x.isnan(), 0), axis=axis, keepdims=keepdims)
    freedom = _count(x, axis, keepdims).to(total.dtype) - ddof
    return (total / freedom).masked_fill(freedom <= 0, math.nan).to(dtypes.real_part(x.dtype))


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
    x = averaged(x, dtype)
    variance = nanvar(_summable(x), axis=axis, ddof=ddof, keepdims=keepdims)
    return tt.sqrt(variance).to(dtypes.real_part(x.dtype))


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
