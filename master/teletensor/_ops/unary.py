"""Functions of one element. Those whose results need not be whole take integers as float32."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

import numpy as np

from teletensor._base.args import as_int, public
from teletensor._core.composite import composite
from teletensor._core.dispatch import deliver
from teletensor._ops.operators import compute, unary_in_place, update
from teletensor_protocol import dtypes
from teletensor_protocol.ops import elementwise as rows

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "bitwise_not",
    "ceil",
    "conj",
    "cos",
    "cosh",
    "exp",
    "expm1",
    "floor",
    "frac",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_not",
    "neg",
    "reciprocal",
    "round",
    "rsqrt",
    "sgn",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
]


@public
def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The negative of each element."""
    return compute(rows.neg, input, out=out)


@public
def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The magnitude of each element."""
    return compute(rows.abs_, input, out=out)


@public
def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1, as each element is negative, zero or positive. NaN gives 0."""
    return compute(rows.sign, input, out=out)


@public
def sgn(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sign`, extended to complex numbers: `input / abs(input)`, and 0 for 0."""
    return compute(rows.sgn, input, out=out)


@public
def conj(input: Tensor) -> Tensor:
    """The complex conjugate, as a copy. A real tensor is returned as it is."""
    return compute(rows.conj, input) if input._data.layout.dtype in dtypes.COMPLEX else input


@public
def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input * input`."""
    return compute(rows.square, input, out=out)


@public
def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / input`."""
    return compute(rows.reciprocal, input, out=out)


@public
def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The square root of each element."""
    return compute(rows.sqrt, input, out=out)


@public
def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / sqrt(input)`."""
    return compute(rows.rsqrt, input, out=out)


@public
def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """e to the power of each element."""
    return compute(rows.exp, input, out=out)


@public
def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
    return compute(rows.expm1, input, out=out)


@public
def log(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The natural logarithm of each element."""
    return compute(rows.log, input, out=out)


@public
def log2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 2."""
    return compute(rows.log2, input, out=out)


@public
def log10(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm to base 10."""
    return compute(rows.log10, input, out=out)


@public
def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`log(1 + input)`, accurate near 0."""
    return compute(rows.log1p, input, out=out)


@public
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return compute(rows.sigmoid, input, out=out)


@public
def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sine of angles in radians."""
    return compute(rows.sin, input, out=out)


@public
def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The cosine of angles in radians."""
    return compute(rows.cos, input, out=out)


@public
def tan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The tangent of angles in radians."""
    return compute(rows.tan, input, out=out)


@public
def asin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse sine, in radians."""
    return compute(rows.asin, input, out=out)


@public
def acos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse cosine, in radians."""
    return compute(rows.acos, input, out=out)


@public
def atan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse tangent, in radians."""
    return compute(rows.atan, input, out=out)


@public
def sinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic sine."""
    return compute(rows.sinh, input, out=out)


@public
def cosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic cosine."""
    return compute(rows.cosh, input, out=out)


@public
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent."""
    return compute(rows.tanh, input, out=out)


@public
def asinh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic sine."""
    return compute(rows.asinh, input, out=out)


@public
def acosh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic cosine."""
    return compute(rows.acosh, input, out=out)


@public
def atanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent."""
    return compute(rows.atanh, input, out=out)


@public
def ceil(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Rounds towards infinity."""
    return compute(rows.ceil, input, out=out)


@public
def floor(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Rounds towards minus infinity."""
    return compute(rows.floor, input, out=out)


@public
def trunc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Rounds towards zero."""
    return compute(rows.trunc, input, out=out)


@public
def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """Rounds to `decimals` places, or if negative to tens, hundreds and so on. Ties go to even."""
    decimals, dtype = as_int(decimals, "decimals"), input._data.layout.dtype
    if decimals == 0 or (decimals > 0 and dtype in dtypes.INTEGER):
        return compute(rows.round_, input, out=out)
    if dtype not in dtypes.FLOATING:
        raise TypeError(f"only real floats can be rounded to {decimals} places, not {dtype}")
    return deliver([_round_to_places(input, decimals)], out)[0]


@composite
def _round_to_places(x: Tensor, decimals: int) -> Tensor:
    wide = x.to(dtypes.widen_half(x.dtype))
    limits = np.finfo(wide.dtype)
    most = int(np.log10(limits.max))
    # A power of ten that the dtype cannot hold is applied as two. No float has more places.
    places = min(max(decimals, -decimals), 2 * most)
    factors = [10.0**places] if places <= most else [10.0**most, 10.0 ** (places - most)]
    there, back = (operator.mul, operator.truediv)[:: 1 if decimals > 0 else -1]
    scaled = functools.reduce(there, factors, wide)
    rounded = functools.reduce(back, factors, round(scaled))
    has_more_places = scaled.abs() < 2 / float(limits.eps)
    return compute(rows.where, has_more_places, rounded, wide).to(x.dtype)


@public
def frac(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`input - trunc(input)`."""
    return compute(rows.frac, input, out=out)


@public
def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Flips every bit; for bools, the logical not."""
    return compute(rows.bitwise_not, input, out=out)


@public
def logical_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """True where an element is zero."""
    return compute(rows.logical_not, input, out=out)


@public
def isnan(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """True where an element, or either part of it, is NaN."""
    return compute(rows.isnan, input, out=out)


@public
def isinf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """True where an element, or either part of it, is infinite."""
    return compute(rows.isinf, input, out=out)


@public
def isfinite(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """True where an element is neither infinite nor NaN."""
    return compute(rows.isfinite, input, out=out)


@public
def signbit(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """True where the sign bit is set, as it is in -0.0."""
    return compute(rows.signbit, input, out=out)


class Methods:
    __slots__ = ()

    neg = __neg__ = neg
    neg_ = unary_in_place(rows.neg)
    abs = __abs__ = abs
    abs_ = unary_in_place(rows.abs_)
    sign = sign
    sign_ = unary_in_place(rows.sign)
    sgn = sgn
    sgn_ = unary_in_place(rows.sgn)
    square = square
    square_ = unary_in_place(rows.square)
    reciprocal = reciprocal
    reciprocal_ = unary_in_place(rows.reciprocal)
    sqrt = sqrt
    sqrt_ = unary_in_place(rows.sqrt)
    rsqrt = rsqrt
    rsqrt_ = unary_in_place(rows.rsqrt)
    exp = exp
    exp_ = unary_in_place(rows.exp)
    expm1 = expm1
    expm1_ = unary_in_place(rows.expm1)
    log = log
    log_ = unary_in_place(rows.log)
    log2 = log2
    log2_ = unary_in_place(rows.log2)
    log10 = log10
    log10_ = unary_in_place(rows.log10)
    log1p = log1p
    log1p_ = unary_in_place(rows.log1p)
    sigmoid = sigmoid
    sigmoid_ = unary_in_place(rows.sigmoid)
    sin = sin
    sin_ = unary_in_place(rows.sin)
    cos = cos
    cos_ = unary_in_place(rows.cos)
    tan = tan
    tan_ = unary_in_place(rows.tan)
    asin = asin
    asin_ = unary_in_place(rows.asin)
    acos = acos
    acos_ = unary_in_place(rows.acos)
    atan = atan
    atan_ = unary_in_place(rows.atan)
    sinh = sinh
    sinh_ = unary_in_place(rows.sinh)
    cosh = cosh
    cosh_ = unary_in_place(rows.cosh)
    tanh = tanh
    tanh_ = unary_in_place(rows.tanh)
    asinh = asinh
    asinh_ = unary_in_place(rows.asinh)
    acosh = acosh
    acosh_ = unary_in_place(rows.acosh)
    atanh = atanh
    atanh_ = unary_in_place(rows.atanh)
    ceil = ceil
    ceil_ = unary_in_place(rows.ceil)
    floor = floor
    floor_ = unary_in_place(rows.floor)
    trunc = trunc
    trunc_ = unary_in_place(rows.trunc)
    frac = frac
    frac_ = unary_in_place(rows.frac)
    bitwise_not = __invert__ = bitwise_not
    bitwise_not_ = unary_in_place(rows.bitwise_not)
    logical_not = logical_not
    logical_not_ = unary_in_place(rows.logical_not)

    conj = conj
    isnan = isnan
    isinf = isinf
    isfinite = isfinite
    signbit = signbit
    round = round

    @public
    def round_(self: Tensor, *, decimals: int = 0) -> Tensor:
        """`round`, in place."""
        if as_int(decimals, "decimals"):
            return self.copy_(round(self, decimals=decimals))
        return update(rows.round_, self)

    def __pos__(self: Tensor) -> Tensor:
        return self.clone()
