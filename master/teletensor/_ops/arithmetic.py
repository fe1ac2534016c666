"""Arithmetic. Operands broadcast, and may be tensors, numbers or arrays."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from teletensor._base import host
from teletensor._base.args import public
from teletensor._core.dispatch import Value
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import full
from teletensor._ops.dtype_info import result_type
from teletensor._ops.operators import compute, in_place, operator, update
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import elementwise as rows

__all__ = [
    "add",
    "addcdiv",
    "addcmul",
    "atan2",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "copysign",
    "div",
    "floor_divide",
    "fmod",
    "hypot",
    "lerp",
    "logaddexp",
    "mul",
    "nextafter",
    "pow",
    "remainder",
    "sub",
]

Rounding: TypeAlias = Literal["trunc", "floor"] | None

_DIVISIONS = {None: rows.div, "trunc": rows.trunc_divide, "floor": rows.floor_divide}


def _division(rounding_mode: Rounding) -> Op:
    if rounding_mode not in _DIVISIONS:
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    return _DIVISIONS[rounding_mode]


def _kind(value: Value) -> dtypes.Kind:
    if isinstance(value, Tensor):
        return dtypes.KINDS[value.dtype]
    if isinstance(value, float):  # Without looking at it, which would tie a trace to its value.
        return dtypes.Kind.FLOATING
    return dtypes.KINDS[host.as_dtype(np.asarray(value).dtype)]


def _factor(factor: Number, what: str, *operands: Value) -> Number:
    """A number that scales operands. As in PyTorch, it may not change the result's dtype."""
    number, kind = host.as_number(factor), max(map(_kind, operands))
    if _kind(number) > max(kind, dtypes.Kind.INTEGER):
        raise TypeError(f"{what} cannot be {number} for {kind.name.lower()} operands")
    return bool(number) if kind is dtypes.Kind.BOOL else number


def _first(input: Value, other: Value) -> Value:
    """Of two numbers the first is made a tensor, in the dtype that they have in common."""
    if isinstance(input, Tensor) or not isinstance(input, Number) or not isinstance(other, Number):
        return input
    return full((), input, dtype=result_type(input, other))


def _sum(op: Op, input: Value, other: Value, alpha: Number) -> tuple[Op, tuple[Value, ...]]:
    """The row for `add` or `sub` with this `alpha`, and its operands after the first."""
    if type(alpha) is int and alpha == 1:
        return op, (other,)
    alpha = _factor(alpha, "alpha", input, other)
    if op is rows.sub and _kind(input) is _kind(other) is dtypes.Kind.BOOL:
        raise TypeError("the dtype must be numeric, not bool")
    return rows.add_scaled, (other, alpha if op is rows.add else -alpha)


