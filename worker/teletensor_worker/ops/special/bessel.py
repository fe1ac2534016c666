"""Bessel's and Airy's functions: power series near 0, and fits far from it.

All keep their operand's precision but Airy's, whose phase is a power that float32 would blur.
"""

import cmath
import functools
import math
from collections.abc import Callable

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.ops import special as rows
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.ops.formulas import formula
from teletensor_worker.ops.special.series import Fit, horner

# Where each kind turns from its series to its fit.
_GROWING, _DECAYING = 8, 2
_WAVING = {dtypes.float32: 2, dtypes.float64: 5}  # The further a series goes, the more it cancels.
_TERMS = 24


def _hankel(order: float, z: Array) -> Array:
    """K(z) * exp(z) * sqrt(2 z / pi), which tends to 1. At an imaginary z it gives J and Y.

    It is Hankel's integral, with a variable in which the trapezoidal rule is exact.
    """
    t = np.arange(-5, 4.5, 1 / 16)
    u = np.exp(t - np.exp(-t))
    weights = np.exp(-u) * u ** (order + 0.5) * (1 + np.exp(-t))
    return (1 + u / (2 * z[:, None])) ** (order - 0.5) @ weights / weights.sum()


@functools.cache
def _decay(order: float) -> Fit:
    return Fit(lambda u: _hankel(order, _DECAYING / u))


@functools.cache
def _wave(order: float, start: float) -> tuple[Fit, Fit]:
    return (
        Fit(lambda u: _hankel(order, -1j * start / u).real),
        Fit(lambda u: _hankel(order, -1j * start / u).imag),
    )


@functools.cache
def _growth(order: int) -> Fit:
    """I(x) * exp(-x) * sqrt(2 pi x), from its integral over a half turn."""

    def exact(u: Array) -> Array:
        x = _GROWING / u[:, None]
        span = np.minimum(math.pi, 20 / np.sqrt(x))  # Beyond this the integrand is nothing.
        angles = span * (np.arange(64) + 0.5) / 64
        values = np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.cos(order * angles)
        return (values * span * np.sqrt(2 * x / math.pi)).mean(1)

    return Fit(exact)


def _far_wave(xp: Namespace, order: float, x: Array, phase: float) -> Array:
    """The real part of Hankel's function, with `phase` for its usual one, times sqrt(pi x / 2)."""
    start = _WAVING[x.dtype]
    real, imaginary = (fit(start / x) for fit in _wave(order, start))
    turn = cmath.exp(-1j * phase)  # Taking the phase from a large x would round it.
    along, across = (
        real * turn.real - imaginary * turn.imag,
        real * turn.imag + imaginary * turn.real,
    )
    return along * xp.cos(x) - across * xp.sin(x)


def _series(order: int, x: Array, sign: int, weight: Callable[[int], float] = lambda n: 1) -> Array:
    """I(x), or J(x) if `sign` is -1, with each term weighted."""
    terms = [weight(n) / (math.factorial(n) * math.factorial(n + order)) for n in range(_TERMS)]
    return horner(terms, x * x * (sign / 4)) * (x / 2 if order else 1)


def _second_kind(xp: Namespace, order: int, x: Array, sign: int) -> Array:
    """What the series of K and of Y have in common."""

    def digammas(n: int) -> float:
        return (
            sum(1 / k for last in (n, n + order) for k in range(1, last + 1)) / 2 - np.euler_gamma
        )

    value = (xp.log(x) - math.log(2)) * _series(order, x, sign) - _series(order, x, sign, digammas)
    return value + sign / x if order else value


def _scaled_i(xp: Namespace, x: Array, *, order: int) -> Array:
    size = xp.abs(x)
    far = _growth(order)(_GROWING / size) / xp.sqrt(size) / math.sqrt(2 * math.pi)
    value = xp.where(size <= _GROWING, _series(order, size, 1) * xp.exp(-size), far)
    return xp.where(x < 0, -value, value) if order else value


def _scaled_k(xp: Namespace, x: Array, *, order: int) -> Array:
    near = _second_kind(xp, order, x, 1) * xp.exp(x) * (1 if order else -1)
    far = _decay(order)(_DECAYING / x) * xp.sqrt(math.pi / 2 / x)
    return xp.where(x == 0, math.inf, xp.where(x <= _DECAYING, near, far))


def _j(xp: Namespace, x: Array, *, order: int) -> Array:
    size = xp.abs(x)
    far = _far_wave(xp, order, size, (2 * order + 1) * math.pi / 4) * xp.sqrt(2 / math.pi / size)
    value = xp.where(size <= _WAVING[x.dtype], _series(order, size, -1), far)
    return xp.where(x < 0, -value, value) if order else value


def _y(xp: Namespace, x: Array, *, order: int) -> Array:
    near = _second_kind(xp, order, x, -1) * (2 / math.pi)
    far = _far_wave(xp, order, x, (2 * order + 3) * math.pi / 4) * xp.sqrt(2 / math.pi / x)
    return xp.where(x == 0, -math.inf, xp.where(x <= _WAVING[x.dtype], near, far))


# CUDA has J and Y too, but beyond 8 they are good only to 5e-12.
for _order, (_i, _k, _first, _second) in enumerate(
    [(rows.i0e, rows.k0e, rows.j0, rows.y0), (rows.i1e, rows.k1e, rows.j1, rows.y1)]
):
    formula(_i)(functools.partial(_scaled_i, order=_order))
    formula(_k)(functools.partial(_scaled_k, order=_order))
    formula(_first)(functools.partial(_j, order=_order))
    formula(_second)(functools.partial(_y, order=_order))


@formula(rows.airy_ai)
def airy_ai(xp: Namespace, x: Array) -> Array:
    x = x.astype(np.float64)
    root = xp.sqrt(xp.abs(x))
    z, scale = root * root * root * (2 / 3), 1 / xp.sqrt(math.pi * root)
    even, odd = (
        horner(
            [
                3 ** (-2 * n - shift) / (math.factorial(n) * math.gamma(n + shift))
                for n in range(_TERMS)
            ],
            x * x * x,
        )
        for shift in (2 / 3, 4 / 3)
    )
    near = even - x * odd
    right = xp.where(z <= _DECAYING, near, _decay(1 / 3)(_DECAYING / z) * xp.exp(-z) * scale / 2)
    wave = _far_wave(xp, 1 / 3, z, math.pi / 4) * scale
    left = xp.where(z <= _WAVING[x.dtype], near, wave)
    return xp.where(x < 0, left, right)
