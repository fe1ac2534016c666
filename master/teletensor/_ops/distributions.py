"""How values are distributed: over bins with any edges, and together with each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from teletensor._base.args import as_bool, as_float, as_int, public
from teletensor._core.composite import composite
from teletensor._core.dispatch import Value, call, deliver
from teletensor._core.fetch import fetch
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import tensor
from teletensor._ops.order import searchsorted
from teletensor._ops.ranges import shrinkage, shrinkage_along
from teletensor._ops.running import diff
from teletensor_protocol import dtypes
from teletensor_protocol.ops import selection as rows
from teletensor_protocol.ops.rules import require

__all__ = ["bucketize", "corrcoef", "cov", "histogram"]


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


@public
def bucketize(
    input: Value,
    boundaries: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """How many of the rising `boundaries` lie below each element, or with `right` not above it."""
    if len(boundaries._data.layout.shape) != 1:
        raise ValueError("the boundaries must be a vector")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right, out=out)


def _equal_bins(input: Tensor, bins: int, range: Sequence[float] | None) -> Tensor:
    if bins < 1:
        raise ValueError(f"bins must be positive, not {bins}")
    if range is None:
        low, high = map(float, fetch(input.amin(), input.amax())) if input.size else (0.0, 1.0)
    elif len(range) == 2:
        low, high = (as_float(end, "an end of the range") for end in range)
    else:
        raise ValueError(f"range must be a pair of numbers, not {range}")
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"the range must be finite and in order, not from {low} to {high}")
    if low == high:
        low, high = low - 0.5, high + 0.5
    # Rounded as PyTorch's are, since the one value of constant data lies on the middle edge. And by
    # halves, which round as the whole would, and whose difference cannot overflow.
    kind, places = dtypes.widen_half(input.dtype).type, np.arange(bins + 1)
    first, last = kind(low / 2), kind(high / 2)
    step = float((last - first) / kind(bins))
    from_first = places < (bins + 1) // 2
    edges = np.where(from_first, first + step * places, last - step * (bins - places)) * 2
    return tensor(edges, input.dtype, input.device)


@public
def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> Histogram:
    """The count or the `weight` of the elements in each bin, and the edges of the bins.

    `bins` is the rising edges, or how many equal bins span `range`. With no `range` they span the
    data, and the call waits for its ends. A bin holds its lower edge, and the last its upper too.
    """
    require(input._data.layout.dtype, dtypes.FLOATING)
    if not isinstance(bins, Tensor | np.ndarray | list | tuple):
        edges = _equal_bins(input, as_int(bins, "bins"), range)
    elif range is not None:
        raise TypeError("range goes with a number of bins, not with their edges")
    else:
        edges = tensor(bins, input.dtype, None if isinstance(bins, Tensor) else input.device)
    (totals,) = call(rows.histogram, [input, edges, *([] if weight is None else [weight])])
    if as_bool(density, "density"):
        totals = totals / totals.sum() / diff(edges.double())
    return Histogram(*deliver([totals.to(input.dtype), edges], out))


def _weights(weights: Tensor, name: str, count: int, allowed: tuple[dtypes.DType, ...]) -> Tensor:
    require(weights._data.layout.dtype, allowed, name)
    if weights.size != count or weights.ndim > 1:
        raise ValueError(f"{name} must have one weight for each of {count} observations")
    if count and float(weights.amin()) < 0:
        raise ValueError(f"{name} cannot be negative")
    return weights.reshape(-1).double()


@composite
def _products(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of the rows' deviations, in a copy that is scaled to about 1, and each row's factor."""
    x = x if x.dtype in dtypes.INEXACT else x.float()
    spread, mean = x.std_mean(1, keepdim=True, correction=0, dtype=dtypes.widen_half(x.dtype))
    factors = shrinkage(spread.maximum(mean.abs()))
    centred = (x * factors).sub_(mean * factors)
    return centred @ centred.mH, factors


def _weighted_products(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """As `_products`, for weights that add up to 1."""
    dtype = dtypes.widen_half(x.dtype) if x.dtype in dtypes.INEXACT else dtypes.float32
    real = dtypes.real_part(dtype)
    mean = (x * weights.to(real)).sum(1, keepdim=True, dtype=dtype)
    centred = (x * weights.new_full((1,), 0.5, dtype=real)).sub_(mean * 0.5)
    centred *= weights.sqrt().to(real)
    centred *= (factors := shrinkage_along(centred, (1,)))
    return centred @ centred.mH * 4, factors


def _variables(input: Tensor) -> Tensor:
    require(input._data.layout.dtype, dtypes.NUMERIC)
    if input.ndim > 2:
        raise ValueError("expected at most 2 dimensions, with a variable in each row")
    return input if input.ndim == 2 else input.reshape(1, input.size)


def _scaled_covariance(
    x: Tensor, correction: float, fweights: Tensor | None, aweights: Tensor | None
) -> tuple[Tensor, Tensor]:
    count = x.shape[1]
    weights = None if fweights is None else _weights(fweights, "fweights", count, dtypes.INTEGER)
    if aweights is not None:
        aweights = _weights(aweights, "aweights", count, dtypes.FLOATING)
        aweights = aweights * shrinkage_along(aweights, (0,))
        weights = aweights if weights is None else weights * aweights
    if weights is None:
        products, factors = _products(x)
        return products / max(count - correction, 0), factors
    total = weights.sum()
    if count and float(total) == 0:
        raise ValueError("the weights add up to zero")
    products, factors = _weighted_products(x, weights / total)
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return products / ((total - lost).clamp_min(0) / total).to(factors.dtype), factors


@composite
def _unscaled(moments: Tensor, factors: Tensor) -> Tensor:
    """In two equal steps, since the product of two factors may be out of range."""
    roots = factors.sqrt()
    step = (roots * roots.mT).reciprocal()
    return moments * step * step


def _like(result: Tensor, input: Tensor) -> Tensor:
    return result.to(input.dtype if input.dtype in dtypes.HALF else result.dtype).squeeze()


@public
def cov(
    input: Tensor,
    *,
    correction: float = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariance of each row with each row. A column is an observation.

    `fweights` says how often each was seen, and `aweights` how much it counts. The call waits to
    check those.
    """
    options = as_float(correction, "correction"), fweights, aweights
    return _like(_unscaled(*_scaled_covariance(_variables(input), *options)), input)


@public
def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation of each row with each row. A column is an observation."""
    moments, _ = _products(_variables(input))
    spreads = moments.diagonal().real.sqrt()
    result = moments / spreads.unsqueeze(1) / spreads
    for part in (result.real, result.imag) if result.is_complex() else (result,):
        part.clamp_(-1, 1)
    return _like(result, input)


class Methods:
    __slots__ = ()

    corrcoef = corrcoef
    cov = cov
    histogram = histogram
