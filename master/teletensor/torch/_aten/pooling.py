"""Pooling, interpolation and padding, in 1 to 3 dimensions."""

from __future__ import annotations

from typing import Final

import teletensor as tt
from teletensor._ops.padding import constant_pad_nd, pad_backward
from teletensor.nn import functional
from teletensor.nn._adaptive import adaptive_maxima, adaptive_means, adaptive_means_backward
from teletensor.nn._pooling import Maxima, Windows, maxima_backward
from teletensor.nn._resizing import Axis, resize
from teletensor.torch._rules import lowers
from teletensor_protocol.layout import Shape

Sizes = list[int]


def _windows(rank: int, *geometry: Sizes, ceil_mode: bool) -> Windows:
    kernel, stride, padding, dilation = (each[0] if len(each) == 1 else each for each in geometry)
    return Windows.of(rank, kernel, stride, padding, dilation, ceil_mode)


def _pools(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        x: tt.Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> list[tt.Tensor]:
        return _windows(rank, kernel, stride, padding, dilation, ceil_mode=ceil_mode).maxima(
            x, True
        )

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(
        grad: tt.Tensor, x: tt.Tensor, *geometry: Sizes, ceil_mode: bool, indices: tt.Tensor
    ) -> tt.Tensor:
        if rank == 3:
            return maxima_backward(grad, indices, x.shape[-rank:])
        windows = _windows(rank, *geometry[:4], ceil_mode=ceil_mode)
        return tt.max_pool2d_backward(grad, indices, x.shape, *windows)

    @lowers(f"avg_pool{rank}d")
    def avg_pool(
        x: tt.Tensor,
        *geometry: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> tt.Tensor:
        windows = _windows(rank, *geometry[:3], [1], ceil_mode=ceil_mode)
        return windows.means(x, count_include_pad, divisor_override)

    @lowers(f"avg_pool{rank}d_backward")
    def avg_pool_backward(
        grad: tt.Tensor,
        x: tt.Tensor,
        *geometry: Sizes,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> tt.Tensor:
        windows = _windows(rank, *geometry[:3], [1], ceil_mode=ceil_mode)
        return windows.means_backward(grad, x.shape, count_include_pad, divisor_override)

    @lowers(f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: tt.Tensor, counts: Sizes) -> tt.Tensor:
        return adaptive_means(x, tuple(counts))

    @lowers(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool_backward(grad: tt.Tensor, x: tt.Tensor) -> tt.Tensor:
        return adaptive_means_backward(grad, x.shape[-rank:])

    @lowers(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: tt.Tensor, counts: Sizes) -> list[tt.Tensor]:
        return adaptive_maxima(x, tuple(counts), True)

    @lowers(f"fractional_max_pool{rank}d")
    def fractional_max_pool(x: tt.Tensor, kernel: Sizes, counts: Sizes, draws: tt.Tensor) -> Maxima:
        pool = functional.fractional_max_pool2d if rank == 2 else functional.fractional_max_pool3d
        return pool(x, kernel, counts, None, True, draws)

    @lowers(f"adaptive_max_pool{rank}d_backward", f"fractional_max_pool{rank}d_backward")
    def spread_to_maxima(grad: tt.Tensor, x: tt.Tensor, *, indices: tt.Tensor) -> tt.Tensor:
        return maxima_backward(grad, indices, x.shape[-rank:])


_pools(2)
_pools(3)


def _interpolation(name: str, kind: str, *, antialias: bool = False) -> None:
    """After their sizes, the ops take `align_corners` unless they are nearest, and then factors."""

    def axes(
        sizes: Shape | Sizes, counts: Sizes, rest: tuple[float | None, ...]
    ) -> tuple[Axis, ...]:
        aligned, factors = bool(rest[: -len(counts)] == (True,)), rest[-len(counts) :]
        each = zip(sizes[2:], counts, factors, strict=True)
        return tuple(Axis(size, count, kind, f, aligned, antialias) for size, count, f in each)

    @lowers(name)
    def forward(x: tt.Tensor, counts: Sizes, *rest: float | None) -> tt.Tensor:
        return resize(x, axes(x.shape, counts, rest))

    @lowers(f"{name}_backward")
    def backward(grad: tt.Tensor, counts: Sizes, sizes: Sizes, *rest: float | None) -> tt.Tensor:
        return resize(grad, axes(sizes, counts, rest), backward=True)


def _padding(name: str, mode: str) -> None:
    @lowers(name)
    def forward(x: tt.Tensor, counts: Sizes) -> tt.Tensor:
        return functional.pad(x, counts, mode)

    @lowers(f"{name}_backward")
    def backward(grad: tt.Tensor, x: tt.Tensor, counts: Sizes) -> tt.Tensor:
        return pad_backward(grad, x.shape, counts, mode)


for _rank, _linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    _interpolation(f"upsample_nearest{_rank}d", "nearest")
    _interpolation(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
    _interpolation(f"upsample_{_linear}{_rank}d", "linear")
    _padding(f"reflection_pad{_rank}d", "reflect")
    _padding(f"replication_pad{_rank}d", "replicate")
_interpolation("upsample_bicubic2d", "cubic")
_interpolation("_upsample_bilinear2d_aa", "linear", antialias=True)
_interpolation("_upsample_bicubic2d_aa", "cubic", antialias=True)
lowers("constant_pad_nd")(constant_pad_nd)


@lowers("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def grid_sample(x: tt.Tensor, grid: tt.Tensor, mode: int, padding: int, aligned: bool) -> tt.Tensor:
    return functional.grid_sample(x, grid, _SAMPLING_MODES[mode], _PADDING_MODES[padding], aligned)


_SAMPLING_MODES: Final = ("bilinear", "nearest", "bicubic")
_PADDING_MODES: Final = ("zeros", "border", "reflection")
