"""NumPy's padding and windows. They are beyond the standard, and xarray asks for them."""

import numpy as np
from numpy.typing import ArrayLike

from teletensor._base.args import Dims, Size, as_ints, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api import _quantiles, _statistical
from teletensor.array_api._axes import as_axis, rank_of
from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import resized

__all__ = ["gradient", "pad"]

_REPEATING = ("edge", "reflect", "symmetric", "wrap")
_STATISTICS = {
    "maximum": _statistical.max,
    "minimum": _statistical.min,
    "mean": _statistical.mean,
    "median": _quantiles.median,
}


_MODES = ("constant", "empty", "linear_ramp", *_REPEATING, *_STATISTICS)


def _pairs(values: ArrayLike, rank: int) -> list[list[int]]:
    """(before, after) for each axis, from any of NumPy's shorter spellings."""
    pairs: list[list[int]] = np.broadcast_to(np.asarray(values), (rank, 2)).tolist()
    return pairs


@public
def pad(
    x: Tensor,
    /,
    pad_width: ArrayLike,
    mode: str = "constant",
    *,
    constant_values: ArrayLike = 0,
    end_values: ArrayLike = 0,
    stat_length: ArrayLike | None = None,
    reflect_type: str = "even",
) -> Tensor:
    """As `np.pad`, in every mode but the odd reflections."""
    if mode not in _MODES or reflect_type != "even":
        raise ValueError(f"the mode {mode!r}, or its odd form, is not supported")
    rank, original = rank_of(x), x
    lengths = _pairs(max(x.shape, default=0) if stat_length is None else stat_length, rank)
    constants = _pairs(end_values if mode == "linear_ramp" else constant_values, rank)
    for axis, widths in enumerate(_pairs(pad_width, rank)):
        before, after = as_ints(widths, "a width")
        if min(before, after) < 0:
            raise ValueError("a width cannot be negative")
        if not before and not after:
            continue
        if mode in _REPEATING:
            sides = _repeated(x, axis, before, after, mode)
        elif mode == "linear_ramp":
            first = _ramp(x.narrow(axis, 0, 1), axis, before, constants[axis][0])
            last = _ramp(x.narrow(axis, x.shape[axis] - 1, 1), axis, after, constants[axis][1])
            sides = [first, last.flip(axis)]
        else:
            values = (
                [_statistic(x, axis, end, n, mode) for end, n in enumerate(lengths[axis])]
                if mode in _STATISTICS
                else [x.new_full(resized(x.shape, axis, 1), value) for value in constants[axis]]
            )
            shapes = (resized(x.shape, axis, width) for width in (before, after))
            sides = [value.expand(shape) for value, shape in zip(values, shapes, strict=True)]
        x = tt.cat([sides[0], x, sides[1]], axis)
    return x.clone() if x is original else x


def _repeated(x: Tensor, axis: int, before: int, after: int, mode: str) -> list[Tensor]:
    """Only the elements near the ends can be picked, so NumPy pads the indices of those."""
    size, reach = x.shape[axis], max(before, after) + 1
    ends = np.arange(size) if size <= 2 * reach else np.r_[:reach, size - reach : size]
    picks = np.pad(ends, (before, after), mode)  # type: ignore[call-overload]
    front = (slice(None),) * axis
    return [x[(*front, side)] for side in (picks[:before], picks[before + len(ends) :])]


def _ramp(edge: Tensor, axis: int, width: int, end: float) -> Tensor:
    """From `end` to one step short of the edge."""
    steps = np.arange(width).reshape(resized((1,) * edge.ndim, axis, width))
    ramp = (edge.double() - end) / max(width, 1) * steps + end
    return (ramp if edge.dtype in dtypes.INEXACT else ramp.floor()).to(edge.dtype)


def _statistic(x: Tensor, axis: int, end: int, length: int, mode: str) -> Tensor:
    length = min(length, x.shape[axis])
    part = x.narrow(axis, end * (x.shape[axis] - length), length)
    found = _STATISTICS[mode](part, axis=axis, keepdims=True)
    return (found if x.dtype in dtypes.INEXACT or found.dtype == x.dtype else found.round()).to(
        x.dtype
    )


@public
def gradient(x: Tensor, /, spacing: ArrayLike = 1.0, *, axis: int, edge_order: int = 1) -> Tensor:
    """Central differences along one axis, for a step or for the coordinates of the elements."""
    x = _statistical.averaged(x, None)
    gaps = np.unique(np.diff(spacing) if np.ndim(spacing) else spacing)
    # As in NumPy, even coordinates count as a step, so that an element's own NaN does not.
    steps = float(gaps[0]) if len(gaps) == 1 else [tt.tensor(spacing, x.dtype, x.device)]
    return tt.gradient(x, spacing=steps, dim=axis, edge_order=edge_order)[0]


@public
def sliding_window_view(x: Tensor, /, window_shape: Size, axis: Dims = None) -> Tensor:
    """Every window along each `axis`, by default along all, in new axes at the end."""
    rank = rank_of(x)
    axes = range(rank) if axis is None else as_ints(axis, "axis")
    for each, size in zip(axes, as_ints(window_shape, "a size"), strict=True):
        x = x.unfold(as_axis(each, rank), size, 1)
    return x
