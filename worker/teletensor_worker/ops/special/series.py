"""Polynomials that stand in for functions. Their coefficients are computed, and not tabulated."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from teletensor_protocol import dtypes
from teletensor_worker.backends.base import Array

_NODES = 64
_NEGLIGIBLE = {dtypes.float32: 2e-8, dtypes.float64: 3e-16}


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """The constant term comes first."""
    total = cast(Array, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


class Fit:
    """A smooth function of size about 1 on [0, 1], as a Chebyshev series.

    `function` may be slow: it is called once, on first use, with a NumPy vector.
    """

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self._function = function

    @functools.cached_property
    def _coefficients(self) -> list[float]:
        odd = 2 * np.arange(_NODES) + 1
        # The multiples of the angles are reduced as integers, which rounds nothing.
        cosines = np.cos(np.outer(np.arange(_NODES), odd) % (4 * _NODES) * np.pi / (2 * _NODES))
        values = self._function(np.cos(odd * np.pi / (4 * _NODES)) ** 2)
        return [float(each) for each in cosines @ values * 2 / _NODES]

    def __call__(self, x: Array) -> Array:
        """Clenshaw's recurrence, with as many terms as the dtype can tell."""
        small = [abs(each) < _NEGLIGIBLE[x.dtype] for each in self._coefficients]
        count = next((n for n in range(2, _NODES - 1) if small[n] and small[n + 1]), _NODES)
        doubled, last, before = 4 * x - 2, 0.0, 0.0
        for coefficient in self._coefficients[count - 1 : 0 : -1]:
            last, before = doubled * last - before + coefficient, last
        return 0.5 * (doubled * last + self._coefficients[0]) - before
