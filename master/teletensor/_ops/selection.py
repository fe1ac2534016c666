"""Medians, quantiles and modes. They rank as `sort` does, but need not sort."""

from __future__ import annotations

import math
from typing import Literal, overload

import numpy as np

from teletensor._base.args import as_bool, as_int, public
from teletensor._core.dispatch import Value, call, deliver, is_offered
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import arange, full, tensor
from teletensor._ops.indexing import with_dim
from teletensor._ops.order import Selection, searchsorted, sort, topk
from teletensor._sharded import whole_lines
from teletensor._sharded.joining import in_any_order
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.ops import selection as rows
from teletensor_protocol.ops.rules import require

__all__ = ["kthvalue", "median", "mode", "nanmedian", "nanquantile", "quantile"]

Interpolation = Literal["linear", "lower", "higher", "midpoint", "nearest"]

_MAX_ROUNDING_SHIFT = (
    2.0**-10
)  # The most, in places, that a quantile is moved to make up for its rounding.


def _lines(input: Tensor, dim: int) -> tuple[Tensor, int]:
    """A view with `dim` last."""
    input, dim = with_dim(input, dim)
    require(input.dtype, dtypes.REAL)
    if input.shape[dim] == 0:
        raise ValueError("an empty dimension has no element to pick")
    return input.movedim(dim, -1), dim


def _at_ranks(lines: Tensor, ranks: Tensor | int, *, indices: bool = True) -> list[Tensor]:
    """What `sort` would put in the places `ranks` of each line, counting from 0."""
    if isinstance(ranks, int):
        needed, ranks = ranks + 1, full((), ranks, device=lines.device)[None]
    else:
        needed = lines.shape[-1]
    ranks = ranks.expand(*lines.shape[:-1], -1)
    if is_offered(rows.kth, lines):
        return call(rows.kth, [lines, ranks], {"indices": indices})
    return [each.gather(-1, ranks) for each in topk(lines, needed, largest=False)]


def _selection(
    input: Tensor, dim: int, found: list[Tensor], keepdim: bool, out: tuple[Tensor, Tensor] | None
) -> Selection:
    """`found` has one value and one index for each line."""
    results = [each.squeeze(-1) for each in found]
    if as_bool(keepdim, "keepdim") and input.ndim:
        results = [each.unsqueeze(dim) for each in results]
    return Selection(*deliver(results, out))


