"""Orthogonal polynomials, public in `teletensor.special`. A negative degree gives 0.

They go by their recurrences, so with a tensor of degrees a call waits to learn the highest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from teletensor._base.args import public
from teletensor._core.dispatch import Value
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import delivered, promoted, widened
from teletensor_protocol import dtypes

__all__ = [
    "chebyshev_polynomial_t",
    "chebyshev_polynomial_u",
    "chebyshev_polynomial_v",
    "chebyshev_polynomial_w",
    "hermite_polynomial_h",
    "hermite_polynomial_he",
    "laguerre_polynomial_l",
    "legendre_polynomial_p",
    "shifted_chebyshev_polynomial_t",
    "shifted_chebyshev_polynomial_u",
    "shifted_chebyshev_polynomial_v",
    "shifted_chebyshev_polynomial_w",
]

# The polynomial of degree k + 1, from x, k and those of degrees k and k - 1.
_Step: TypeAlias = Callable[[Tensor, int, Tensor, Tensor], Tensor]

_MAX_DEGREE = 10_000


def _chebyshev(x: Tensor, k: int, last: Tensor, before: Tensor) -> Tensor:
    return 2 * x * last - before


# For each family: the slope and the intercept of degree 1, and the step.
_FAMILIES: dict[str, tuple[int, int, _Step]] = {
    "t": (1, 0, _chebyshev),
    "u": (2, 0, _chebyshev),
    "v": (2, -1, _chebyshev),
    "w": (2, 1, _chebyshev),
    "h": (2, 0, lambda x, k, last, before: 2 * (x * last - k * before)),
    "he": (1, 0, lambda x, k, last, before: x * last - k * before),
    "l": (-1, 1, lambda x, k, last, before: ((2 * k + 1 - x) * last - k * before) / (k + 1)),
    "p": (1, 0, lambda x, k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1)),
}


@widened
def _by_recurrence(x: Tensor, n: Tensor, family: str, shifted: bool, highest: int) -> Tensor:
    (slope, intercept, step), degree = _FAMILIES[family], n.trunc()
    x = 2 * x.double() - 1 if shifted else x.double()
    before, last = x.new_ones(()), slope * x + intercept
    result = last.where(degree == 1, degree == 0)
    for k in range(1, highest):
        before, last = last, step(x, k, last, before)
        result = last.where(degree == k + 1, result)
    return result


def _evaluate(family: str, x: Value, n: Value, *, shifted: bool = False) -> Tensor:
    points, degrees = promoted(x, n, takes=dtypes.REAL)
    highest = n if isinstance(n, int | float) else float(degrees.amax()) if degrees.numel() else 0
    if not highest <= _MAX_DEGREE:
        raise ValueError(f"a degree must be at most {_MAX_DEGREE}, not {highest}")
    return _by_recurrence(points, degrees, family, shifted, int(max(highest, 0)))


@public
def chebyshev_polynomial_t(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """Chebyshev's polynomial of the first kind."""
    return delivered(_evaluate("t", x, n), out)


@public
def chebyshev_polynomial_u(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """Chebyshev's polynomial of the second kind."""
    return delivered(_evaluate("u", x, n), out)


@public
def chebyshev_polynomial_v(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """Chebyshev's polynomial of the third kind."""
    return delivered(_evaluate("v", x, n), out)


@public
def chebyshev_polynomial_w(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """Chebyshev's polynomial of the fourth kind."""
    return delivered(_evaluate("w", x, n), out)


@public
def shifted_chebyshev_polynomial_t(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """`chebyshev_polynomial_t` of `2 * x - 1`."""
    return delivered(_evaluate("t", x, n, shifted=True), out)


@public
def shifted_chebyshev_polynomial_u(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """`chebyshev_polynomial_u` of `2 * x - 1`."""
    return delivered(_evaluate("u", x, n, shifted=True), out)


@public
def shifted_chebyshev_polynomial_v(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """`chebyshev_polynomial_v` of `2 * x - 1`."""
    return delivered(_evaluate("v", x, n, shifted=True), out)


@public
def shifted_chebyshev_polynomial_w(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """`chebyshev_polynomial_w` of `2 * x - 1`."""
    return delivered(_evaluate("w", x, n, shifted=True), out)


@public
def hermite_polynomial_h(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """The physicists' Hermite polynomial."""
    return delivered(_evaluate("h", x, n), out)


@public
def hermite_polynomial_he(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """The probabilists' Hermite polynomial."""
    return delivered(_evaluate("he", x, n), out)


@public
def laguerre_polynomial_l(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """Laguerre's polynomial."""
    return delivered(_evaluate("l", x, n), out)


@public
def legendre_polynomial_p(x: Value, n: Value, *, out: Tensor | None = None) -> Tensor:
    """Legendre's polynomial."""
    return delivered(_evaluate("p", x, n), out)
