"""Special functions, public as `teletensor.special`. Integers are taken as float32."""

from __future__ import annotations

import math

from teletensor._base.args import as_float, as_int, public
from teletensor._core.dispatch import Value
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import delivered, in_place_form, promoted, widened
from teletensor._ops.operators import compute, unary_in_place
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import special as rows

# Those that are in the top-level namespace too.
__all__ = [
    "digamma",
    "erf",
    "erfc",
    "erfinv",
    "exp2",
    "i0",
    "igamma",
    "igammac",
    "lgamma",
    "logit",
    "mvlgamma",
    "polygamma",
    "sinc",
    "xlogy",
]

_ROOT_HALF = math.sqrt(0.5)


@public
def exp2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """2 to the power of each element."""
    return compute(rows.exp2, input, out=out)


@public
def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The error function."""
    return compute(rows.erf, input, out=out)


@public
def erfc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 - erf(input)`, which keeps its digits for a large input."""
    return compute(rows.erfc, input, out=out)


@public
def erfcx(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(input ** 2) * erfc(input)`, without overflow on the way."""
    return compute(rows.erfcx, input, out=out)


@public
def erfinv(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of `erf`."""
    return compute(rows.erfinv, input, out=out)


@public
def ndtri(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of `ndtr`."""
    return compute(rows.ndtri, input, out=out)


@public
def lgamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of the gamma function's magnitude."""
    return compute(rows.lgamma, input, out=out)


@public
def digamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The derivative of `lgamma`."""
    return compute(rows.digamma, input, out=out)


@public
def i0e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(-abs(input)) * i0(input)`, which never overflows."""
    return compute(rows.i0e, input, out=out)


@public
def i1e(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(-abs(input)) * i1(input)`, which never overflows."""
    return compute(rows.i1e, input, out=out)


@public
def scaled_modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) * modified_bessel_k0(input)`, which never underflows."""
    return compute(rows.k0e, input, out=out)


@public
def scaled_modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`exp(input) * modified_bessel_k1(input)`, which never underflows."""
    return compute(rows.k1e, input, out=out)


@public
def bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Bessel function of the first kind, of order 0."""
    return compute(rows.j0, input, out=out)


@public
def bessel_j1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Bessel function of the first kind, of order 1."""
    return compute(rows.j1, input, out=out)


@public
def bessel_y0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Bessel function of the second kind, of order 0."""
    return compute(rows.y0, input, out=out)


@public
def bessel_y1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Bessel function of the second kind, of order 1."""
    return compute(rows.y1, input, out=out)


@public
def airy_ai(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Airy function Ai."""
    return compute(rows.airy_ai, input, out=out)


@public
def zeta(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """Hurwitz's zeta function: the sum of `(k + other) ** -input` over k from 0."""
    return compute(rows.zeta, input, other, out=out)


@public
def igamma(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The regularised lower incomplete gamma function, of shape `input`, up to `other`."""
    return compute(rows.igamma, input, other, out=out)


@public
def igammac(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`1 - igamma(input, other)`, which keeps its digits for a large `other`."""
    return compute(rows.igammac, input, other, out=out)


@widened
def _growing(x: Tensor, *, scaled: Op) -> Tensor:
    half = (x.abs() / 2).exp()  # All of it would overflow before the result does.
    return compute(scaled, x) * half * half


@widened
def _decaying(x: Tensor, *, scaled: Op) -> Tensor:
    return compute(scaled, x) * (-x).exp()


@public
def i0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""
    return delivered(_growing(input, scaled=rows.i0e), out)


@public
def i1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The modified Bessel function of the first kind, of order 1."""
    return delivered(_growing(input, scaled=rows.i1e), out)


@public
def modified_bessel_k0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The modified Bessel function of the second kind, of order 0."""
    return delivered(_decaying(input, scaled=rows.k0e), out)


@public
def modified_bessel_k1(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The modified Bessel function of the second kind, of order 1."""
    return delivered(_decaying(input, scaled=rows.k1e), out)


@widened
def _sine_ratio(x: Tensor, *, factor: float) -> Tensor:
    angle = x * factor
    return (angle.sin() / angle).where(x != 0, 1).masked_fill(angle.isinf() & x.isfinite(), 0)


@public
def sinc(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sin(pi * input) / (pi * input)`, and 1 at 0."""
    return delivered(_sine_ratio(input, factor=math.pi), out)


@public
def spherical_bessel_j0(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`sin(input) / input`, which is 1 at 0 and 0 at infinity."""
    return delivered(_sine_ratio(input, factor=1.0).masked_fill_(input.isinf(), 0), out)