@public
def kthvalue(
    input: Tensor,
    k: int,
    dim: int = -1,
    keepdim: bool = False,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Selection:
    """The element that `sort` would put in place `k` along `dim`, counting from 1."""
    lines, dim = _lines(input, dim)
    if not 1 <= (k := as_int(k, "k")) <= lines.shape[-1]:
        raise ValueError(f"k must be from 1 to {lines.shape[-1]}, the size of dim {dim}, not {k}")
    return _selection(input, dim, _at_ranks(lines, k - 1), keepdim, out)


def _numbers_in(lines: Tensor) -> Tensor:
    """How many elements of each line are not NaN."""
    return (lines == lines).count_nonzero(-1).unsqueeze(-1)


def _middle(lines: Tensor, skip_nans: bool) -> list[Tensor]:
    if skip_nans and lines.dtype in dtypes.FLOATING:
        return _at_ranks(lines, (_numbers_in(lines) - 1).clamp_min(0) // 2)
    if len(lines._data.parts) == 1 and is_offered(rows.median, lines):
        return call(rows.median, [lines], {})
    values, indices = _at_ranks(lines, (lines.shape[-1] - 1) // 2)
    if lines.dtype not in dtypes.FLOATING:
        return [values, indices]
    peak, first = lines.max(-1, keepdim=True)
    is_number = peak == peak
    return [values.where(is_number, peak), indices.where(is_number, first)]


def _median(
    input: Tensor,
    dim: int | None,
    keepdim: bool,
    out: tuple[Tensor, Tensor] | None,
    skip_nans: bool,
) -> Tensor | Selection:
    if dim is not None:
        lines, dim = _lines(input, dim)
        found = whole_lines.select(lambda band: _middle(band, skip_nans), lines, 1)
        return _selection(input, dim, found, keepdim, out)
    if out is not None or keepdim:
        raise TypeError("keepdim and out go with a dim")
    flat = in_any_order(input)
    if flat.size == 0 and flat.dtype in dtypes.FLOATING:
        return flat.mean()  # NaN
    return _middle(_lines(flat, 0)[0], skip_nans)[0].squeeze(0)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(
    input: Tensor, dim: int, keepdim: bool = False, *, out: tuple[Tensor, Tensor] | None = None
) -> Selection: ...
@public
def median(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Tensor | Selection:
    """The middle element, or the lower of two; along a `dim`, (values, indices). NaN wins."""
    return _median(input, dim, keepdim, out, skip_nans=False)


@overload
def nanmedian(input: Tensor) -> Tensor: ...
@overload
def nanmedian(
    input: Tensor, dim: int, keepdim: bool = False, *, out: tuple[Tensor, Tensor] | None = None
) -> Selection: ...
@public
def nanmedian(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Tensor | Selection:
    """The `median` of the elements that are not NaN, or NaN if there is none."""
    return _median(input, dim, keepdim, out, skip_nans=True)


def _shares(q: Value) -> HostArray:
    shares = np.asarray(q)
    if shares.dtype not in dtypes.REAL:
        raise TypeError(f"q must be real, not {shares.dtype}")
    if shares.ndim > 1:
        raise ValueError(f"q must be a number or a vector, not of shape {shares.shape}")
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"q must be from 0 to 1, not {shares}")
    return shares


def _places(shares: HostArray, last: Tensor | int, lines: Tensor) -> Tensor:
    """Where each of `shares` lies from 0 to `last`, in float64."""
    places = tensor(shares.reshape(-1), dtypes.float64, lines.device) * last
    if shares.dtype in dtypes.FLOATING and shares.dtype != dtypes.float64:
        # A float32 0.3 of 10 means place 3, and not a little more.
        rounded = places.to(shares.dtype).double()
        places = rounded.where((rounded - places).abs() < _MAX_ROUNDING_SHIFT, places)
    return places


def _interpolated(lines: Tensor, places: Tensor, how: Interpolation) -> Tensor:
    if how in ("lower", "higher", "nearest"):
        rounding = {"lower": Tensor.floor, "higher": Tensor.ceil, "nearest": Tensor.round}[how]
        return _at_ranks(lines, rounding(places).long(), indices=False)[0]
    if how not in ("linear", "midpoint"):
        raise ValueError(
            f"interpolation must be linear, lower, higher, midpoint or nearest, not {how!r}"
        )
    below = places.floor()
    halves = arange(2, device=lines.device) * (places != below).unsqueeze(-1)
    ranks = (below.long().unsqueeze(-1) + halves).flatten(-2)
    ends = _at_ranks(lines, ranks, indices=False)[0].double()
    low, high = ends[..., ::2], ends[..., 1::2]
    between = low.lerp(high, 0.5 if how == "midpoint" else places - below)
    return low.where(low == high, between).to(lines.dtype)


def _quantile(
    input: Tensor, q: Value, dim: int | None, keepdim: bool, how: Interpolation, skip_nans: bool
) -> Tensor:
    require(input._data.layout.dtype, dtypes.FLOATING)
    lines, at = _lines(in_any_order(input), 0) if dim is None else _lines(input, dim)
    shares = _shares(q)

    def of_band(band: Tensor) -> list[Tensor]:
        last = (_numbers_in(band) - 1).clamp_min(0) if skip_nans else band.shape[-1] - 1
        found = _interpolated(band, _places(shares, last, band), how)
        if not skip_nans:
            found = found.masked_fill(band.amax(-1, keepdim=True).isnan(), math.nan)
        return [found]

    ranks = shares.size * (2 if how in ("linear", "midpoint") else 1)
    found = whole_lines.select(of_band, lines, ranks)[0].movedim(-1, 0)
    if as_bool(keepdim, "keepdim") and input.ndim:
        found = found.reshape(-1, *[1] * input.ndim) if dim is None else found.unsqueeze(at + 1)
    return (found if shares.ndim else found[0]).contiguous()


@public
def quantile(
    input: Tensor,
    q: Value,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: Interpolation = "linear",
    out: Tensor | None = None,
) -> Tensor:
    """The value that the share `q` of the elements along `dim`, or of all, lies below. NaN wins.

    A vector `q` gives the result a new first dimension. If `q` is a tensor, the call waits for it.
    """
    return deliver([_quantile(input, q, dim, keepdim, interpolation, skip_nans=False)], out)[0]


@public
def nanquantile(
    input: Tensor,
    q: Value,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: Interpolation = "linear",
    out: Tensor | None = None,
) -> Tensor:
    """The `quantile` of the elements that are not NaN, or NaN if there is none."""
    return deliver([_quantile(input, q, dim, keepdim, interpolation, skip_nans=True)], out)[0]


@public
def mode(
    input: Tensor,
    dim: int = -1,
    keepdim: bool = False,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> Selection:
    """The least of the most frequent values along `dim`, at its last index. NaNs all differ."""
    lines, dim = _lines(input, dim)
    if is_offered(rows.mode, lines):
        return _selection(input, dim, call(rows.mode, [lines]), keepdim, out)
    values, indices = sort(lines)
    # How many equal values come before each. That first peaks at the end of the first longest run.
    repeats = arange(values.shape[-1], device=input.device) - searchsorted(values, values)
    best = (repeats * (values == values)).argmax(-1, keepdim=True)
    found = [values.gather(-1, best), indices.gather(-1, best)]
    return _selection(input, dim, found, keepdim, out)


class Methods:
    __slots__ = ()

    kthvalue = kthvalue
    median = median
    mode = mode
    nanmedian = nanmedian
    nanquantile = nanquantile
    quantile = quantile
