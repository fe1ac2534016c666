"""Ops that reduce, scan or rank the elements along some dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import teletensor as tt
from teletensor._base.args import as_dims
from teletensor.torch import _layouts
from teletensor.torch._layouts import Result
from teletensor.torch._rules import lowers
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape

Dims: TypeAlias = list[int] | int | None
Pair: TypeAlias = tuple[tt.Tensor, tt.Tensor]


def _in_memory_order(
    reduce: Callable[[tt.Tensor, Shape], list[tt.Tensor]], x: tt.Tensor, dim: Dims, shape: Shape
) -> list[tt.Tensor]:
    """`reduce` keeps its dims. It sees `x` as the step that made it did, so the two can fuse."""
    order = _layouts.memory_order(x.shape, x.stride())
    dims = tuple(order.index(each) for each in as_dims(dim, x.ndim))
    results = reduce(_layouts.permuted(x, order), dims)
    return [_layouts.permuted(each, _layouts.inverse(order)).reshape(shape) for each in results]


def _accumulating(name: str) -> None:
    @lowers(f"{name}.*")
    def lowering(x: tt.Tensor, dim: Dims = None, *, result: Result) -> tt.Tensor:
        def reduce(x: tt.Tensor, dims: Shape) -> list[tt.Tensor]:
            return [getattr(tt, name)(x, dims, True, dtype=result.dtype)]

        is_narrowed = dtypes.KINDS[x.dtype] > dtypes.KINDS[result.dtype]
        return _in_memory_order(
            reduce, x.to(result.dtype) if is_narrowed else x, dim, result.shape
        )[0]


for _name in ("sum", "prod", "mean"):
    _accumulating(_name)


@lowers("amax", "max")
def amax(x: tt.Tensor, dim: Dims = None, keepdim: bool = False) -> tt.Tensor:
    return tt.amax(x, dim, keepdim)


@lowers("amin", "min")
def amin(x: tt.Tensor, dim: Dims = None, keepdim: bool = False) -> tt.Tensor:
    return tt.amin(x, dim, keepdim)


@lowers("all.*", "_is_all_true")
def all_(x: tt.Tensor, dim: Dims = None, keepdim: bool = False) -> tt.Tensor:
    return x != 0 if dim == [] else tt.all(x, dim, keepdim)


@lowers("any.*", "_is_any_true")
def any_(x: tt.Tensor, dim: Dims = None, keepdim: bool = False) -> tt.Tensor:
    return x != 0 if dim == [] else tt.any(x, dim, keepdim)


def _moments(x: tt.Tensor, dim: Dims, correction: float | None, shape: Shape) -> list[tt.Tensor]:
    def reduce(x: tt.Tensor, dims: Shape) -> list[tt.Tensor]:
        less, dtype = 1 if correction is None else correction, dtypes.widen_half(x.dtype)
        return list(tt.var_mean(x, dims, keepdim=True, correction=less, dtype=dtype))

    return _in_memory_order(reduce, x, dim, shape)


@lowers("var.correction")
def var(x: tt.Tensor, dim: Dims, *, correction: float | None, result: Result) -> tt.Tensor:
    return _moments(x, dim, correction, result.shape)[0]


@lowers("std.correction")
def std(x: tt.Tensor, dim: Dims, *, correction: float | None, result: Result) -> tt.Tensor:
    return _moments(x, dim, correction, result.shape)[0].sqrt()


@lowers("var_mean.correction")
def var_mean(
    x: tt.Tensor, dim: Dims, *, correction: float | None, results: list[Result]
) -> list[tt.Tensor]:
    return _moments(x, dim, correction, results[0].shape)


@lowers("linalg_vector_norm")
def vector_norm(x: tt.Tensor, p: float, dim: Dims, keepdim: bool, *, result: Result) -> tt.Tensor:
    wide = x.to(dtypes.promote(x.dtype, result.dtype))
    return tt.norm(wide, float(p), dim or None, keepdim)


@lowers("_foreach_norm.Scalar")
def foreach_norm(tensors: list[tt.Tensor], p: float, dtype: DType | None) -> list[tt.Tensor]:
    return [tt.norm(x.to(dtype=dtype), float(p)) for x in tensors]


@lowers("cumsum")
def cumsum(x: tt.Tensor, dim: int, *, result: Result) -> tt.Tensor:
    return tt.cumsum(x, dim, dtype=result.dtype)


@lowers("cumprod")
def cumprod(x: tt.Tensor, dim: int, *, result: Result) -> tt.Tensor:
    return tt.cumprod(x, dim, dtype=result.dtype)


@lowers("_softmax")
def softmax(x: tt.Tensor, dim: int, *, result: Result) -> tt.Tensor:
    return tt.softmax(x, dim, result.dtype)


@lowers("_log_softmax")
def log_softmax(x: tt.Tensor, dim: int, *, result: Result) -> tt.Tensor:
    return tt.log_softmax(x, dim, result.dtype)


@lowers("sort")
def sort(x: tt.Tensor, dim: int, descending: bool) -> Pair:
    return tt.sort(x, dim, descending)


@lowers("sort.stable")
def stable_sort(x: tt.Tensor, *, dim: int, descending: bool) -> Pair:
    return tt.sort(x, dim, descending)


@lowers("searchsorted.*")
def searchsorted(
    sequence: tt.Tensor,
    values: tt.Tensor | float,
    *,
    right: bool,
    side: str | None,
    sorter: tt.Tensor | None,
) -> tt.Tensor:
    return tt.searchsorted(sequence, values, right=right or side == "right", sorter=sorter)


@lowers("bucketize.*")
def bucketize(values: tt.Tensor | float, boundaries: tt.Tensor, *, right: bool) -> tt.Tensor:
    return tt.searchsorted(boundaries, values, right=right)


@lowers("equal", reads=True)
def equal(a: tt.Tensor, b: tt.Tensor) -> bool:
    return tt.equal(a, b)


# These take their arguments as teletensor's functions do.
for _name in """
    argmax argmin count_nonzero.* cummax cummin histc isin.* kthvalue logcumsumexp logsumexp
    max.dim median.* min.dim mode nanmedian.* topk
""".split():  # noqa: SIM905
    lowers(_name)(getattr(tt, _name.partition(".")[0]))
lowers("bincount", reads=True)(tt.bincount)


@lowers("_unique", "_unique2", reads=True)
def unique(x: tt.Tensor, *, return_counts: bool | None = None) -> list[tt.Tensor]:
    return list(tt.unique(x, True, True, True))[: 2 if return_counts is None else 3]


@lowers("unique_dim", reads=True)
def unique_dim(x: tt.Tensor, dim: int) -> list[tt.Tensor]:
    return list(tt.unique(x, True, True, True, dim))


@lowers("unique_consecutive", "unique_dim_consecutive", reads=True)
def unique_consecutive(x: tt.Tensor, *, dim: int | None) -> list[tt.Tensor]:
    return list(tt.unique_consecutive(x, True, True, dim))


lowers("histogram.*", reads=True)(tt.histogram)


@lowers("_assert_async.*")
def assert_later(holds: tt.Tensor) -> None:
    """As on CUDA nothing waits. An index out of range fails at the next `synchronize()`."""
    holds.new_zeros(1).index_select(0, tt.logical_not(holds).long().reshape(1))
