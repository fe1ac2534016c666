"""Pooling to a given size, with windows that follow from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from teletensor._base.args import Size, as_bool, as_float, public
from teletensor._core.composite import composite
from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import arange
from teletensor._ops.random import rand
from teletensor.nn import _cut_windows
from teletensor.nn._pooling import Maxima, Windows, maxima_or_both
from teletensor.nn._resizing import Axis, adaptive_windows, resize
from teletensor.nn._spatial import has_batch, per_dim
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import resampling
from teletensor_protocol.ops.rules import require

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
]

OutputSize: TypeAlias = int | Sequence[int | None]  # None keeps a size.


def _counts(input: Tensor, output_size: OutputSize, rank: int) -> Shape:
    has_batch(input, rank)
    require(input.dtype, dtypes.FLOATING)
    sizes = input.shape[-rank:]
    given: Size = output_size  # type: ignore[assignment]
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        given = [
            size if count is None else count for size, count in zip(sizes, output_size, strict=True)
        ]
    counts = per_dim(given, rank, "output_size")
    if min(counts) < 0 or 0 in sizes:
        raise ValueError(f"cannot pool {sizes} to {counts}")
    return counts


def _even_windows(x: Tensor, counts: Shape) -> Windows | None:
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if any(size % count for size, count in pairs):
        return None
    return Windows.of(len(counts), [size // count for size, count in pairs], None)


def _axes(sizes: Shape, counts: Shape) -> tuple[Axis, ...]:
    return tuple(Axis(size, count, "area") for size, count in zip(sizes, counts, strict=True))


def _means_of(x: Tensor, dim: int, places: Tensor, inside: Tensor) -> list[Tensor]:
    weights = inside.to(dtypes.widen_half(x.dtype)) / inside.sum(1, keepdim=True)
    return call(resampling.resample, [x, places, weights], {"dim": dim % x.ndim})


def _mean(x: Tensor, dim: int) -> list[Tensor]:
    return [x.mean(dim, keepdim=True)]


def adaptive_means(x: Tensor, counts: Shape) -> Tensor:
    if 0 in counts:
        return x.new_empty(*x.shape[: -len(counts)], *counts)
    if set(counts) == {1}:
        return x.mean(tuple(range(-len(counts), 0)), keepdim=True)
    windows = _even_windows(x, counts)
    if _cut_windows.is_needed(x, counts, are_even=windows is not None):
        return _cut_windows.pooled(x, counts, _means_of, _mean)
    return windows.means(x, True) if windows else resize(x, _axes(x.shape[-len(counts) :], counts))


def adaptive_means_backward(grad: Tensor, sizes: Shape) -> Tensor:
    """The gradient of an input whose pooled dimensions have `sizes`."""
    counts, shape = grad.shape[-len(sizes) :], (*grad.shape[: -len(sizes)], *sizes)
    if 0 in counts:
        return grad.new_zeros(shape)
    return resize(grad, _axes(sizes, counts), backward=True)


def _maxima_of(x: Tensor, dim: int, places: Tensor, _: object = None) -> list[Tensor]:
    """And their places along `dim`, which counts from the end. `places` is (..., count, taps)."""
    shape = (*places.shape[:-2], *[1] * (x.ndim + dim - places.ndim + 2), -1, *[1] * (-dim - 1))
    flat = places.reshape([math.prod(places.shape[-2:]) if n < 0 else n for n in shape])
    x, best = _maximum(x.take_along_dim(flat, dim).unflatten(dim, places.shape[-2:]), dim)
    picked = flat.unflatten(dim, places.shape[-2:]).take_along_dim(best, dim)
    return [x.squeeze(dim), picked.squeeze(dim)]


def _maximum(x: Tensor, dim: int) -> list[Tensor]:
    """The first maximum wins, or the last NaN."""
    values, first = x.max(dim, True)
    backwards = x[(..., slice(None, None, -1), *[slice(None)] * (-dim - 1))]
    return [values, first.where(values == values, x.shape[dim] - 1 - backwards.argmax(dim, True))]


def _greatest(x: Tensor, rank: int, along: Callable[[Tensor, int], list[Tensor]]) -> list[Tensor]:
    """Maxima and indices over the last `rank` dimensions, given those `along` any one of them."""
    indices, step = None, 1
    for dim in range(-1, -rank - 1, -1):
        size = x.shape[dim]
        x, picked = along(x, dim)
        indices = picked if indices is None else indices.gather(dim, picked) + picked * step
        step *= size
    assert indices is not None
    return [x, indices]


@composite
def adaptive_maxima(x: Tensor, counts: Shape, indices: bool) -> list[Tensor]:
    """With their indices after them, if asked for."""
    if 0 in counts:
        empty = x.new_empty(*x.shape[: -len(counts)], *counts)
        return [empty, empty.long()][: 1 + indices]
    windows = _even_windows(x, counts)
    is_cut = _cut_windows.is_needed(x, counts, are_even=windows is not None)
    if windows and not is_cut:
        return windows.maxima(x, indices)
    if is_cut and not indices:
        return [_cut_windows.pooled(x, counts, _maxima_of, _maximum)]

    def along(x: Tensor, dim: int) -> list[Tensor]:
        if is_cut:
            return _cut_windows.along(x, dim, counts[dim], _maxima_of, _maximum)
        return _maxima_of(x, dim, adaptive_windows(x, x.shape[dim], counts[dim])[0])

    x = _cut_windows.well_cut(x, len(counts)) if is_cut else x
    return _greatest(x, len(counts), along)[: 1 + indices]


def _fractional(
    rank: int,
    input: Tensor,
    kernel_size: Size,
    output_size: Size | None,
    output_ratio: float | Sequence[float] | None,
    return_indices: bool,
    samples: Tensor | None,
) -> Maxima:
    x = input if has_batch(input, rank) else input.unsqueeze(0)
    if output_size is None:
        ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * rank
        output_size = [
            int(size * as_float(ratio, "output_ratio"))
            for size, ratio in zip(x.shape[2:], ratios, strict=True)
        ]
    samples = (
        rand(*x.shape[:2], rank, dtype=x.dtype, device=x.device) if samples is None else samples
    )
    windows = []
    # PyTorch has the samples of a plane in the order (width, height).
    shifts = samples.unbind(-1)[:: -1 if rank == 2 else 1]
    for size, count, kernel, shift in zip(
        x.shape[2:],
        _counts(x, output_size, rank),
        per_dim(kernel_size, rank, "kernel_size"),
        shifts,
        strict=True,
    ):
        if min(count, kernel) < 1 or count + kernel - 1 > size:
            raise ValueError(f"{count} windows of {kernel} do not fit {size} elements")
        step, results = (size - kernel) / max(count - 1, 1), arange(count, device=x.device)
        offset = shift.unsqueeze(-1).to(dtypes.widen_half(x.dtype))
        starts = ((results + offset) * step).long() - (offset * step).long()
        starts = starts.masked_fill(results == count - 1, size - kernel)
        windows.append(starts.unsqueeze(-1) + arange(kernel, device=x.device))
    found = _greatest(x, rank, lambda x, dim: _maxima_of(x, dim, windows[dim]))
    found = found[: 1 + as_bool(return_indices, "return_indices")]
    return maxima_or_both(found if x is input else [each[0] for each in found])


@public
def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows of ([N,] C, L) that cover it in `output_size` steps."""
    return adaptive_means(input, _counts(input, output_size, 1))


