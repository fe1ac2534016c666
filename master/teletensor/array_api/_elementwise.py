"""Element-wise functions. Either operand of two may be a Python number."""

from __future__ import annotations

from teletensor._base.args import public
from teletensor._core.dispatch import Value
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor_protocol import dtypes

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
]


@public
def abs(x: Tensor, /) -> Tensor:
    """The magnitude of each element."""
    return tt.abs(x)


@public
def acos(x: Tensor, /) -> Tensor:
    """The inverse cosine, in radians."""
    return tt.acos(x)


@public
def acosh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return tt.acosh(x)


@public
def add(x1: Value, x2: Value, /) -> Tensor:
    """`x1 + x2`."""
    return tt.add(x1, x2)


@public
def asin(x: Tensor, /) -> Tensor:
    """The inverse sine, in radians."""
    return tt.asin(x)


@public
def asinh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return tt.asinh(x)


@public
def atan(x: Tensor, /) -> Tensor:
    """The inverse tangent, in radians."""
    return tt.atan(x)


@public
def atan2(x1: Value, x2: Value, /) -> Tensor:
    """The angle of the point (`x2`, `x1`), in radians from -pi to pi."""
    return tt.atan2(x1, x2)


@public
def atanh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return tt.atanh(x)


@public
def bitwise_and(x1: Value, x2: Value, /) -> Tensor:
    """`x1 & x2`."""
    return tt.bitwise_and(x1, x2)


@public
def bitwise_invert(x: Tensor, /) -> Tensor:
    """`~x`."""
    return tt.bitwise_not(x)


@public
def bitwise_left_shift(x1: Value, x2: Value, /) -> Tensor:
    """`x1 << x2`."""
    return tt.bitwise_left_shift(x1, x2)


@public
def bitwise_or(x1: Value, x2: Value, /) -> Tensor:
    """`x1 | x2`."""
    return tt.bitwise_or(x1, x2)


@public
def bitwise_right_shift(x1: Value, x2: Value, /) -> Tensor:
    """`x1 >> x2`, keeping the sign."""
    return tt.bitwise_right_shift(x1, x2)


@public
def bitwise_xor(x1: Value, x2: Value, /) -> Tensor:
    """`x1 ^ x2`."""
    return tt.bitwise_xor(x1, x2)


@public
def ceil(x: Tensor, /) -> Tensor:
    """Rounds towards infinity."""
    return tt.ceil(x)


@public
def clip(x: Tensor, /, min: Value | None = None, max: Value | None = None) -> Tensor:
    """Limits each element to the bounds that are given. The result has the dtype of `x`."""
    return tt.clone(x) if min is None and max is None else tt.clamp(x, min, max).to(x.dtype)


@public
def conj(x: Tensor, /) -> Tensor:
    """The complex conjugate, as a new array even if `x` is real."""
    return tt.conj(x) if x.dtype in dtypes.COMPLEX else tt.clone(x)


