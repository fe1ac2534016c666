"""The gamma function's relatives, in their operands' precision."""

import functools
import math
from typing import NamedTuple

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.ops import special as rows
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.backends.repetition import only_where, repeat
from teletensor_worker.ops.formulas import formula, moderate_quotient
from teletensor_worker.ops.special.series import Fit, horner

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...


class _Effort(NamedTuple):
    """What it takes to reach a dtype's last digit."""

    shift: int  # Where the asymptotic series may start,
    bernoulli: tuple[float, ...]  # and their terms.
    large_shape: int  # From here on an incomplete gamma function is integrated,
    samples: int  # at so many places,
    decay: int  # until its density has fallen by e to this power.
    terms: int  # Of its series and its continued fraction, for smaller shapes.


_EFFORTS = {
    dtypes.float32: _Effort(4, _BERNOULLI[:4], large_shape=10, samples=14, decay=18, terms=24),
    dtypes.float64: _Effort(12, _BERNOULLI, large_shape=25, samples=32, decay=40, terms=64),
}
_OVER_FACTORIAL = Fit(lambda a: 1 / np.vectorize(math.gamma)(1 + a))


@Fit
def _log_factorial_over(a: Array) -> Array:
    """`lgamma(1 + a) / a`, by Stirling's series further up, since `1 + a` would round a small a."""
    z = _EFFORTS[dtypes.float64].shift
    step = np.log1p(a / z)
    rest = sum(
        b / (2 * n * (2 * n - 1)) * z ** (1 - 2 * n) * np.expm1((1 - 2 * n) * step)
        for n, b in enumerate(_BERNOULLI, 1)
    )
    below = sum(np.log1p(a / n) for n in range(1, z))
    return ((z - 0.5) * step + rest - below) / a + np.log(z + a) - 1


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
    effort, z = _EFFORTS[x.dtype], xp.where(x < 0, 1 - x, x)
    steps = sum((1 / (z + n) for n in range(1, effort.shift)), 1 / z)  # A zero keeps its sign.
    inverse = 1 / (z + effort.shift)
    factors = [b / (2 * n) for n, b in enumerate(effort.bernoulli, 1)]
    series = inverse * (0.5 + inverse * horner(factors, inverse * inverse))
    value = xp.log(z + effort.shift) - series - steps

    def reflection(x: Array) -> Array:
        turn = x - xp.rint(x)
        return xp.where(turn == 0, math.nan, math.pi / xp.tan(math.pi * turn))

    return xp.where(x < 0, value - only_where(x < 0, reflection, x), value)


def _countdown(start: int) -> list[tuple[int]]:
    return [(n,) for n in range(start, 0, -1)]


def _hurwitz(xp: Namespace, s: Array, q: Array) -> Array:
    """For q > 0: the first terms, and the rest by Euler and Maclaurin.

    Each is taken as a share of the first, since a power would magnify the rounding of `q + n`.
    """
    effort, unit = _EFFORTS[q.dtype], 1 / q
    inverse = 1 / (q + effort.shift)

    def add_term(rest: Array, rising: Array, n: float, factor: float) -> list[Array]:
        return [rest + rising * factor, rising * ((s + (n - 1)) * inverse) * ((s + n) * inverse)]

    terms = ((2 * n, b / math.factorial(2 * n)) for n, b in enumerate(effort.bernoulli, 1))
    rest = repeat(q, add_term, terms, 0.5, s * inverse) * unit + (1 + effort.shift * unit) / (s - 1)

    def add_share(total: Array, weight: Array, n: float) -> list[Array]:
        share = xp.exp(-s * xp.log1p(n * unit))  # Where this is 0, `rest` may have overflowed.
        return [total + xp.where(share == 0, 0, share * weight), unit]

    return (repeat(q, add_share, _countdown(effort.shift), 0.0, rest) + unit) * q ** (1 - s)


