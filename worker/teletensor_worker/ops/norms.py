"""Sums of powers and of exponentials, scaled so that they overflow only if their result does."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Op, reduction, scan
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.backends.symbols import traced
from teletensor_worker.ops import fusion
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.groups import ArrayGroups, Groups, SymbolGroups
from teletensor_worker.ops.lowering import Builder, Operand, lowers, with_dims
from teletensor_worker.ops.registry import implements, launches

# Up to this order, a number below 2 has a power that float32 holds.
_MODEST_ORDER = 64
_LEAST_SQUARE = 1e-280  # A smaller sum may have lost terms.
_FAR = 2.0**600  # It takes a double whose square is out of range to one whose square is not.

# Takes the array module, the groups, the input, the dtype to compute in, and the order of a norm.
GroupFormula: TypeAlias = Callable[[Namespace, Groups, Array, DType, float], Array]


def _over_groups(op: Op, *, of_none: float = 0) -> Callable[[GroupFormula], GroupFormula]:
    """Registers a formula. `of_none` is the result for an empty group."""

    def register(formula: GroupFormula) -> GroupFormula:
        @implements(op)
        def run(
            backend: Backend,
            outputs: list[Array],
            x: Array,
            p: float = 0,
            dims: Shape = (),
            dim: int | None = None,
            **attrs: object,
        ) -> None:
            xp, (out,) = backend.xp, outputs
            if x.size == 0:
                out.fill(of_none)
                return
            groups = ArrayGroups(backend, dims if dim is None else (dim,))
            result = formula(xp, groups, xp.atleast_1d(x), _precision(x.dtype, out.dtype), p)
            store(backend, out, result.reshape(out.shape))

        @lowers(op)
        def lower(
            build: Builder,
            outputs: Sequence[Operand],
            x: Operand,
            p: float = 0,
            dims: Shape = (),
            dim: int | None = None,
            **attrs: object,
        ) -> None:
            groups, (out,) = SymbolGroups(build, x.shape, dims if dim is None else (dim,)), outputs
            values = build.read(x, x.shape, may_be_complex=op is reduction.norm and p != 0)
            result = traced(formula, np, groups, values, _precision(x.dtype, out.dtype), p)
            build.write(with_dims(out, x.shape, groups.dims), result)

        launches(op)(fusion.launcher)
        return formula

    return register


def _precision(given: DType, wanted: DType) -> DType:
    return dtypes.widen_half(dtypes.promote(given, wanted))


@_over_groups(reduction.norm)
def norm(xp: Namespace, groups: Groups, x: Array, dtype: DType, p: float) -> Array:
    if p == 0:
        return groups.count_nonzero(x)
    if p == 2 and x.dtype in (*dtypes.HALF, dtypes.float32):
        return xp.sqrt(groups.sum_of_squares(x, dtype))
    if p == 2 and x.dtype == dtypes.float64:
        return _length_of_doubles(xp, groups, x)
    sizes = xp.abs(x.astype(dtype, copy=False))
    if p == 1:
        return groups.sum(sizes)
    if abs(p) < 1:
        return _root(xp, groups.sum(sizes ** groups.number(p, sizes.dtype)), groups, p)
    peak = groups.extreme(sizes, largest=p > 0)
    if math.isinf(p):
        return peak
    scale = _leading_power_of_two(xp, peak) if abs(p) <= _MODEST_ORDER else peak
    scale = xp.where(xp.isfinite(peak) & (peak > 0), scale, 1)
    sizes /= scale
    sizes **= groups.number(p, sizes.dtype)
    return _root(xp, groups.sum(sizes), groups, p) * scale


def _length_of_doubles(xp: Namespace, groups: Groups, x: Array) -> Array:
    """Sums the squares at three scales, of which one stays in range. A kernel reads `x` once."""
    plain = groups.sum_of_squares(x, x.dtype)
    if groups.is_known(xp.isfinite(plain) & (plain > _LEAST_SQUARE)):
        return xp.sqrt(plain)
    shrunk, grown = (groups.sum_of_squares(x * scale, x.dtype) for scale in (1 / _FAR, _FAR))
    unless_large = xp.where(plain > _LEAST_SQUARE, xp.sqrt(plain), xp.sqrt(grown) / _FAR)
    return xp.where(xp.isinf(plain), xp.sqrt(shrunk) * _FAR, unless_large)


def _root(xp: Namespace, total: Array, groups: Groups, p: float) -> Array:
    return xp.sqrt(total) if p == 2 else total ** groups.number(1 / p, dtypes.float64)


def _leading_power_of_two(xp: Namespace, x: Array) -> Array:
    """Dividing by it rounds nothing. A subnormal number is left as it is."""
    integer = np.dtype(f"i{x.dtype.itemsize}")
    power = (x.view(integer) & x.dtype.type(math.inf).view(integer)).view(x.dtype)
    return xp.where(power > 0, power, x)


@_over_groups(reduction.logsumexp, of_none=-math.inf)
def logsumexp(xp: Namespace, groups: Groups, x: Array, dtype: DType, p: float) -> Array:
    x = x.astype(dtype, copy=False)
    peak = groups.extreme(x.real, largest=True)
    peak = xp.where(xp.isinf(peak), 0, peak)  # inf - inf would be NaN.
    shifted = x - peak
    return xp.log(groups.sum_of_shares(xp.exp(shifted, out=shifted))) + peak


@_over_groups(scan.softmax)
def softmax(xp: Namespace, groups: Groups, x: Array, dtype: DType, p: float) -> Array:
    x = x.astype(dtype, copy=False)
    shifted = x - groups.extreme(x, largest=True)
    powers = xp.exp(shifted, out=shifted)
    powers *= 1 / groups.sum_of_shares(powers).astype(dtype)
    return powers


@_over_groups(scan.log_softmax)
def log_softmax(xp: Namespace, groups: Groups, x: Array, dtype: DType, p: float) -> Array:
    x = x.astype(dtype, copy=False)
    shifted = x - groups.extreme(x, largest=True)
    shifted -= xp.log(groups.sum_of_shares(xp.exp(shifted))).astype(dtype)
    return shifted
