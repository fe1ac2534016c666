"""Elementwise functions that are made of others. Operands broadcast."""

from __future__ import annotations

import math
from typing import NamedTuple

from teletensor._base.args import as_float, public
from teletensor._core.composite import composite
from teletensor._core.dispatch import Value, deliver
from teletensor._core.tensor import Tensor
from teletensor._ops.arithmetic import div, sub
from teletensor._ops.comparison import where
from teletensor._ops.composites import delivered, in_place_form, promoted, widened
from teletensor._ops.dtype_info import finfo
from teletensor._ops.operators import compute
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import elementwise as rows
from teletensor_protocol.ops import special
from teletensor_protocol.ops.rules import require

__all__ = [
    "angle",
    "complex",
    "conj_physical",
    "deg2rad",
    "float_power",
    "fmax",
    "fmin",
    "frexp",
    "gcd",
    "heaviside",
    "isneginf",
    "isposinf",
    "isreal",
    "lcm",
    "ldexp",
    "logaddexp2",
    "nan_to_num",
    "polar",
    "positive",
    "rad2deg",
    "relu",
    "rsub",
    "true_divide",
]


class FrexpResult(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


def _real(input: Tensor) -> Tensor:
    require(input._data.layout.dtype, dtypes.REAL)
    return input


@public
def positive(input: Tensor) -> Tensor:
    """`input` itself, unless it is bool."""
    require(input._data.layout.dtype, dtypes.NUMERIC)
    return input


@public
def relu(input: Tensor) -> Tensor:
    """`maximum(input, 0)`."""
    return compute(rows.maximum, input, 0)


@public
def rsub(input: Value, other: Value, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@public
def true_divide(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input / other`. Integers are divided as float32."""
    return div(input, other, out=out)


@public
def deg2rad(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """From degrees to radians."""
    return compute(rows.mul, _real(input), math.pi / 180, out=out)


@public
def rad2deg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """From radians to degrees."""
    return compute(rows.mul, _real(input), 180 / math.pi, out=out)


@public
def isposinf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """True where an element is +inf."""
    return compute(rows.eq, _real(input), math.inf, out=out)


@public
def isneginf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """True where an element is -inf."""
    return compute(rows.eq, _real(input), -math.inf, out=out)


@public
def isreal(input: Tensor) -> Tensor:
    """True where an element has no imaginary part."""
    return (
        input.imag == 0 if input.is_complex() else input.new_ones(input.shape, dtype=dtypes.bool_)
    )


@composite
def _replace_specials(x: Tensor, nan: float, posinf: float, neginf: float) -> Tensor:
    return x.where(x == x, nan).where(x != math.inf, posinf).where(x != -math.inf, neginf)


@public
def nan_to_num(
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Replaces NaN and the infinities: by default with 0, and the dtype's greatest and least."""
    if input.is_complex():
        parts = (nan_to_num(part, nan, posinf, neginf) for part in (input.real, input.imag))
        return complex(*parts, out=out)
    if not input.is_floating_point():
        return delivered(input.clone(), out)
    largest = finfo(input.dtype).max
    values = [
        default if given is None else as_float(given, "a replacement")
        for given, default in [(nan, 0.0), (posinf, largest), (neginf, -largest)]
    ]
    return delivered(_replace_specials(input, *values), out)


@public
def complex(real: Tensor, imag: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Complex numbers from their parts, which have one dtype: float32 or float64."""
    require(real._data.layout.dtype, (dtypes.float32, dtypes.float64))
    require(imag._data.layout.dtype, (real.dtype,), "imag")
    return delivered(_joined(real, imag), out)


@composite
def _joined(real: Tensor, imag: Tensor) -> Tensor:
    result = (real + imag).to(dtypes.promote(real.dtype, dtypes.complex64))
    result.real, result.imag = real, imag  # A product with 1j would make NaN of an infinity.
    return result


@public
def polar(abs: Tensor, angle: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Complex numbers from their magnitudes and angles."""
    return complex(abs * angle.cos(), abs * angle.sin(), out=out)


@widened
def _real_angle(x: Tensor) -> Tensor:
    return ((x < 0).to(x.dtype) * math.pi).where(x == x, x)


@public
def angle(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The argument of each element, in radians: for a real one, pi if it is negative and else 0."""
    return delivered(
        input.imag.atan2(input.real) if input.is_complex() else _real_angle(input), out
    )


@public
def conj_physical(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`conj`, which is never lazy here."""
    return delivered(input.conj(), out)


@composite
def _known_extreme(a: Tensor, b: Tensor, *, greatest: bool) -> Tensor:
    return a.where((a >= b if greatest else a <= b) | (b != b), b)


@public
def fmax(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The greater of each pair of elements. NaN loses."""
    return delivered(_known_extreme(*promoted(input, other), greatest=True), out)


@public
def fmin(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The lesser of each pair of elements. NaN loses."""
    return delivered(_known_extreme(*promoted(input, other), greatest=False), out)


@public
def heaviside(input: Value, values: Value, *, out: Tensor | None = None) -> Tensor:
    """0 below zero, 1 above it, and `values` at zero."""
    x, at_zero = promoted(input, values)
    return where(x == 0, at_zero, (x > 0).to(x.dtype), out=out)


@public
def float_power(input: Value, exponent: Value, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`, in double precision."""
    base, power = (
        x.to(dtypes.promote(x.dtype, dtypes.float64)) if isinstance(x, Tensor) else x
        for x in (input, exponent)
    )
    return compute(rows.pow_, base, power, out=out)


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """In three steps, since the power of 2 may overflow where the product does not."""
    limit = 2100 if dtypes.real_part(x.dtype) == dtypes.float64 else 300
    exponent = exponent.clamp(-limit, limit)
    third = (exponent / 3).trunc()
    return x * 2.0**third * 2.0**third * 2.0 ** (exponent - 2 * third)


@widened
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    plain = x * 2.0**exponent
    return plain if x.is_complex() else _scaled(x, exponent).where(exponent.isfinite(), plain)


@public
def ldexp(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input * 2 ** other`."""
    return delivered(_ldexp(*promoted(input, other)), out)


@composite
def _frexp(input: Tensor) -> tuple[Tensor, Tensor]:
    x = input.to(dtypes.widen_half(input.dtype))
    usual = x.isfinite() & (x != 0)
    exponent = (x.abs().log2().floor() + 1).where(usual, 0)
    size = _scaled(x, -exponent).abs()  # The logarithm may have been rounded across an integer.
    exponent = (exponent + (size >= 1) - (size < 0.5).to(x.dtype)).where(usual, 0)
    return _scaled(x, -exponent).to(input.dtype), exponent.int()


@public
def frexp(input: Tensor, *, out: tuple[Tensor, Tensor] | None = None) -> FrexpResult:
    """Mantissas of magnitude in [0.5, 1) and int32 exponents, which `ldexp` joins again."""
    require(input._data.layout.dtype, dtypes.FLOATING)
    return FrexpResult(*deliver(list(_frexp(input)), out))


@widened
def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    total = a.maximum(b) + (2.0 ** -(a - b).abs()).log1p() / math.log(2)
    return total.where(a != b, a + 1)


@public
def logaddexp2(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`log2(2 ** input + 2 ** other)`, without overflow on the way."""
    return delivered(_logaddexp2(*promoted(input, other, takes=dtypes.REAL)), out)


@public
def gcd(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The greatest common divisor of integers. That of two zeros is 0."""
    return compute(special.gcd, input, other, out=out)


@public
def lcm(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The least common multiple of integers."""
    a, b = promoted(input, other, takes=dtypes.INTEGER)
    divisor = gcd(a, b)
    return (a // divisor.where(divisor != 0, 1) * b).abs(out=out)


class Methods:
    __slots__ = ()

    angle = angle
    conj_physical = conj_physical
    conj_physical_ = in_place_form(conj_physical)
    deg2rad = deg2rad
    deg2rad_ = in_place_form(deg2rad)
    float_power = float_power
    float_power_ = in_place_form(float_power)
    fmax = fmax
    fmin = fmin
    frexp = frexp
    gcd = gcd
    gcd_ = in_place_form(gcd)
    heaviside = heaviside
    heaviside_ = in_place_form(heaviside)
    isneginf = isneginf
    isposinf = isposinf
    isreal = isreal
    lcm = lcm
    lcm_ = in_place_form(lcm)
    ldexp = ldexp
    ldexp_ = in_place_form(ldexp)
    logaddexp2 = logaddexp2
    nan_to_num = nan_to_num
    nan_to_num_ = in_place_form(nan_to_num)
    positive = positive
    rad2deg = rad2deg
    rad2deg_ = in_place_form(rad2deg)
    relu = relu
    true_divide = true_divide
    true_divide_ = in_place_form(true_divide)

    def relu_(self: Tensor) -> Tensor:
        """`relu`, in place."""
        return self.clamp_min_(0)
