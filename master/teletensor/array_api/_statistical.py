"""Statistical functions. `axis` is an int, several, or None for all."""

from typing import Protocol

from teletensor._base.args import Dims, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor._ops.reduction import total_dtype
from teletensor.array_api._axes import as_axis, rank_of, reduce
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.rules import resized

__all__ = [
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]


def _total_dtype(x: Tensor, dtype: DType | None) -> DType:
    """Unsigned integers stay unsigned, where in `tt.sum` the narrow ones give int64."""
    chosen = total_dtype(x, dtype)
    return dtypes.uint64 if dtype is None and x.dtype in dtypes.UNSIGNED else chosen


def averaged(x: Tensor, dtype: DType | None) -> Tensor:
    """As in NumPy, integers and bools are averaged as float64. The standard leaves that open."""
    own = x._data.layout.dtype
    return x.to((own if own in dtypes.INEXACT else dtypes.float64) if dtype is None else dtype)


class _Scan(Protocol):
    def __call__(self, x: Tensor, dim: int, /, *, dtype: DType) -> Tensor: ...


def _running(
    scan: _Scan,
    x: Tensor,
    axis: int | None,
    dtype: DType | None,
    initial: int | None,
) -> Tensor:
    if axis is None and rank_of(x) > 1:
        raise ValueError("axis must be given, unless x is a vector")
    x = x if rank_of(x) else x.reshape(1)
    dim = as_axis(0 if axis is None else axis, x.ndim)
    totals = scan(x, dim, dtype=_total_dtype(x, dtype))
    if initial is None:
        return totals
    return tt.cat([totals.new_full(resized(x.shape, dim, 1), initial), totals], dim)


@public
def cumulative_prod(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product along `axis`, with the dtypes of `sum`, and perhaps a 1 in front."""
    return _running(tt.cumprod, x, axis, dtype, 1 if include_initial else None)


@public
def cumulative_sum(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum along `axis`, with the dtypes of `sum`, and perhaps a 0 in front."""
    return _running(tt.cumsum, x, axis, dtype, 0 if include_initial else None)


@public
def cumprod(x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None) -> Tensor:
    """NumPy's older `cumulative_prod`, which flattens `x` unless it is given an axis."""
    return _running(tt.cumprod, tt.flatten(x) if axis is None else x, axis, dtype, None)


@public
def cumsum(x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None) -> Tensor:
    """NumPy's older `cumulative_sum`, which flattens `x` unless it is given an axis."""
    return _running(tt.cumsum, tt.flatten(x) if axis is None else x, axis, dtype, None)


@public
def max(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """The greatest element. NaN wins."""
    return reduce(tt.amax, x, axis, keepdims)


@public
def mean(
    x: Tensor, /, *, axis: Dims = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The mean. That of integers is float64."""
    return reduce(tt.mean, averaged(x, dtype), axis, keepdims)


@public
def min(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """The least element. NaN wins."""
    return reduce(tt.amin, x, axis, keepdims)


@public
def prod(
    x: Tensor, /, *, axis: Dims = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The product, with the dtypes of `sum`."""
    return reduce(tt.prod, x, axis, keepdims, dtype=_total_dtype(x, dtype))


@public
def std(
    x: Tensor,
    /,
    *,
    axis: Dims = None,
    correction: float = 0.0,
    keepdims: bool = False,
    dtype: DType | None = None,
    ddof: float = 0.0,
) -> Tensor:
    """The square root of `var`."""
    return reduce(tt.std, averaged(x, dtype), axis, keepdims, correction=correction or ddof)


@public
def sum(
    x: Tensor, /, *, axis: Dims = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The sum. By default, signed integers and bools give int64, and unsigned ones uint64."""
    return reduce(tt.sum, x, axis, keepdims, dtype=_total_dtype(x, dtype))


@public
def var(
    x: Tensor,
    /,
    *,
    axis: Dims = None,
    correction: float = 0.0,
    keepdims: bool = False,
    dtype: DType | None = None,
    ddof: float = 0.0,
) -> Tensor:
    """The sum of squared deviations over `n - correction`. In `tt.var` the default is 1, not 0.

    `ddof` is NumPy's name for `correction`.
    """
    return reduce(tt.var, averaged(x, dtype), axis, keepdims, correction=correction or ddof)
