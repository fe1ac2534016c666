"""Formulas for sampling by weight, on arrays or on symbols.

With replacement, a sample is the first running total above a uniform share of the last. Without,
exponential clocks race at the weights' rates, and the samples are the order of arrival.
"""

import numpy as np

from teletensor_worker.backends.base import Array


def summable(weights: Array, greatest: Array) -> Array:
    """Doubles in the same proportions, whose total is finite."""
    return weights * np.where(greatest < 2.0**960, 1.0, 2.0**-64)


def arrival(waits: Array, weights: Array) -> Array:
    """The logarithm of when each clock rings, which no weight takes out of range."""
    times: Array = np.log(waits) - np.log(weights.astype(waits.dtype, copy=False))
    return times
