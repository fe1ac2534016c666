"""Running totals, and other ops that keep the shape and work along one dimension."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from teletensor._base.args import public
from teletensor._core.dispatch import call, deliver
from teletensor._ops.indexing import with_dim
from teletensor._ops.reduction import result_dtype, total_dtype
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import Op, scan

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = ["cumprod", "cumsum", "log_softmax", "softmax"]


def _along(op: Op, input: Tensor, dim: int, dtype: DType) -> Tensor:
    lifted, dim = with_dim(input, dim)
    result = call(op, [lifted], {"dim": dim, "dtype": dtype})[0]
    return result if lifted is input else result.reshape(())


def _in_place(op: Op, target: Tensor, dim: int, dtype: DTypeLike | None) -> Tensor:
    if result_dtype(target, dtype) != target.dtype:
        raise TypeError(f"in place, the dtype must be {target.dtype}, not {dtype}")
    return target.copy_(_along(op, target, dim, target.dtype))


@public
def cumsum(
    input: Tensor, dim: int, *, dtype: DTypeLike | None = None, out: Tensor | None = None
) -> Tensor:
    """The running sum along `dim`, accumulated in a wide type, with the dtypes of `sum`."""
    return deliver([_along(scan.cumsum, input, dim, total_dtype(input, dtype))], out)[0]


@public
def cumprod(
    input: Tensor, dim: int, *, dtype: DTypeLike | None = None, out: Tensor | None = None
) -> Tensor:
    """The running product along `dim`, accumulated in a wide type, with the dtypes of `sum`."""
    return deliver([_along(scan.cumprod, input, dim, total_dtype(input, dtype))], out)[0]


@public
def softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`. No finite input overflows.

    A slice that holds +inf or NaN, or nothing but -inf, is all NaN.
    """
    return _along(scan.softmax, input, dim, result_dtype(input, dtype))


@public
def log_softmax(input: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that would round to zero."""
    return _along(scan.log_softmax, input, dim, result_dtype(input, dtype))


class Methods:
    __slots__ = ()

    cumprod = cumprod
    cumsum = cumsum
    log_softmax = log_softmax
    softmax = softmax

    @public
    def cumsum_(self: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
        """`cumsum`, in place."""
        return _in_place(scan.cumsum, self, dim, dtype)

    @public
    def cumprod_(self: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
        """`cumprod`, in place."""
        return _in_place(scan.cumprod, self, dim, dtype)