@public
def copysign(x1: Value, x2: Value, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return tt.copysign(x1, x2)


@public
def cos(x: Tensor, /) -> Tensor:
    """The cosine of angles in radians."""
    return tt.cos(x)


@public
def cosh(x: Tensor, /) -> Tensor:
    """The hyperbolic cosine."""
    return tt.cosh(x)


@public
def divide(x1: Value, x2: Value, /) -> Tensor:
    """`x1 / x2`."""
    return tt.div(x1, x2)


@public
def equal(x1: Value, x2: Value, /) -> Tensor:
    """`x1 == x2`, element by element."""
    return tt.eq(x1, x2)


@public
def exp(x: Tensor, /) -> Tensor:
    """e to the power of each element."""
    return tt.exp(x)


@public
def expm1(x: Tensor, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return tt.expm1(x)


@public
def floor(x: Tensor, /) -> Tensor:
    """Rounds towards minus infinity."""
    return tt.floor(x)


@public
def floor_divide(x1: Value, x2: Value, /) -> Tensor:
    """`x1 // x2`."""
    return tt.floor_divide(x1, x2)


@public
def greater(x1: Value, x2: Value, /) -> Tensor:
    """`x1 > x2`."""
    return tt.gt(x1, x2)


@public
def greater_equal(x1: Value, x2: Value, /) -> Tensor:
    """`x1 >= x2`."""
    return tt.ge(x1, x2)


@public
def hypot(x1: Value, x2: Value, /) -> Tensor:
    """`sqrt(x1 ** 2 + x2 ** 2)`, without overflow on the way."""
    return tt.hypot(x1, x2)


@public
def imag(x: Tensor, /) -> Tensor:
    """A view of the imaginary parts of a complex array."""
    return tt.imag(x)


@public
def isfinite(x: Tensor, /) -> Tensor:
    """True where an element is neither infinite nor NaN."""
    return tt.isfinite(x)


@public
def isinf(x: Tensor, /) -> Tensor:
    """True where an element, or either part of it, is infinite."""
    return tt.isinf(x)


@public
def isnan(x: Tensor, /) -> Tensor:
    """True where an element, or either part of it, is NaN."""
    return tt.isnan(x)


@public
def less(x1: Value, x2: Value, /) -> Tensor:
    """`x1 < x2`."""
    return tt.lt(x1, x2)


@public
def less_equal(x1: Value, x2: Value, /) -> Tensor:
    """`x1 <= x2`."""
    return tt.le(x1, x2)


@public
def log(x: Tensor, /) -> Tensor:
    """The natural logarithm."""
    return tt.log(x)


@public
def log10(x: Tensor, /) -> Tensor:
    """The logarithm to base 10."""
    return tt.log10(x)


@public
def log1p(x: Tensor, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return tt.log1p(x)


@public
def log2(x: Tensor, /) -> Tensor:
    """The logarithm to base 2."""
    return tt.log2(x)


@public
def logaddexp(x1: Value, x2: Value, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return tt.logaddexp(x1, x2)


@public
def logical_and(x1: Value, x2: Value, /) -> Tensor:
    """True where both are true."""
    return tt.logical_and(x1, x2)


@public
def logical_not(x: Tensor, /) -> Tensor:
    """True where an element is false."""
    return tt.logical_not(x)


@public
def logical_or(x1: Value, x2: Value, /) -> Tensor:
    """True where either is true."""
    return tt.logical_or(x1, x2)


@public
def logical_xor(x1: Value, x2: Value, /) -> Tensor:
    """True where exactly one is true."""
    return tt.logical_xor(x1, x2)


@public
def maximum(x1: Value, x2: Value, /) -> Tensor:
    """The greater of each pair. NaN wins."""
    return tt.maximum(x1, x2)


@public
def minimum(x1: Value, x2: Value, /) -> Tensor:
    """The lesser of each pair. NaN wins."""
    return tt.minimum(x1, x2)


@public
def multiply(x1: Value, x2: Value, /) -> Tensor:
    """`x1 * x2`."""
    return tt.mul(x1, x2)


@public
def negative(x: Tensor, /) -> Tensor:
    """`-x`."""
    return tt.neg(x)


@public
def nextafter(x1: Value, x2: Value, /) -> Tensor:
    """The float next to `x1`, in the direction of `x2`."""
    return tt.nextafter(x1, x2)


@public
def not_equal(x1: Value, x2: Value, /) -> Tensor:
    """`x1 != x2`."""
    return tt.ne(x1, x2)


@public
def positive(x: Tensor, /) -> Tensor:
    """`+x`, which is a copy."""
    return tt.clone(x)


@public
def pow(x1: Value, x2: Value, /) -> Tensor:
    """`x1 ** x2`."""
    return tt.pow(x1, x2)


@public
def real(x: Tensor, /) -> Tensor:
    """A view of the real parts."""
    return tt.real(x)


@public
def reciprocal(x: Tensor, /) -> Tensor:
    """`1 / x`."""
    return tt.reciprocal(x)


@public
def remainder(x1: Value, x2: Value, /) -> Tensor:
    """`x1 % x2`, with the sign of `x2`."""
    return tt.remainder(x1, x2)


@public
def round(x: Tensor, /) -> Tensor:
    """Rounds to the nearest integer, and ties to the even one."""
    return tt.round(x)


@public
def sign(x: Tensor, /) -> Tensor:
    """`x / abs(x)`, and 0 for 0. Unlike in `tt.sign`, NaN stays NaN."""
    signs = tt.sgn(x)
    return tt.where(tt.isnan(x), x, signs) if x.dtype in dtypes.FLOATING else signs


@public
def signbit(x: Tensor, /) -> Tensor:
    """True where the sign bit is set, as it is in -0.0."""
    return tt.signbit(x)


@public
def sin(x: Tensor, /) -> Tensor:
    """The sine of angles in radians."""
    return tt.sin(x)


@public
def sinh(x: Tensor, /) -> Tensor:
    """The hyperbolic sine."""
    return tt.sinh(x)


@public
def sqrt(x: Tensor, /) -> Tensor:
    """The principal square root."""
    return tt.sqrt(x)


@public
def square(x: Tensor, /) -> Tensor:
    """`x * x`."""
    return tt.square(x)


@public
def subtract(x1: Value, x2: Value, /) -> Tensor:
    """`x1 - x2`."""
    return tt.sub(x1, x2)


@public
def tan(x: Tensor, /) -> Tensor:
    """The tangent of angles in radians."""
    return tt.tan(x)


@public
def tanh(x: Tensor, /) -> Tensor:
    """The hyperbolic tangent."""
    return tt.tanh(x)


@public
def trunc(x: Tensor, /) -> Tensor:
    """Rounds towards zero."""
    return tt.trunc(x)
