"""Ops that reduce the elements along `dims` to one. Empty `dims` reduce nothing."""

import math

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import require, require_dim
from teletensor_protocol.ops.table import Family, Op, Spec, row

HEADROOM = 2.0**64  # No sum of doubles that are divided by this overflows.


def _reduced(x: Spec, dims: Shape, keepdim: bool) -> Shape:
    for dim in dims:
        require_dim(dim, x.shape)
    if list(dims) != sorted(set(dims)):
        raise ValueError(f"dims must be distinct and in order, not {dims}")
    sizes = enumerate(x.shape)
    return tuple(1 if dim in dims else size for dim, size in sizes if keepdim or dim not in dims)


def _accumulate(x: Spec, *, dims: Shape, keepdim: bool, dtype: DType) -> Spec:
    if x.dtype in dtypes.COMPLEX:
        require(dtype, dtypes.COMPLEX, "the result of complex input")
    return Spec(_reduced(x, dims, keepdim), dtype)


def _extreme(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    require(x.dtype, dtypes.REAL)
    shape = _reduced(x, dims, keepdim)
    if any(x.shape[dim] == 0 for dim in dims):
        raise ValueError("an empty dimension has no least or greatest element")
    return Spec(shape, x.dtype)


def _extreme_and_index(x: Spec, *, dims: Shape, keepdim: bool) -> tuple[Spec, Spec]:
    values = _extreme(x, dims=dims, keepdim=keepdim)
    return values, Spec(values.shape, dtypes.int64)


def _truth(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    return Spec(_reduced(x, dims, keepdim), dtypes.bool_)


sum_ = Op("sum", Family.REDUCTION, _accumulate)
prod = Op("prod", Family.REDUCTION, _accumulate)
amin = Op("amin", Family.REDUCTION, _extreme)
amax = Op("amax", Family.REDUCTION, _extreme)
min_ = Op("min", Family.REDUCTION, _extreme_and_index)
max_ = Op("max", Family.REDUCTION, _extreme_and_index)
any_ = Op("any", Family.REDUCTION, _truth)
all_ = Op("all", Family.REDUCTION, _truth)


@row(Family.REDUCTION)
def mean(x: Spec, *, dims: Shape, keepdim: bool, dtype: DType) -> Spec:
    require(dtype, dtypes.INEXACT)
    return _accumulate(x, dims=dims, keepdim=keepdim, dtype=dtype)


@row(Family.REDUCTION)
def scaled_sum(x: Spec, *, dims: Shape, keepdim: bool) -> tuple[Spec, Spec]:
    """A shard's sum of doubles, which may overflow, and that over `HEADROOM`, which cannot."""
    require(x.dtype, (dtypes.float64, dtypes.complex128))
    return (total := Spec(_reduced(x, dims, keepdim), x.dtype)), total


@row(Family.REDUCTION)
def count_nonzero(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    return Spec(_reduced(x, dims, keepdim), dtypes.int64)


@row(Family.REDUCTION)
def var_mean(
    x: Spec, *, dims: Shape, keepdim: bool, dtype: DType, correction: float, root: bool
) -> tuple[Spec, Spec]:
    """With `root`, the first result is the standard deviation."""
    require(x.dtype, dtypes.INEXACT)
    require(dtype, dtypes.COMPLEX if x.dtype in dtypes.COMPLEX else dtypes.FLOATING, "the result")
    if not math.isfinite(correction):
        raise ValueError(f"correction must be finite, not {correction}")
    shape = _reduced(x, dims, keepdim)
    return Spec(shape, dtypes.real_part(dtype)), Spec(shape, dtype)


@row(Family.REDUCTION)
def var(
    x: Spec, *, dims: Shape, keepdim: bool, dtype: DType, correction: float, root: bool
) -> Spec:
    attrs = {"dims": dims, "keepdim": keepdim, "dtype": dtype, "correction": correction}
    return var_mean.infer([x], attrs | {"root": root})[0]


@row(Family.REDUCTION)
def norm(x: Spec, *, dims: Shape, keepdim: bool, dtype: DType, p: float) -> Spec:
    require(x.dtype, dtypes.INEXACT)
    require(dtype, dtypes.FLOATING, "the result")
    shape = _reduced(x, dims, keepdim)
    if math.isnan(p):
        raise ValueError("p must not be NaN")
    if not 0 <= p < math.inf and any(x.shape[dim] == 0 for dim in dims):
        raise ValueError(f"an empty dimension has no norm of order {p}")
    return Spec(shape, dtype)


@row(Family.REDUCTION)
def logsumexp(x: Spec, *, dims: Shape, keepdim: bool) -> Spec:
    return Spec(_reduced(x, dims, keepdim), dtypes.promote_number(x.dtype, dtypes.Kind.FLOATING))
