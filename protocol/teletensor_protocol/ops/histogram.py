"""Ops that count elements into a vector of bins."""

import math

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require
from teletensor_protocol.ops.table import UNKNOWN, Family, Spec, row


@row(Family.HISTOGRAM)
def bincount(x: Spec, weights: Spec | None = None, *, minlength: int) -> Spec:
    require(x.dtype, dtypes.INTEGER)
    if len(x.shape) != 1:
        raise ValueError(f"the input must be a vector, not of shape {x.shape}")
    if minlength < 0:
        raise ValueError(f"minlength must not be negative, and is {minlength}")
    if weights is None:
        return Spec((UNKNOWN,), dtypes.int64)
    require(weights.dtype, dtypes.REAL, "the weights")
    if weights.shape != x.shape:
        raise ValueError(f"the weights must have shape {x.shape}, not {weights.shape}")
    return Spec((UNKNOWN,), dtypes.float32 if weights.dtype == dtypes.float32 else dtypes.float64)


@row(Family.HISTOGRAM)
def histc(x: Spec, *, bins: int, low: float, high: float) -> Spec:
    """If `low` equals `high`, the bins span the data."""
    require(x.dtype, dtypes.INTEGER + dtypes.FLOATING)
    if bins < 1:
        raise ValueError(f"bins must be positive, not {bins}")
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"min and max must be finite and in order, not {low} and {high}")
    return Spec((bins,), x.dtype)
