"""Moving the cells of images about: to and from channels and columns, and along a grid."""

from __future__ import annotations

import itertools
from typing import Literal

from teletensor._base.args import Size, as_int, as_ints, public
from teletensor._core.composite import composite
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import wide, widened
from teletensor._ops.creation import arange
from teletensor._ops.padding import constant_pad_nd
from teletensor._ops.shaping import stack
from teletensor._ops.stacking import meshgrid
from teletensor.nn._pooling import Windows
from teletensor.nn._resizing import cubic
from teletensor.nn._spatial import has_batch, per_dim
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.convolution import convolved_shape
from teletensor_protocol.ops.rules import require

__all__ = [
    "affine_grid",
    "channel_shuffle",
    "fold",
    "grid_sample",
    "pixel_shuffle",
    "pixel_unshuffle",
    "unfold",
]


def _factor(input: Tensor, value: int, what: str) -> int:
    if input.ndim < 3 or (factor := as_int(value, what)) < 1:
        raise ValueError(f"expected at least 3 dimensions, and a positive {what}")
    return factor


@public
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """From (..., C * r * r, H, W) to (..., C, H * r, W * r)."""
    r = _factor(input, upscale_factor, "upscale_factor")
    cells = input.unflatten(-3, (input.shape[-3] // r**2, r, r)).movedim((-4, -3), (-3, -1))
    return cells.clone().flatten(-2).flatten(-3, -2)


@public
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    r = _factor(input, downscale_factor, "downscale_factor")
    cells = input.unflatten(-2, (-1, r)).unflatten(-1, (-1, r))
    return cells.movedim((-3, -1), (-4, -3)).clone().flatten(-5, -3)


@public
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleaves so many groups of channels."""
    count = _factor(input, groups, "groups")
    return input.unflatten(1, (count, -1)).transpose(1, 2).clone().flatten(1, 2)


def _met(windows: Windows, sizes: Shape) -> tuple[Shape, list[tuple[slice, ...]]]:
    """The windows' counts, and what each cell of the kernel meets of the padded image."""
    counts = convolved_shape((1, 1, *sizes), (1, 1, *windows.kernel), *windows[1:4], 1)[2:]
    steps = zip(counts, windows.kernel, windows.stride, windows.dilation, strict=True)
    axes = [
        [slice(cell * d, cell * d + (n - 1) * s + 1, s) for cell in range(k)]
        for n, k, s, d in steps
    ]
    return counts, list(itertools.product(*axes))


@composite
def _unfold(x: Tensor, windows: Windows) -> Tensor:
    (_, keys), (down, across) = _met(windows, x.shape[-2:]), windows.padding
    padded = constant_pad_nd(x, (across, across, down, down))
    return stack([padded[(..., *key)] for key in keys], -3).flatten(-2).flatten(-3, -2)


@public
def unfold(
    input: Tensor, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Tensor:
    """Each window of ([N,] C, H, W), as a column of ([N,] C * cells, windows)."""
    has_batch(input, 2)
    return _unfold(input, Windows.of(2, kernel_size, stride, padding, dilation))


@composite
def _fold(x: Tensor, windows: Windows, sizes: Shape) -> Tensor:
    (counts, keys), (down, across) = _met(windows, sizes), windows.padding
    cells = x.to(dtypes.widen_half(x.dtype)).unflatten(-2, (-1, len(keys))).unflatten(-1, counts)
    total = cells.new_zeros(*cells.shape[:-3], sizes[0] + 2 * down, sizes[1] + 2 * across)
    for key, cell in zip(keys, cells.unbind(-3), strict=True):
        total[(..., *key)].add_(cell)
    return total[..., down : down + sizes[0], across : across + sizes[1]].to(x.dtype).contiguous()


@public
def fold(
    input: Tensor,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    """Puts the columns of `unfold` back in an image, and adds them where they overlap."""
    has_batch(input, 1)
    windows = Windows.of(2, kernel_size, stride, padding, dilation)
    return _fold(input, windows, per_dim(output_size, 2, "output_size"))


def _within(places: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        places = span - ((places - low) % max(2 * span, 1) - span).abs() + low
    return places if padding_mode == "zeros" else places.clamp(0, size - 1)


def _taps(
    coordinates: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Places along one dimension, which may lie outside it, and their weights."""
    centres = (
        (coordinates + 1) / 2 * (size - 1) if align_corners else ((coordinates + 1) * size - 1) / 2
    )
    if mode == "bicubic":
        places = [centres.floor() + step for step in range(-1, 3)]
        return [
            (_within(at, size, padding_mode, align_corners), cubic(at - centres)) for at in places
        ]
    centres = _within(centres, size, padding_mode, align_corners)
    if mode == "nearest":
        return [(centres.round(), centres.new_ones(()))]
    left = centres.floor()
    return [(left, left + 1 - centres), (left + 1, centres - left)]


@widened
def _sample(x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    sizes, cells, points = x.shape[2:], x.flatten(2), grid.flatten(1, -2).unsqueeze(1)
    axes = [
        _taps(along, size, mode, padding_mode, align_corners)
        for along, size in zip(points.unbind(-1)[::-1], sizes, strict=True)
    ]
    total = x.new_zeros(())
    for corner in itertools.product(*axes):
        index, share, inside = (
            total.new_zeros((), dtype=dtypes.int64),
            x.new_ones(()),
            x.new_ones((), dtype=dtypes.bool_),
        )
        for (place, weight), size in zip(corner, sizes, strict=True):
            inside = inside & (place >= 0) & (place < size)
            index, share = index * size + place.where(inside, 0).long(), share * weight
        total = total + cells.take_along_dim(index, 2).where(inside, 0) * share
    return total.unflatten(2, grid.shape[1:-1])


@public
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Reads images or volumes at the points of `grid`, whose (x, y[, z]) run from -1 to 1."""
    require(input._data.layout.dtype, dtypes.FLOATING)
    if mode not in ("bilinear", "nearest", "bicubic")[: 3 if input.ndim == 4 else 2]:
        raise ValueError(
            f"mode must be 'bilinear', 'nearest' or for images 'bicubic', not {mode!r}"
        )
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f"padding_mode must be 'zeros', 'border' or 'reflection': {padding_mode!r}"
        )
    if not 4 <= input.ndim == grid.ndim <= 5 or (len(grid), grid.shape[-1]) != (
        len(input),
        input.ndim - 2,
    ):
        raise ValueError("expected (N, C, H, W) and a grid (N, h, w, 2), or the like for volumes")
    return _sample(input, grid, mode, padding_mode, bool(align_corners))


@public
def affine_grid(theta: Tensor, size: Size, align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that matrices (N, 2, 3) or (N, 3, 4) make of a result's `size`."""
    shape = as_ints(size, "a size")
    if len(shape) not in (4, 5) or theta.shape != (shape[0], len(shape) - 2, len(shape) - 1):
        raise ValueError(f"theta does not fit a result of shape {shape}")
    require(theta.dtype, dtypes.FLOATING)
    matrices = wide(theta)
    axes = [
        (2 * arange(n, dtype=matrices.dtype, device=theta.device) - (n - 1))
        / max(n - bool(align_corners), 1)
        for n in shape[2:]
    ]
    points = stack(meshgrid(axes)[::-1], -1).flatten(0, -2)
    moved = points @ matrices[..., :-1].mT + matrices[:, None, :, -1]
    return moved.unflatten(1, shape[2:]).to(theta.dtype)
