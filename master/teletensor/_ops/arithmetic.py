"""Arithmetic. Operands broadcast, and may be tensors, numbers or arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teletensor._args import public
from teletensor._dispatch import Value, call
from teletensor._ops.operators import in_place, operator, unary_in_place
from teletensor_protocol.ops import elementwise as rows

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "div",
    "floor_divide",
    "mul",
    "neg",
    "pow",
    "remainder",
    "sqrt",
    "sub",
]


@public
def neg(input: Tensor) -> Tensor:
    """The negative of each element."""
    return call(rows.neg, [input])[0]


@public
def abs(input: Tensor) -> Tensor:
    """The magnitude of each element."""
    return call(rows.abs_, [input])[0]


@public
def sqrt(input: Tensor) -> Tensor:
    """The square root of each element."""
    return call(rows.sqrt, [input])[0]


@public
def bitwise_not(input: Tensor) -> Tensor:
    """Flips every bit; for bools, the logical not."""
    return call(rows.bitwise_not, [input])[0]


@public
def add(input: Value, other: Value) -> Tensor:
    """`input + other`."""
    return call(rows.add, [input, other])[0]


@public
def sub(input: Value, other: Value) -> Tensor:
    """`input - other`."""
    return call(rows.sub, [input, other])[0]


@public
def mul(input: Value, other: Value) -> Tensor:
    """`input * other`."""
    return call(rows.mul, [input, other])[0]


@public
def div(input: Value, other: Value) -> Tensor:
    """`input / other`. Integers are divided as float32."""
    return call(rows.div, [input, other])[0]


@public
def floor_divide(input: Value, other: Value) -> Tensor:
    """`input // other`, rounded towards minus infinity."""
    return call(rows.floor_divide, [input, other])[0]


@public
def remainder(input: Value, other: Value) -> Tensor:
    """`input % other`, with the sign of `other`."""
    return call(rows.remainder, [input, other])[0]


@public
def pow(input: Value, exponent: Value) -> Tensor:
    """`input ** exponent`."""
    return call(rows.pow_, [input, exponent])[0]


@public
def bitwise_and(input: Value, other: Value) -> Tensor:
    """`input & other`."""
    return call(rows.bitwise_and, [input, other])[0]


@public
def bitwise_or(input: Value, other: Value) -> Tensor:
    """`input | other`."""
    return call(rows.bitwise_or, [input, other])[0]


@public
def bitwise_xor(input: Value, other: Value) -> Tensor:
    """`input ^ other`."""
    return call(rows.bitwise_xor, [input, other])[0]


class Methods:
    __slots__ = ()

    neg = __neg__ = neg
    neg_ = unary_in_place(rows.neg)
    abs = __abs__ = abs
    abs_ = unary_in_place(rows.abs_)
    sqrt = sqrt
    sqrt_ = unary_in_place(rows.sqrt)
    bitwise_not = __invert__ = bitwise_not
    bitwise_not_ = unary_in_place(rows.bitwise_not)

    add = add
    add_ = __iadd__ = in_place(rows.add)
    __add__ = operator(rows.add)
    __radd__ = operator(rows.add, reflected=True)

    sub = sub
    sub_ = __isub__ = in_place(rows.sub)
    __sub__ = operator(rows.sub)
    __rsub__ = operator(rows.sub, reflected=True)

    mul = mul
    mul_ = __imul__ = in_place(rows.mul)
    __mul__ = operator(rows.mul)
    __rmul__ = operator(rows.mul, reflected=True)

    div = div
    div_ = __itruediv__ = in_place(rows.div)
    __truediv__ = operator(rows.div)
    __rtruediv__ = operator(rows.div, reflected=True)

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

    def __pos__(self: Tensor) -> Tensor:
        return self.clone()