@widened
def _ndtr(x: Tensor) -> Tensor:
    return erfc(x * -_ROOT_HALF) * 0.5


@public
def ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The standard normal distribution's share below each element."""
    return delivered(_ndtr(input), out)


@widened
def _log_ndtr(x: Tensor) -> Tensor:
    t = x * _ROOT_HALF
    return ((erfcx(-t) / 2).log() - t * t).where(x < -1, (erfc(t) / -2).log1p())


@public
def log_ndtr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of `ndtr`, which stays finite where that would round to zero."""
    return delivered(_log_ndtr(input), out)


@widened
def _entr(x: Tensor) -> Tensor:
    return (-x * x.log()).where(x != 0, 0).masked_fill(x < 0, -math.inf)


@public
def entr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`-input * log(input)`, which is 0 at 0 and -inf below."""
    return delivered(_entr(input), out)


@widened
def _logit(x: Tensor, eps: float | None) -> Tensor:
    if eps is not None:
        x = x.clamp_max(1 - eps).masked_fill(x < eps, eps)
    return (x / (1 - x)).log()


@public
def logit(input: Tensor, eps: float | None = None, *, out: Tensor | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far inside [0, 1]."""
    margin = None if eps is None or eps < 0 else as_float(eps, "eps")
    return delivered(_logit(input, margin), out)


@widened
def _times_log(x: Tensor, y: Tensor, *, plus_one: bool) -> Tensor:
    return (x * (y.log1p() if plus_one else y.log())).masked_fill((x == 0) & (y == y), 0)


@public
def xlogy(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input * log(other)`, and 0 where `input` is, unless `other` is NaN."""
    x, y = promoted(input, other, takes=dtypes.REAL)
    return delivered(_times_log(x, y, plus_one=False), out)


@public
def xlog1py(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`xlogy` with `log1p`."""
    x, y = promoted(input, other, takes=dtypes.REAL)
    return delivered(_times_log(x, y, plus_one=True), out)


@widened
def _polygamma(x: Tensor, n: int) -> Tensor:
    if n == 1:
        return zeta(2, x)
    factor = math.factorial(n) if n <= 170 else math.inf
    if n > 3:  # The factor is then so large that `zeta` would underflow well before the result.
        x = x.double()
    return zeta(n + 1, x) * (float(factor) if n % 2 else -float(factor))


@public
def polygamma(n: int, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Derivative number `n` of `digamma`."""
    if (n := as_int(n, "n")) < 0:
        raise ValueError(f"n cannot be negative, as {n} is")
    return delivered(_polygamma(input, n) if n else digamma(input), out)


@widened
def _mvlgamma(x: Tensor, p: int) -> Tensor:
    total = x.new_full((), p * (p - 1) / 4 * math.log(math.pi))
    return sum((lgamma(x - step / 2) for step in range(p)), total)


@public
def mvlgamma(input: Tensor, p: int, *, out: Tensor | None = None) -> Tensor:
    """The logarithm of the gamma function of dimension `p`, for elements above `(p - 1) / 2`."""
    if (p := as_int(p, "p")) < 1:
        raise ValueError(f"p must be at least 1, not {p}")
    return delivered(_mvlgamma(input, p), out)


class Methods:
    __slots__ = ()

    digamma = digamma
    digamma_ = unary_in_place(rows.digamma)
    erf = erf
    erf_ = unary_in_place(rows.erf)
    erfc = erfc
    erfc_ = unary_in_place(rows.erfc)
    erfinv = erfinv
    erfinv_ = unary_in_place(rows.erfinv)
    exp2 = exp2
    exp2_ = unary_in_place(rows.exp2)
    i0 = i0
    i0_ = in_place_form(i0)
    igamma = igamma
    igamma_ = in_place_form(igamma)
    igammac = igammac
    igammac_ = in_place_form(igammac)
    lgamma = lgamma
    lgamma_ = unary_in_place(rows.lgamma)
    logit = logit
    logit_ = in_place_form(logit)
    mvlgamma = mvlgamma
    mvlgamma_ = in_place_form(mvlgamma)
    sinc = sinc
    sinc_ = in_place_form(sinc)
    xlogy = xlogy
    xlogy_ = in_place_form(xlogy)

    def polygamma(self: Tensor, n: int) -> Tensor:
        """`tt.polygamma(n, self)`."""
        return polygamma(n, self)

    polygamma_ = in_place_form(polygamma)
