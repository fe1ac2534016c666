"""Ops that map elements to elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch

import teletensor as tt
from teletensor.torch import _layouts, _tensors
from teletensor.torch._aten.creation import storable
from teletensor.torch._layouts import Result
from teletensor.torch._rules import lowers
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number

Operand: TypeAlias = tt.Tensor | Number
# It takes one operand for each of the op's, and gives a tensor.
Formula: TypeAlias = Callable[..., tt.Tensor]

_NUMBERS = ("self", "other", "alpha", "value", "weight", "min", "max")


def apply(
    formula: Formula, operands: Sequence[Operand | None], result: Result, dtype: DType | None
) -> tt.Tensor:
    """Converts the tensors to `dtype`, and works in the order in which the result lies."""
    order = result.order

    def prepared(x: Operand | None) -> Operand | None:
        if not isinstance(x, tt.Tensor):
            return x
        x = _layouts.permuted(x, order)
        if dtype is None or x.dtype == dtype:
            return x
        return x.to(dtype if x.ndim else dtypes.widen_half(dtype))

    value = formula(*map(prepared, operands))
    return _layouts.permuted(value, _layouts.inverse(order))


def promoted(*operands: Operand) -> DType:
    """PyTorch's common dtype, in which a tensor of rank 0 counts for less than others."""

    def stand_in(x: Operand) -> torch.Tensor | Number:
        if not isinstance(x, tt.Tensor):
            return next(kind() for kind in (bool, int, float, complex) if isinstance(x, kind))
        return torch.empty((0,) * x.ndim, dtype=_tensors.TORCH_DTYPES[x.dtype], device="meta")

    return _tensors.as_dtype(torch.result_type(*map(stand_in, operands)))


def in_result_dtype(formula: Formula, *names: str) -> None:
    @lowers(*(f"{name}.*" for name in names), numbers=_NUMBERS)
    def lowering(*operands: Operand | None, result: Result) -> tt.Tensor:
        return apply(formula, operands, result, result.dtype)


def _in_own_dtypes(formula: Formula, name: str) -> None:
    @lowers(f"{name}.*")
    def lowering(*operands: Operand, result: Result) -> tt.Tensor:
        return apply(formula, operands, result, None)


def _compared(formula: Formula, name: str) -> None:
    @lowers(f"{name}.*", numbers=_NUMBERS)
    def lowering(a: Operand, b: Operand, *, result: Result) -> tt.Tensor:
        dtype = promoted(a, b)
        a, b = (x.to(dtype) if isinstance(x, tt.Tensor) and not x.ndim else x for x in (a, b))
        return apply(formula, [a, b], result, dtype)


for _name in """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min copysign cos cosh exp expm1
    floor floor_divide fmod frac hypot lerp log log10 log1p log2 maximum minimum mul neg nextafter
    reciprocal remainder rsqrt sgn sigmoid sign sin sinh sqrt tan tanh trunc
""".split():  # noqa: SIM905 (a list would take 45 lines)
    in_result_dtype(getattr(tt, _name), _name)
in_result_dtype(tt.bitwise_left_shift, "__lshift__")
in_result_dtype(tt.bitwise_right_shift, "__rshift__")
in_result_dtype(tt.conj, "_conj_physical")
in_result_dtype(functools.partial(tt.clamp_min, min=0), "relu")
for _name in ("abs", "isinf", "isnan", "signbit"):
    _in_own_dtypes(getattr(tt, _name), _name)
for _name in ("and", "not", "or", "xor"):
    _in_own_dtypes(getattr(tt, f"logical_{_name}"), f"logical_{_name}")
for _name in ("eq", "ge", "gt", "le", "lt", "ne"):
    _compared(getattr(tt, _name), _name)


def _scaled(formula: Formula, name: str) -> None:
    """`alpha` comes by position in one overload, and by name in the other."""

    @lowers(f"{name}.*", numbers=_NUMBERS)
    def lowering(
        a: Operand, b: Operand, scale: Number = 1, *, alpha: Number | None = None, result: Result
    ) -> tt.Tensor:
        scaled = functools.partial(formula, alpha=scale if alpha is None else alpha)
        return apply(scaled, [a, b], result, result.dtype)