def _on_both_sides(xp: Namespace, s: Array, q: Array) -> Array:
    """The terms below zero are the difference of two more series, and exist only for a whole s."""
    sign = xp.where(xp.floor(s / 2) == s / 2, 1, -1).astype(s.dtype)
    above = xp.where(q > 0, q, q - xp.floor(q))

    def add_series(total: Array, side: float) -> list[Array]:
        counts = (q < 0) | (side == 0)
        start = xp.where(side == 0, above, xp.where(side < 0, 1, -xp.floor(-q)) - q)
        series = only_where(counts, functools.partial(_hurwitz, xp), s, start)
        return [xp.where(counts, total + series * xp.where(side == 0, 1, side * sign), total)]

    total = repeat(q, add_series, [(0,), (1,), (-1,)], 0.0)  # Those that may cancel go first.
    return xp.where((q < 0) & (s != xp.floor(s)), math.nan, total)


def _trigamma(xp: Namespace, q: Array) -> Array:
    """The commonest case, s = 2, takes no power and no logarithm."""
    effort, z = _EFFORTS[q.dtype], xp.where(q < 0, 1 - q, q)
    is_near = z < effort.shift
    inverse = 1 / xp.where(is_near, z + effort.shift, z)
    rest = inverse * (1 + inverse * (0.5 + inverse * horner(effort.bernoulli, inverse * inverse)))
    over, under = 1 + rest * xp.square(z + 1), xp.square(z + 1)  # One division serves all terms.
    for n in (*range(2, effort.shift), 0):
        square = xp.square(z + n)
        over, under = over * square + under, under * square
    value = xp.where(is_near, over / under, rest)

    def reflection(q: Array) -> Array:
        turn, count = q - xp.rint(q), np.finfo(q.dtype).precision
        sine = [(-(math.pi**2)) ** n / math.factorial(2 * n + 1) for n in range(count + 1)]
        return 1 / xp.square(turn * horner(sine, turn * turn))

    return xp.where(q < 0, only_where(q < 0, reflection, q) - value, value)


@formula(rows.zeta)
def zeta(xp: Namespace, s: Array, q: Array) -> Array:
    squares = only_where(s == 2, functools.partial(_trigamma, xp), q)
    others = only_where(s != 2, functools.partial(_on_both_sides, xp), s, q)
    value = xp.where(q == math.inf, 0, xp.where(s == 2, squares, others))
    is_pole = (q <= 0) & (q - xp.floor(q) == 0)
    return xp.where((s == 1) | ((s > 1) & is_pole), math.inf, xp.where(s > 1, value, math.nan))