@public
def add(input: Value, other: Value, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input + alpha * other`."""
    op, rest = _sum(rows.add, input, other, alpha)
    return compute(op, _first(input, other), *rest, out=out)


@public
def sub(input: Value, other: Value, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input - alpha * other`."""
    op, rest = _sum(rows.sub, input, other, alpha)
    return compute(op, _first(input, other), *rest, out=out)


@public
def mul(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input * other`."""
    return compute(rows.mul, _first(input, other), other, out=out)


@public
def div(
    input: Value, other: Value, *, rounding_mode: Rounding = None, out: Tensor | None = None
) -> Tensor:
    """`input / other`, perhaps rounded. Without rounding, integers are divided as float32."""
    return compute(_division(rounding_mode), _first(input, other), other, out=out)


@public
def floor_divide(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input // other`, rounded towards minus infinity."""
    return compute(rows.floor_divide, _first(input, other), other, out=out)


@public
def remainder(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input % other`, with the sign of `other`."""
    return compute(rows.remainder, input, other, out=out)


@public
def fmod(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """What a division rounded towards zero leaves over, with the sign of `input`."""
    return compute(rows.fmod, input, other, out=out)


@public
def pow(input: Value, exponent: Value, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`."""
    return compute(rows.pow_, input, exponent, out=out)


@public
def atan2(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point (`other`, `input`), in radians from -pi to pi."""
    return compute(rows.atan2, input, other, out=out)


@public
def hypot(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`sqrt(input ** 2 + other ** 2)`, without overflow on the way."""
    return compute(rows.hypot, input, other, out=out)


@public
def copysign(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The magnitude of `input` with the sign of `other`."""
    return compute(rows.copysign, input, other, out=out)


@public
def logaddexp(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow on the way."""
    return compute(rows.logaddexp, input, other, out=out)


@public
def nextafter(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The float next to `input`, in the direction of `other`."""
    return compute(rows.nextafter, input, other, out=out)


@public
def bitwise_and(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input & other`."""
    return compute(rows.bitwise_and, input, other, out=out)


@public
def bitwise_or(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input | other`."""
    return compute(rows.bitwise_or, input, other, out=out)


@public
def bitwise_xor(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input ^ other`."""
    return compute(rows.bitwise_xor, input, other, out=out)


@public
def bitwise_left_shift(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input << other`. A count that is negative, or the width or more, shifts every bit out."""
    return compute(rows.bitwise_left_shift, input, other, out=out)


@public
def bitwise_right_shift(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input >> other`, keeping the sign. Counts are as for `bitwise_left_shift`."""
    return compute(rows.bitwise_right_shift, input, other, out=out)


@public
def lerp(input: Value, end: Value, weight: Value, *, out: Tensor | None = None) -> Tensor:
    """`input + weight * (end - input)`, exact at weights 0 and 1."""
    return compute(rows.lerp, input, end, weight, out=out)


@public
def addcmul(
    input: Value, tensor1: Value, tensor2: Value, *, value: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    operands = input, tensor1, tensor2
    return compute(rows.addcmul, *operands, _factor(value, "value", *operands), out=out)


@public
def addcdiv(
    input: Value, tensor1: Value, tensor2: Value, *, value: Number = 1, out: Tensor | None = None
) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    operands = input, tensor1, tensor2
    return compute(rows.addcdiv, *operands, _factor(value, "value", *operands), out=out)


class Methods:
    __slots__ = ()

    add = add
    __iadd__ = in_place(rows.add)
    __add__ = operator(rows.add)
    __radd__ = operator(rows.add, reflected=True)

    sub = sub
    __isub__ = in_place(rows.sub)
    __sub__ = operator(rows.sub)
    __rsub__ = operator(rows.sub, reflected=True)

    mul = mul
    mul_ = __imul__ = in_place(rows.mul)
    __mul__ = operator(rows.mul)
    __rmul__ = operator(rows.mul, reflected=True)

    div = div
    __itruediv__ = in_place(rows.div)
    __truediv__ = operator(rows.div)
    __rtruediv__ = __rdiv__ = operator(rows.div, reflected=True)

    floor_divide = floor_divide
    floor_divide_ = __ifloordiv__ = in_place(rows.floor_divide)
    __floordiv__ = operator(rows.floor_divide)
    __rfloordiv__ = operator(rows.floor_divide, reflected=True)

    remainder = remainder
    remainder_ = __imod__ = in_place(rows.remainder)
    __mod__ = operator(rows.remainder)
    __rmod__ = operator(rows.remainder, reflected=True)

    pow = pow
    pow_ = __ipow__ = in_place(rows.pow_)
    __pow__ = operator(rows.pow_)
    __rpow__ = operator(rows.pow_, reflected=True)

    bitwise_and = bitwise_and
    bitwise_and_ = __iand__ = in_place(rows.bitwise_and)
    __and__ = operator(rows.bitwise_and)
    __rand__ = operator(rows.bitwise_and, reflected=True)

    bitwise_or = bitwise_or
    bitwise_or_ = __ior__ = in_place(rows.bitwise_or)
    __or__ = operator(rows.bitwise_or)
    __ror__ = operator(rows.bitwise_or, reflected=True)

    bitwise_xor = bitwise_xor
    bitwise_xor_ = __ixor__ = in_place(rows.bitwise_xor)
    __xor__ = operator(rows.bitwise_xor)
    __rxor__ = operator(rows.bitwise_xor, reflected=True)

    bitwise_left_shift = bitwise_left_shift
    bitwise_left_shift_ = __ilshift__ = in_place(rows.bitwise_left_shift)
    __lshift__ = operator(rows.bitwise_left_shift)
    __rlshift__ = operator(rows.bitwise_left_shift, reflected=True)

    bitwise_right_shift = bitwise_right_shift
    bitwise_right_shift_ = __irshift__ = in_place(rows.bitwise_right_shift)
    __rshift__ = operator(rows.bitwise_right_shift)
    __rrshift__ = operator(rows.bitwise_right_shift, reflected=True)

    fmod = fmod
    fmod_ = in_place(rows.fmod)
    atan2 = atan2
    atan2_ = in_place(rows.atan2)
    hypot = hypot
    hypot_ = in_place(rows.hypot)
    copysign = copysign
    copysign_ = in_place(rows.copysign)
    logaddexp = logaddexp
    nextafter = nextafter
    nextafter_ = in_place(rows.nextafter)
    lerp = lerp
    addcmul = addcmul
    addcdiv = addcdiv

    @public
    def add_(self: Tensor, other: Value, *, alpha: Number = 1) -> Tensor:
        """`add`, in place."""
        op, rest = _sum(rows.add, self, other, alpha)
        return update(op, self, *rest)

    @public
    def sub_(self: Tensor, other: Value, *, alpha: Number = 1) -> Tensor:
        """`sub`, in place."""
        op, rest = _sum(rows.sub, self, other, alpha)
        return update(op, self, *rest)

    @public
    def div_(self: Tensor, other: Value, *, rounding_mode: Rounding = None) -> Tensor:
        """`div`, in place."""
        return update(_division(rounding_mode), self, other)

    @public
    def lerp_(self: Tensor, end: Value, weight: Value) -> Tensor:
        """`lerp`, in place."""
        return update(rows.lerp, self, end, weight)

    @public
    def addcmul_(self: Tensor, tensor1: Value, tensor2: Value, *, value: Number = 1) -> Tensor:
        """`addcmul`, in place."""
        value = _factor(value, "value", self, tensor1, tensor2)
        return update(rows.addcmul, self, tensor1, tensor2, value)

    @public
    def addcdiv_(self: Tensor, tensor1: Value, tensor2: Value, *, value: Number = 1) -> Tensor:
        """`addcdiv`, in place."""
        value = _factor(value, "value", self, tensor1, tensor2)
        return update(rows.addcdiv, self, tensor1, tensor2, value)