def _with_alpha(plain: Formula) -> Formula:
    def formula(a: Operand, b: Operand, *, alpha: Number) -> tt.Tensor:
        if type(alpha) in (int, bool) and alpha == 1:
            return plain(a, b)
        if isinstance(alpha, bool):  # PyTorch takes it for bools alone.
            return tt.add(a, tt.logical_and(b, alpha) if isinstance(b, tt.Tensor) else alpha)
        return plain(a, b, alpha=alpha)

    return formula


_scaled(_with_alpha(tt.add), "add")
_scaled(_with_alpha(tt.sub), "sub")
_scaled(_with_alpha(lambda a, b, **alpha: tt.sub(b, a, **alpha)), "rsub")


@lowers("div.*", numbers=_NUMBERS)
def div(
    a: Operand,
    b: Operand,
    *,
    rounding_mode: Literal["trunc", "floor"] | None = None,
    result: Result,
) -> tt.Tensor:
    formula = functools.partial(tt.div, rounding_mode=rounding_mode)
    return apply(formula, [a, b], result, result.dtype)


@lowers("addcmul", numbers=_NUMBERS)
def addcmul(*operands: tt.Tensor, value: Number, result: Result) -> tt.Tensor:
    return apply(functools.partial(tt.addcmul, value=value), operands, result, result.dtype)


@lowers("addcdiv", numbers=_NUMBERS)
def addcdiv(*operands: tt.Tensor, value: Number, result: Result) -> tt.Tensor:
    return apply(functools.partial(tt.addcdiv, value=value), operands, result, result.dtype)


# As in PyTorch's kernels. A general power costs more than the memory traffic that it rides on.
_POWERS: dict[Number, Formula] = {
    -2: lambda x: x.square().reciprocal(),
    -1: tt.reciprocal,
    -0.5: tt.rsqrt,
    0.5: tt.sqrt,
    1: lambda x: x,
    2: tt.square,
    3: lambda x: x.to(dtypes.widen_half(x.dtype)).square() * x,
}


@lowers("pow.*")
def pow_(x: Operand, exponent: Operand, *, result: Result) -> tt.Tensor:
    if not isinstance(exponent, tt.Tensor):
        if result.dtype in dtypes.EXACT and exponent.real < 0:
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        if exponent in _POWERS:
            return apply(_POWERS[exponent], [x], result, result.dtype)
    dtype = dtypes.uint8 if result.dtype == dtypes.bool_ else result.dtype
    return apply(tt.pow, [x, exponent], result, dtype)


@lowers("round.*")
def round_(x: tt.Tensor, *, decimals: int = 0, result: Result) -> tt.Tensor:
    def formula(x: tt.Tensor) -> tt.Tensor:
        scale = 10.0 ** abs(decimals)
        return (x * scale).round() / scale if decimals > 0 else (x / scale).round() * scale

    return apply(formula if decimals else tt.round, [x], result, dtypes.widen_half(result.dtype))


@lowers("where.self")
def where(condition: tt.Tensor, a: tt.Tensor, b: tt.Tensor, *, result: Result) -> tt.Tensor:
    def formula(condition: tt.Tensor, a: tt.Tensor, b: tt.Tensor) -> tt.Tensor:
        return tt.where(condition.to(dtypes.bool_), a.to(result.dtype), b.to(result.dtype))

    return apply(formula, [condition, a, b], result, None)


@lowers("masked_fill.*", numbers=_NUMBERS)
def masked_fill(x: tt.Tensor, mask: tt.Tensor, value: Operand, *, result: Result) -> tt.Tensor:
    value = value if isinstance(value, tt.Tensor) else storable(value, x.dtype)
    return apply(tt.masked_fill, [x, mask, value], result, None)


@lowers("threshold_backward")
def threshold_backward(
    grad: tt.Tensor, x: tt.Tensor, threshold: float, *, result: Result
) -> tt.Tensor:
    return apply(lambda grad, x: tt.where(x <= threshold, 0, grad), [grad, x], result, result.dtype)


@lowers("complex")
def complex_(real: tt.Tensor, imag: tt.Tensor, *, result: Result) -> tt.Tensor:
    both = tt.empty(result.shape, dtype=result.dtype, device=result.device)
    both.real.copy_(real)
    both.imag.copy_(imag)
    return both


@lowers("conj_physical_")
def conj_(x: tt.Tensor) -> None:
    _layouts.overwrite(x, x.conj())
