"""The gamma function's relatives, in double precision."""

import functools
import math
import operator

import numpy as np

from teletensor_protocol.ops import special as rows
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.backends.repetition import repeat
from teletensor_worker.ops.formulas import formula
from teletensor_worker.ops.special.series import horner

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
_SHIFT = 12  # From here on the asymptotic series are exact to the last digit.
_LARGE_SHAPE = 25
_TERMS = 64
_STEPS = [(n,) for n in range(1, _SHIFT)]


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # A pole, or beyond the floats.
        return math.inf


@formula(rows.lgamma, cuda="lgamma")
def lgamma(xp: Namespace, x: Array) -> Array:
    return np.vectorize(_lgamma, [np.float64])(x)


@formula(rows.digamma)
def digamma(xp: Namespace, x: Array) -> Array:
    x = x.astype(np.float64)
    z = xp.where(x < 0, 1 - x, x)
    first = 1 / z  # A zero keeps its sign.
    steps = repeat(z, lambda total, n: [total + 1 / (z + n)], _STEPS, first)
    z = z + _SHIFT
    series = horner([0, *(b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))], 1 / (z * z))
    value = xp.log(z) - 0.5 / z - series - steps
    turn = x - xp.rint(x)
    reflected = xp.where(turn == 0, math.nan, value - math.pi / xp.tan(math.pi * turn))
    return xp.where(x < 0, reflected, value)


def _hurwitz(xp: Namespace, s: Array, q: Array, where: Array | bool = True) -> Array:
    """For q > 0: the first terms, and the rest by Euler and Maclaurin."""
    far, steps = q + _SHIFT, [(0,), *_STEPS]
    head = repeat(q, lambda total, n: [total + (q + n) ** -s], steps, 0.0, where=where)

    def add_term(rest: Array, rising: Array, n: float, factor: float) -> list[Array]:
        return [rest + rising * factor, rising * (s + (n - 1)) * (s + n) / (far * far)]

    terms = ((2 * n, b / math.factorial(2 * n)) for n, b in enumerate(_BERNOULLI, 1))
    rest = repeat(q, add_term, terms, far / (s - 1) + 0.5, s / far, where=where)
    power = far ** (1 - s)  # Where this is 0, the series has overflowed to no purpose.
    return head + xp.where(power == 0, 0, rest / far * power)


@formula(rows.zeta)
def zeta(xp: Namespace, s: Array, q: Array) -> Array:
    s, q = s.astype(np.float64), q.astype(np.float64)
    part = q - xp.floor(q)
    value = _hurwitz(xp, s, xp.where(q > 0, q, part))
    # The terms below zero are a stretch of another such series, and exist only for a whole s.
    below = _hurwitz(xp, s, 1 - part, q < 0) - _hurwitz(xp, s, 1 - q, q < 0)
    below = below * xp.where(xp.fmod(s, 2) == 0, 1.0, -1.0)
    negative = xp.where(part == 0, math.inf, xp.where(s == xp.floor(s), value + below, math.nan))
    value = xp.where(q > 0, xp.where(q == math.inf, 0, value), negative)
    return xp.where(s == 1, math.inf, xp.where(s > 1, value, math.nan))


@functools.cache
def _gauss() -> list[tuple[float, float]]:
    """Places and weights on [0, 1]."""
    places, weights = np.polynomial.legendre.leggauss(32)
    return list(zip(((places + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))


def _far_side(xp: Namespace, a: Array, x: Array, upper: Array) -> Array:
    """The integral of the gamma density from x outwards. For a large a its peak is narrow."""
    peak = a - 1
    slope, width = xp.abs(1 - peak / x), xp.sqrt(peak)
    length = xp.where(
        upper,
        xp.minimum(10 * width + 30, 70 / slope),
        -xp.minimum(xp.minimum(x, 9 * width), 40 / slope),
    )
    share = length / x

    def add_sample(total: Array, at: float, weight: float) -> list[Array]:
        return [total + weight * xp.exp(peak * xp.log1p(share * at) - length * at)]

    total = repeat(x, add_sample, _gauss(), 0.0, where=a >= _LARGE_SHAPE)
    # The density at x, by Stirling's series, in which the large terms cancel on paper.
    series = horner(
        [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)], 1 / (peak * peak)
    )
    excess = (x - peak) / peak
    growth = xp.where(excess > -0.5, xp.log1p(excess), xp.log(x / peak))
    density = xp.exp(peak * (growth - excess) - series / peak) / (width * math.sqrt(2 * math.pi))
    return total * xp.abs(length) * density


def _incomplete(xp: Namespace, a: Array, x: Array, *, of_upper: bool) -> Array:
    """Computes the smaller of the two parts, and takes it from 1 if the other is wanted."""
    a, x = a.astype(np.float64), x.astype(np.float64)
    upper = x >= xp.where(a < _LARGE_SHAPE, a + 1, a - 1)
    # A series and a continued fraction, each as a numerator and a denominator, which spares a
    # division for each term. `shrink` keeps the second pair in range.
    terms, shrink = [(n,) for n in range(_TERMS, 0, -1)], 1 / (x + _TERMS)

    def extend_series(over: Array, under: Array, n: float) -> list[Array]:
        under = under * (a + n)
        return [under + over * x, under]

    def extend_fraction(over: Array, under: Array, n: float) -> list[Array]:
        below = (x - a + (2 * n + 1)) * shrink * under + over * shrink
        return [n * (a - n) * shrink * under, below]

    is_small, divide = a < _LARGE_SHAPE, operator.truediv
    series = repeat(x, extend_series, terms, 1.0, 1.0, where=is_small & ~upper, finish=divide)
    fraction = repeat(x, extend_fraction, terms, 0.0, 1.0, where=is_small & upper, finish=divide)
    factor = xp.exp(a * xp.log(x) - x - lgamma(xp, a))
    small = factor * xp.where(upper, 1, series) / xp.where(upper, x - a + 1 + fraction, a)
    part = xp.where(is_small, small, _far_side(xp, a, x, upper))
    part = xp.where((x == 0) | (a == 0) | xp.isinf(x) | xp.isinf(a), 0, part)
    value = xp.where((upper | (a == 0)) == of_upper, part, xp.maximum(1 - part, 0))
    defined = (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < math.inf)))
    return xp.where(defined, value, math.nan)


formula(rows.igamma)(functools.partial(_incomplete, of_upper=False))
formula(rows.igammac)(functools.partial(_incomplete, of_upper=True))
