"""Interpolation. Every filter works on one dimension at a time, as a few taps for each result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from teletensor._base.args import Size, as_float, public
from teletensor._core.composite import composite
from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import inexact
from teletensor._ops.creation import arange
from teletensor._ops.order import searchsorted
from teletensor.nn._spatial import is_channels_last, per_dim
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import resampling as rows

__all__ = ["interpolate", "upsample", "upsample_bilinear", "upsample_nearest"]

# For each mode: its filter, and the number of dimensions that it is for, if only one.
_MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest-exact", None),
    "area": ("area", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}
_RADII = {"linear": 1, "cubic": 2}


def cubic(distance: Tensor, sharpness: float = -0.75) -> Tensor:
    """Keys's kernel."""
    x, a = distance.abs(), sharpness
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return near.where(x < 1, far.where(x < 2, 0))


class Axis(NamedTuple):
    """How `size` elements become `length`. A user's `factor` decides the step if it is given."""

    size: int
    length: int
    filter: str
    factor: float | None = None
    align_corners: bool = False
    antialias: bool = False

    @property
    def step(self) -> float:
        if self.align_corners:
            return (self.size - 1) / (self.length - 1) if self.length > 1 else 0.0
        return 1 / self.factor if self.factor else self.size / self.length

    @property
    def is_idle(self) -> bool:
        """In PyTorch, two filters follow a factor even if it is too near 1 to change the size."""
        follows = self.filter in ("cubic", "nearest-exact") and not self.antialias
        return self.size == self.length and (self.step == 1 or not follows)

    def taps(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Places, which never fall along a row or a column, and weights: both (length, taps)."""
        wide, device = dtypes.widen_half(inexact(like.dtype)), like.device
        results = arange(self.length, device=device).unsqueeze(1)
        if self.filter == "area":
            places, inside = adaptive_windows(like, self.size, self.length)
            return places, inside.to(wide) / inside.sum(1, keepdim=True)
        if self.filter not in _RADII:
            exact = self.filter == "nearest-exact"
            step = (
                self.step
                if exact
                else {self.size: 1, 2 * self.size: 0.5}.get(self.length, self.step)
            )
            places = ((results.float() + exact / 2) * step).long().clamp_max(self.size - 1)
            return places, like.new_ones(places.shape, dtype=wide)
        stretch = max(self.step, 1) if self.antialias else 1
        radius = math.ceil(_RADII[self.filter] * stretch)
        if self.align_corners and not self.antialias:
            centres = results.to(wide) * self.step
        else:
            centres = (results.to(wide) + 0.5) * self.step - 0.5
        places = centres.floor().long() + arange(1 - radius, radius + 1, device=device)
        distances = (places - centres) / stretch
        if self.filter == "linear":
            weights = (1 - distances.abs()).clamp_min(0)
        else:
            weights = cubic(distances, -0.5 if self.antialias else -0.75)
        if self.antialias:  # Taps beyond the edge are dropped. Otherwise they repeat the edge.
            weights = weights.where((places >= 0) & (places < self.size), 0)
            weights = weights / weights.sum(1, keepdim=True)
        return places.clamp(0, self.size - 1), weights

    def transposed_taps(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The results that each element of the input goes into are neighbours too."""
        places, weights = self.taps(like)
        most = self.length if not self.step else math.ceil((places.shape[1] + 1) / self.step) + 1
        sources = arange(self.size, device=like.device).unsqueeze(1)
        first = searchsorted(places[:, -1], sources)
        results = first + arange(min(most, self.length), device=like.device)
        inside = results.clamp_max(self.length - 1)
        return results, weights[inside].where(places[inside] == sources.unsqueeze(2), 0).sum(2)


def adaptive_windows(
    like: Tensor, size: int, count: int, only: range | None = None
) -> tuple[Tensor, Tensor]:
    """The places in each of `count` windows, with the last repeated, and which are not repeats."""
    only = only or range(count)
    results = arange(only.start, only.stop, device=like.device).unsqueeze(1)
    first, last = results * size // count, ((results + 1) * size - 1) // count
    longest = -(-(size + count - math.gcd(size, count)) // count)
    places = first + arange(longest, device=like.device)
    return places.minimum(last), places <= last


@composite
def resize(x: Tensor, axes: tuple[Axis, ...], *, backward: bool = False) -> Tensor:
    """Along the last dimensions. With `backward`, `x` is the gradient of the result."""
    channels_last = x.ndim == len(axes) + 2 and is_channels_last(x)
    result = start = x.movedim(1, -1) if channels_last else x
    steps = list(enumerate(axes, x.ndim - len(axes) - channels_last))
    # A pass along the last dimension is the slowest, so it should meet the fewest elements.
    for dim, axis in steps[:: -1 if (axes[-1].length > axes[-1].size) != backward else 1]:
        if axis.is_idle:
            continue
        places, weights = (axis.transposed_taps if backward else axis.taps)(x)
        if axis.filter.startswith("nearest") and not backward:
            result = result.index_select(dim, places[:, 0])
        else:
            (result,) = call(rows.resample, [result, places, weights], {"dim": dim})
    result = result.clone() if result is start else result
    return result.movedim(-1, 1) if channels_last else result


def _targets(
    sizes: Shape, size: Size | None, scale_factor: float | Sequence[float] | None
) -> list[tuple[int, float | None]]:
    if (size is None) == (scale_factor is None):
        raise ValueError("give either size or scale_factor")
    if size is not None:
        return [(count, None) for count in per_dim(size, len(sizes), "size")]
    given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(sizes)
    if len(given) != len(sizes):
        raise ValueError(f"scale_factor must be a number or {len(sizes)} of them")
    factors = [as_float(each, "scale_factor") for each in given]
    return [(math.floor(old * factor), factor) for old, factor in zip(sizes, factors, strict=True)]


@public
def interpolate(
    input: Tensor,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the 1 to 3 dimensions after the batch and the channels.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear" or "bicubic".
    """
    sizes = input._data.layout.shape[2:]
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {tuple(_MODES)}, not {mode!r}")
    kind, rank = _MODES[mode]
    if len(sizes) not in ([rank] if rank else [1, 2, 3]):
        raise ValueError(f"mode {mode!r} takes {rank + 2 if rank else '3 to 5'} dimensions")
    if (align_corners is not None and not rank) or (antialias and rank != 2):
        raise ValueError(f"mode {mode!r} has no {'antialias' if antialias else 'align_corners'}")
    axes = tuple(
        Axis(
            old,
            count,
            kind,
            None if recompute_scale_factor or kind == "area" else factor,
            bool(align_corners),
            bool(antialias),
        )
        for old, (count, factor) in zip(sizes, _targets(sizes, size, scale_factor), strict=True)
    )
    if any(min(axis.size, axis.length) < 1 for axis in axes):
        raise ValueError(f"cannot resize {sizes} to {tuple(axis.length for axis in axes)}")
    return resize(input, axes)


upsample = interpolate


@public
def upsample_nearest(
    input: Tensor, size: Size | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """`interpolate` in mode "nearest"."""
    return interpolate(input, size, scale_factor)


@public
def upsample_bilinear(
    input: Tensor, size: Size | None = None, scale_factor: float | Sequence[float] | None = None
) -> Tensor:
    """`interpolate` in mode "bilinear", with `align_corners`."""
    return interpolate(input, size, scale_factor, "bilinear", True)
