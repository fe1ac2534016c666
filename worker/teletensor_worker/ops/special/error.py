"""The error function and its relatives, for the CPU. All rest on one fit of `erfcx`."""

import math

import numpy as np

from teletensor_protocol.ops import special as rows
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.ops.formulas import formula
from teletensor_worker.ops.special.series import Fit, horner

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_MIDDLE = 3  # The x that the fit has in its middle.
_NEAR_ZERO = [2 / _ROOT_PI * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]


def _slow_erfcx(x: float) -> float:
    if x < 2:
        return math.exp(x * x) * math.erfc(x)
    fraction = x
    for n in range(200, 0, -1):
        fraction = x + n / 2 / fraction
    return 1 / (_ROOT_PI * fraction)


_ERFCX = Fit(lambda u: np.vectorize(_slow_erfcx)(_MIDDLE / u - _MIDDLE) / u)


def _tail(size: Array) -> Array:
    """`erfcx` from 0 up."""
    u = _MIDDLE / (_MIDDLE + size)
    return _ERFCX(u) * u


@formula(rows.erfcx, cuda="erfcx")
def erfcx(xp: Namespace, x: Array) -> Array:
    tail = _tail(xp.abs(x))
    return xp.where(x < 0, 2 * xp.exp(xp.square(x, dtype=np.float64)) - tail, tail)


@formula(rows.erfc, cuda="erfc")
def erfc(xp: Namespace, x: Array) -> Array:
    tail = xp.exp(-xp.square(x, dtype=np.float64)) * _tail(xp.abs(x))
    return xp.where(x == 0, 1, xp.where(x < 0, 2 - tail, tail))


@formula(rows.erf, cuda="erf")
def erf(xp: Namespace, x: Array) -> Array:
    size, square = xp.abs(x), x * x
    near = x * horner(_NEAR_ZERO[: 6 if x.itemsize == 4 else None], square)
    return xp.where(size < 0.5, near, xp.copysign(1 - xp.exp(-square) * _tail(size), x))


def _inverse_erfc(xp: Namespace, y: Array) -> Array:
    """For y up to 1. Newton's method cannot overshoot on the logarithm, which is concave."""
    target = xp.log(y)
    x = xp.sqrt(-target)
    for _ in range(6):
        tail = _tail(x)
        x = x + (xp.log(tail) - x * x - target) * tail * (_ROOT_PI / 2)
    return xp.where(y == 0, math.inf, x)


@formula(rows.erfinv, cuda="erfinv")
def erfinv(xp: Namespace, y: Array) -> Array:
    size = xp.abs(y).astype(np.float64)
    x = xp.where(size < 1e-9, size * (_ROOT_PI / 2), _inverse_erfc(xp, 1 - size))
    # Subtracting from 1 has dropped the last digits of a small y.
    better = x - (erf(xp, x) - size) * xp.exp(x * x) * (_ROOT_PI / 2)
    return xp.copysign(xp.where(size < 0.5, better, x), y)


@formula(rows.ndtri, cuda="normcdfinv")
def ndtri(xp: Namespace, p: Array) -> Array:
    doubled = 2 * p.astype(np.float64)
    return _ROOT_2 * xp.where(p < 0.25, -_inverse_erfc(xp, doubled), erfinv(xp, doubled - 1))
