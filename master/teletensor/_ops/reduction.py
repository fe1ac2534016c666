"""Reductions. `dim` is an int, several, or None for all; `keepdim` leaves them with size 1."""

from __future__ import annotations

from typing import Any, overload

from numpy.typing import DTypeLike

from teletensor._base import host
from teletensor._base.args import Dims, as_bool, as_dims, as_float, as_int, public
from teletensor._core.dispatch import call, deliver
from teletensor._core.tensor import Tensor
from teletensor._ops.order import Selection
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import Op, elementwise, reduction

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "std_mean",
    "sum",
    "var",
    "var_mean",
]


def reduce(op: Op, input: Tensor, dim: Dims, keepdim: bool, **attrs: object) -> list[Tensor]:
    dims = as_dims(dim, len(input._data.layout.shape))
    return call(op, [input], {"dims": dims, "keepdim": as_bool(keepdim, "keepdim"), **attrs})


def result_dtype(input: Tensor, dtype: DTypeLike | None) -> DType:
    return input._data.layout.dtype if dtype is None else host.as_dtype(dtype)


def total_dtype(input: Tensor, dtype: DTypeLike | None) -> DType:
    own = result_dtype(input, dtype)
    return dtypes.int64 if dtype is None and own in dtypes.EXACT and own != dtypes.uint64 else own


@public
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum, accumulated in a wide type. Integers and bools give int64; uint64 stays so."""
    return deliver(
        reduce(reduction.sum_, input, dim, keepdim, dtype=total_dtype(input, dtype)), out
    )[0]


@public
def prod(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The product, with the dtypes of `sum`."""
    return deliver(
        reduce(reduction.prod, input, dim, keepdim, dtype=total_dtype(input, dtype)), out
    )[0]


@public
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean. Integers and bools need a floating-point `dtype`."""
    return deliver(
        reduce(reduction.mean, input, dim, keepdim, dtype=result_dtype(input, dtype)), out
    )[0]


@public
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero, as int64. NaN and subnormals count; -0.0 does not."""
    return reduce(reduction.count_nonzero, input, dim, False)[0]


@public
def any(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Whether any element is not zero."""
    return deliver(reduce(reduction.any_, input, dim, keepdim), out)[0]


@public
def all(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Whether no element is zero."""
    return deliver(reduce(reduction.all_, input, dim, keepdim), out)[0]


@public
def amin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The least element. NaN wins."""
    return deliver(reduce(reduction.amin, input, dim, keepdim), out)[0]


@public
def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The greatest element. NaN wins."""
    return deliver(reduce(reduction.amax, input, dim, keepdim), out)[0]


def _locate(op: Op, input: Tensor, dim: int | None, keepdim: bool) -> Selection:
    return Selection(*reduce(op, input, None if dim is None else as_int(dim, "dim"), keepdim))


@public
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first least element, or of the first NaN. With no `dim`, a flat index."""
    return _locate(reduction.min_, input, dim, keepdim).indices


@public
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first greatest element, or of the first NaN. With no `dim`, a flat index."""
    return _locate(reduction.max_, input, dim, keepdim).indices


@overload
def min(input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@public
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The least element; along a `dim`, (values, indices); given a second tensor, `minimum`."""
    if isinstance(dim, Tensor):
        return call(elementwise.minimum, [input, dim])[0]
    return (
        amin(input, None, keepdim) if dim is None else _locate(reduction.min_, input, dim, keepdim)
    )


@overload
def max(input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@public
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The greatest element; along a `dim`, (values, indices); given a second tensor, `maximum`."""
    if isinstance(dim, Tensor):
        return call(elementwise.maximum, [input, dim])[0]
    return (
        amax(input, None, keepdim) if dim is None else _locate(reduction.max_, input, dim, keepdim)
    )


def _moments(
    op: Op,
    input: Tensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
    dtype: DTypeLike | None,
    *,
    root: bool,
) -> list[Tensor]:
    if isinstance(dim, bool) and unbiased is None:  # PyTorch's `var(input, unbiased)`.
        dim, unbiased = None, dim
    if unbiased is not None:
        if correction != 1:
            raise ValueError("pass correction or unbiased, not both")
        correction = as_bool(unbiased, "unbiased")
    correction = 1.0 if correction is None else as_float(correction, "correction")
    dtype = result_dtype(input, dtype)
    return reduce(op, input, dim, keepdim, root=root, dtype=dtype, correction=correction)


@public
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The variance: the sum of squared deviations over `max(0, n - correction)`.

    It is accumulated in a wide type, without cancellation, and rounded once at the end.
    `unbiased=False` means `correction=0`. Integer input is a TypeError.
    """
    spread = _moments(reduction.var, input, dim, unbiased, keepdim, correction, dtype, root=False)
    return deliver(spread, out)[0]


@public
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The square root of `var`, taken before rounding."""
    spread = _moments(reduction.var, input, dim, unbiased, keepdim, correction, dtype, root=True)
    return deliver(spread, out)[0]


@public
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
    dtype: DTypeLike | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`, in one pass."""
    spread, centre = _moments(
        reduction.var_mean, input, dim, unbiased, keepdim, correction, dtype, root=False
    )
    return spread, centre


@public
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = 1,
    dtype: DTypeLike | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`, in one pass."""
    spread, centre = _moments(
        reduction.var_mean, input, dim, unbiased, keepdim, correction, dtype, root=True
    )
    return spread, centre


class Methods:
    __slots__ = ()

    all = all
    amax = amax
    amin = amin
    any = any
    argmax = argmax
    argmin = argmin
    count_nonzero = count_nonzero
    max = max
    mean = mean
    min = min
    prod = prod
    std = std
    std_mean = std_mean
    sum = sum
    var = var
    var_mean = var_mean
