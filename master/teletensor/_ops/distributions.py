"""How values are distributed: over bins with any edges, and together with each other."""

from __future__ import annotations

import functools
import itertools
import math
import operator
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
from teletensor._sharded.cuts import UNSHARDED_ELEMENTS
from teletensor._sharded.joining import balanced, stretches
from teletensor_protocol import dtypes
from teletensor_protocol.ops import selection as rows
from teletensor_protocol.ops.rules import require

__all__ = ["bucketize", "corrcoef", "cov", "histogram"]

_STRETCHES = 4
_LONG_ROWS = 16  # With so many observations for each variable, the result is small beside them.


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


def _weights(weights: Tensor, name: str, x: Tensor, allowed: tuple[dtypes.DType, ...]) -> Tensor:
    count = x.shape[1]
    require(weights._data.layout.dtype, allowed, name)
    if weights.size != count or weights.ndim > 1:
        raise ValueError(f"{name} must have one weight for each of {count} observations")
    if count and float(weights.amin()) < 0:
        raise ValueError(f"{name} cannot be negative")
    weights = weights.reshape(-1)
    return (balanced(weights.to(x.device), 0) if _has_rows_apart(x) else weights).double()


def _has_long_rows(x: Tensor) -> bool:
    return len(x) * _LONG_ROWS <= x.shape[1]


def _has_rows_apart(x: Tensor) -> bool:
    """Whether it is a few long rows on several workers, so that its weights rival a shard."""
    return x.sharded_dim == 0 and _has_long_rows(x) and x.size > UNSHARDED_ELEMENTS


@composite
def _products(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of the rows' deviations, in a copy that is scaled to about 1, and each row's factor."""
    if x.dtype in dtypes.INTEGER and x.dtype.itemsize < 4:  # Sums are exact, and squares in range.
        mean = (x.sum(1, keepdim=True).double() / x.shape[1]).float()
        factors = mean.new_ones(mean.shape)
    else:
        x = x if x.dtype in dtypes.INEXACT else x.float()
        spread, mean = x.std_mean(1, keepdim=True, correction=0, dtype=dtypes.widen_half(x.dtype))
        factors = shrinkage(spread.maximum(mean.abs()))
    # In a wider dtype, a copy of all the data would be most of what a worker needs.
    is_widened = x.dtype != mean.dtype and _has_long_rows(x)
    parts = stretches(x, 1, _STRETCHES) if is_widened else [x]
    products = (_gram((part * factors).sub_(mean * factors)) for part in parts)
    return functools.reduce(operator.add, products), factors


def _gram(x: Tensor) -> Tensor:
    return x @ x.mH


def _weighted_products(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """As `_products`, for weights that add up to 1."""
    dtype = dtypes.widen_half(x.dtype) if x.dtype in dtypes.INEXACT else dtypes.float32
    real = dtypes.real_part(dtype)
    count = _STRETCHES if _has_rows_apart(x) else 1
    pairs = list(zip(x.tensor_split(count, 1), weights.tensor_split(count), strict=True))
    sums = ((part * own.to(real)).sum(1, keepdim=True, dtype=dtype) for part, own in pairs)
    mean = functools.reduce(operator.add, sums)

    def products(part: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        centred = (part * own.new_full((1,), 0.5, dtype=real)).sub_(mean * 0.5)
        centred *= own.sqrt().to(real)
        centred *= (factors := shrinkage_along(centred, (1,)))
        return _gram(centred) * 4, factors

    return functools.reduce(_joined, itertools.starmap(products, pairs))


def _joined(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Adds two sets of products, under the lesser of their factors."""
    factors = parts[0][1].minimum(parts[1][1])
    first, second = (moments * (factors / own) * (factors / own).mT for moments, own in parts)
    return first + second, factors


def _variables(input: Tensor) -> Tensor:
    require(input._data.layout.dtype, dtypes.NUMERIC)
    if input.ndim > 2:
        raise ValueError("expected at most 2 dimensions, with a variable in each row")
    return input if input.ndim == 2 else input.reshape(1, input.size)


def _scaled_covariance(
    x: Tensor, correction: float, fweights: Tensor | None, aweights: Tensor | None
) -> tuple[Tensor, Tensor]:
    count = x.shape[1]
    weights = None if fweights is None else _weights(fweights, "fweights", x, dtypes.INTEGER)
    if aweights is not None:
        aweights = _weights(aweights, "aweights", x, dtypes.FLOATING)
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