@functools.cache
def _gauss(count: int) -> list[tuple[float, float]]:
    """Places and weights on [0, 1]."""
    places, weights = np.polynomial.legendre.leggauss(count)
    return list(zip(((places + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))


def _log_less_excess(xp: Namespace, ratio: Array, excess: Array) -> Array:
    """`log(ratio) - excess` for a ratio of `1 + excess`. Near 1 they cancel, so it is a series."""
    t = moderate_quotient(xp, excess, 2 + excess)
    odd = [2 / (2 * n + 3) for n in range(np.finfo(t.dtype).precision)]  # A digit each.
    near = t * (t * t * horner(odd, t * t) - excess)
    return xp.where((excess > -0.5) & (excess < 1), near, xp.log(ratio) - excess)


def _far_side(xp: Namespace, a: Array, x: Array) -> Array:
    """The integral of the gamma density from x outwards. For a large a its peak is narrow."""
    effort, peak, gap = _EFFORTS[a.dtype], a - 1, x - a + 1
    width, decay, inverse = xp.sqrt(peak), effort.decay, 1 / peak
    # The density falls as a bell near its peak, and as an exponential far from it.
    bell = math.sqrt(2 * decay) * width
    reach = xp.where(gap >= 0, bell + 0.75 * decay, xp.minimum(x, bell))
    share = xp.copysign(xp.minimum(reach / x, decay / xp.abs(gap)), gap)  # Of x.

    def add_sample(total: Array, at: float, weight: float) -> list[Array]:
        step = share * at
        return [total + weight * xp.exp(peak * _log_less_excess(xp, 1 + step, step) - gap * step)]

    total = repeat(x, add_sample, _gauss(effort.samples), 0.0)
    # The density at x, by Stirling's series, in which the large terms cancel on paper.
    factors = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(effort.bernoulli, 1)]
    series = horner(factors, inverse * inverse) * inverse
    height = xp.exp(peak * _log_less_excess(xp, x * inverse, gap * inverse) - series)
    return total * (xp.abs(share) * x * inverse * width * (2 * math.pi) ** -0.5) * height


def _near_side(xp: Namespace, a: Array, x: Array) -> Array:
    """For a small a: the part up to x, or from `a + 1` on, the part beyond it."""
    effort, upper = _EFFORTS[a.dtype], x >= a + 1
    x = xp.minimum(x, -2 * math.log(np.finfo(x.dtype).tiny))  # Beyond this nothing is left.
    # A series and a continued fraction, each as a numerator and a denominator, which spares a
    # division for each term. `shrink` keeps the second pair in range.
    terms, shrink = _countdown(effort.terms), 1 / (x + effort.terms)

    def extend_series(over: Array, under: Array, n: float) -> list[Array]:
        under = under * (a + n)
        return [under + over * x, under]

    def extend_fraction(over: Array, under: Array, n: float) -> list[Array]:
        scaled = shrink * under
        return [n * (a - n) * scaled, (x - a + (2 * n + 1)) * scaled + over * shrink]

    divide = functools.partial(moderate_quotient, xp)
    series = repeat(x, extend_series, terms, 1.0, 1.0, where=~upper, finish=divide)
    fraction = repeat(x, extend_fraction, terms, 0.0, 1.0, where=upper, finish=divide)
    # As one exponential, the factors would lose as many digits as their logarithms have.
    half, scale = xp.exp(x * -0.5), xp.where(upper, a, series) * _OVER_FACTORIAL(a - xp.floor(a))
    start = xp.where(upper, x - a + 1 + fraction, 1) * xp.maximum(a, 1)
    steps = _countdown(effort.large_shape - 2)
    divisor = repeat(x, lambda product, n: [product * xp.maximum(a - n, 1)], steps, start)
    return x**a * half * divide(scale, divisor) * half


def _beyond_a_small_shape(xp: Namespace, a: Array, x: Array) -> Array:
    """For a < 1 and x < 2. The other part is so near 1 that it has no digits left for this."""

    def add_term(total: Array, n: float, factor: Array) -> list[Array]:
        return [(total + moderate_quotient(xp, factor, a + n)) * -x]

    counts = range(2 * np.finfo(x.dtype).precision + 1, 0, -1)
    series = repeat(x, add_term, ((n, 1 / math.factorial(n)) for n in counts), 0.0)
    exponent = a * (xp.log(x) - _log_factorial_over(a))
    return -xp.expm1(exponent) - xp.exp(exponent) * a * series


def _incomplete(xp: Namespace, a: Array, x: Array, *, of_upper: bool) -> Array:
    """Computes the smaller of the two parts, and takes it from 1 if the other is wanted."""
    is_small = a < _EFFORTS[a.dtype].large_shape
    upper = xp.where(is_small, x >= a + 1, x - a + 1 >= 0)
    near = only_where(is_small, functools.partial(_near_side, xp), a, x)
    far = only_where(~is_small, functools.partial(_far_side, xp), a, x)
    is_empty = (x == 0) | (a == 0) | xp.isinf(x) | xp.isinf(a)
    part = xp.where(is_empty, 0, xp.where(is_small, near, far))
    value = xp.where((upper | (a == 0)) == of_upper, xp.minimum(part, 1), xp.maximum(1 - part, 0))
    if of_upper:
        cancels = (a < 1) & ~upper & ~is_empty
        direct = only_where(cancels, functools.partial(_beyond_a_small_shape, xp), a, x)
        value = xp.where(cancels, direct, value)
    defined = (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < math.inf)))
    return xp.where(defined, value, math.nan)


formula(rows.igamma)(functools.partial(_incomplete, of_upper=False))
formula(rows.igammac)(functools.partial(_incomplete, of_upper=True))