@public
def adaptive_max_pool1d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """The maxima of the windows of `adaptive_avg_pool1d`, or (maxima, indices)."""
    counts = _counts(input, output_size, 1)
    return maxima_or_both(adaptive_maxima(input, counts, as_bool(return_indices, "return_indices")))


@public
def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows of ([N,] C, H, W) that cover it in `output_size` steps."""
    return adaptive_means(input, _counts(input, output_size, 2))


@public
def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """The maxima of the windows of `adaptive_avg_pool2d`, or (maxima, indices)."""
    counts = _counts(input, output_size, 2)
    return maxima_or_both(adaptive_maxima(input, counts, as_bool(return_indices, "return_indices")))


@public
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows of ([N,] C, D, H, W) that cover it in `output_size` steps."""
    return adaptive_means(input, _counts(input, output_size, 3))


@public
def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """The maxima of the windows of `adaptive_avg_pool3d`, or (maxima, indices)."""
    counts = _counts(input, output_size, 3)
    return maxima_or_both(adaptive_maxima(input, counts, as_bool(return_indices, "return_indices")))


@public
def fractional_max_pool2d(
    input: Tensor,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Maxima:
    """The maxima of windows of ([N,] C, H, W), at steps that are rounded at random."""
    return _fractional(
        2, input, kernel_size, output_size, output_ratio, return_indices, _random_samples
    )


@public
def fractional_max_pool3d(
    input: Tensor,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Maxima:
    """The maxima of windows of ([N,] C, D, H, W), at steps that are rounded at random."""
    return _fractional(
        3, input, kernel_size, output_size, output_ratio, return_indices, _random_samples
    )
