"""Pooling in 1 to 3 dimensions. The kernels pool planes, and a volume takes two passes of them.

Indices count through the pooled dimensions of one channel, in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from teletensor._base.args import Size, as_bool, as_float, as_ints, public
from teletensor._core.composite import composite
from teletensor._core.tensor import Tensor
from teletensor._ops import pooling as planes
from teletensor._ops.composites import wide
from teletensor._ops.padding import constant_pad_nd
from teletensor.nn._spatial import has_batch, per_dim
from teletensor_protocol.layout import Shape

__all__ = [
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
]

Maxima: TypeAlias = Tensor | tuple[Tensor, Tensor]


class Windows(NamedTuple):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    @staticmethod
    def of(
        count: int,
        kernel: Size,
        stride: Size | None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
    ) -> Windows:
        """Reads a user's arguments."""
        return Windows(
            per_dim(kernel, count, "kernel_size"),
            per_dim(
                kernel if stride is None or not as_ints(stride, "stride") else stride,
                count,
                "stride",
            ),
            per_dim(padding, count, "padding"),
            per_dim(dilation, count, "dilation"),
            as_bool(ceil_mode, "ceil_mode"),
        )

    def _plane(self, *dims: int | None) -> Windows:
        """The windows along two of the dimensions. None stands for one that is left alone."""
        kernel, stride, padding, dilation = (
            tuple(neutral if dim is None else sizes[dim] for dim in dims)
            for sizes, neutral in zip(self[:4], (1, 1, 0, 1), strict=True)
        )
        return Windows(kernel, stride, padding, dilation, self.ceil_mode)

    def maxima(self, x: Tensor, indices: bool) -> list[Tensor]:
        """With their indices after them, if asked for."""
        has_batch(x, count := len(self.kernel))
        if count == 2:
            found = planes.max_pool2d(x, *self, indices)
            return list(found) if indices else [found]
        if count == 1:
            return [
                each.squeeze(-2) for each in self._plane(None, 0).maxima(x.unsqueeze(-2), indices)
            ]
        flat = self._plane(1, 2).maxima(x.flatten(0, -4), indices)
        values, *within = (each.flatten(-2).unflatten(0, x.shape[:-3]) for each in flat)
        found = self._plane(0, None).maxima(values, indices)
        if indices:
            layers = found[1] // values.shape[-1]
            found[1] = layers * math.prod(x.shape[-2:]) + within[0].gather(-2, layers)
        return [each.unflatten(-1, flat[0].shape[-2:]) for each in found]

    def means(self, x: Tensor, count_include_pad: bool, divisor: int | None = None) -> Tensor:
        has_batch(x, count := len(self.kernel))
        if count == 2:
            return planes.avg_pool2d(x, *self[:3], self.ceil_mode, count_include_pad, divisor)
        if count == 1:
            return (
                self._plane(None, 0).means(x.unsqueeze(-2), count_include_pad, divisor).squeeze(-2)
            )
        flat = self._plane(1, 2).means(x.flatten(0, -4), count_include_pad, divisor)
        layers = flat.flatten(-2).unflatten(0, x.shape[:-3])
        pooled = self._plane(0, None).means(layers, count_include_pad, divisor and 1)
        return pooled.unflatten(-1, flat.shape[-2:])

    def means_backward(
        self, grad: Tensor, shape: Shape, count_include_pad: bool, divisor: int | None = None
    ) -> Tensor:
        """The gradient of an input of `shape`, with 2 or 3 pooled dimensions."""
        if len(self.kernel) == 2:
            return planes.avg_pool2d_backward(
                grad, shape, *self[:3], self.ceil_mode, count_include_pad, divisor
            )
        merged = (*shape[:-2], math.prod(grad.shape[-2:]))
        layers = self._plane(0, None).means_backward(
            grad.flatten(-2), merged, count_include_pad, divisor and 1
        )
        flat = layers.unflatten(-1, grad.shape[-2:]).flatten(0, -4)
        spread = self._plane(1, 2).means_backward(
            flat, (len(flat), *shape[-3:]), count_include_pad, divisor
        )
        return spread.reshape(shape)


@composite
def maxima_backward(grad: Tensor, indices: Tensor, sizes: Shape) -> Tensor:
    """For any max pooling: adds each gradient to the cell at its index, among `sizes`."""
    flat = grad.flatten(-len(sizes))
    total = flat.new_zeros(*flat.shape[:-1], math.prod(sizes))
    return total.scatter_add_(-1, indices.flatten(-len(sizes)), flat).unflatten(-1, sizes)


def maxima_or_both(found: Sequence[Tensor]) -> Maxima:
    return found[0] if len(found) == 1 else (found[0], found[1])


def _unpool(windows: Windows, input: Tensor, indices: Tensor, output_size: Size | None) -> Tensor:
    has_batch(input, count := len(windows.kernel))
    if indices.shape != input.shape:
        raise ValueError("the indices must have the shape of the input")
    steps = zip(input.shape[-count:], *windows[:3], strict=True)
    sizes = tuple(
        (size - 1) * stride + kernel - 2 * padding for size, kernel, stride, padding in steps
    )
    if output_size is not None:
        given = as_ints(output_size, "output_size")[-count:]
        if len(given) < count or any(
            abs(a - b) >= s for a, b, s in zip(given, sizes, windows.stride, strict=True)
        ):
            raise ValueError(f"output_size must be less than a stride from {sizes}, not {given}")
        sizes = given
    result = input.new_zeros(*input.shape[:-count], math.prod(sizes))
    return result.scatter_(-1, indices.flatten(-count), input.flatten(-count)).unflatten(-1, sizes)


@composite
def _norms(x: Tensor, windows: Windows, p: float) -> Tensor:
    rank, area, cells = len(windows.kernel), math.prod(windows.kernel), wide(x)
    if abs(p) <= 1:  # No power is further out than its base.
        return ((windows.means(cells**p, True) * area) ** (1 / p)).to(x.dtype)
    has_batch(x, rank)
    # A window that overhangs counts as if it were full of its own cells' mean power.
    inside = windows.means(cells.new_ones(1, *x.shape[-rank:]), True, area)[0]
    for at, (kernel, stride) in enumerate(zip(windows.kernel, windows.stride, strict=True)):
        dim = x.ndim - rank + at
        if (extra := (inside.shape[at] - 1) * stride + kernel - x.shape[dim]) > 0:
            edges = (*[0, 0] * (rank - at - 1), 0, extra)
            cells = constant_pad_nd(cells, edges, 0 if p > 0 else math.inf)
    for at, (kernel, stride) in enumerate(zip(windows.kernel, windows.stride, strict=True)):
        cells = cells.unfold(x.ndim - rank + at, kernel, stride)
    dims = tuple(range(-rank, 0))
    if p % 2 == 0:
        norms = cells.norm(p, dims)
    else:  # The powers keep their signs.
        unit = cells.norm(math.copysign(math.inf, p), dims, keepdim=True)
        unit = unit.where(unit.isfinite() & (unit > 0), 1)
        norms = ((cells / unit) ** p).sum(dims) ** (1 / p) * unit.squeeze(dims)
    return (norms / inside ** (1 / p) if windows.ceil_mode else norms).to(x.dtype)


def _order(norm_type: float) -> float:
    if not 0 < abs(order := as_float(norm_type, "norm_type")) < math.inf:
        raise ValueError(f"norm_type must be finite and not 0, not {order}")
    return order


@public
def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of ([N,] C, L), or (maxima, indices)."""
    windows = Windows.of(1, kernel_size, stride, padding, dilation, ceil_mode)
    return maxima_or_both(windows.maxima(input, as_bool(return_indices, "return_indices")))


@public
def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of ([N,] C, L)."""
    windows = Windows.of(1, kernel_size, stride, padding, 1, ceil_mode)
    return windows.means(input, count_include_pad)


@public
def lp_pool1d(
    input: Tensor,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """The root of the sum of powers in each window of ([N,] C, L)."""
    windows = Windows.of(1, kernel_size, stride, ceil_mode=ceil_mode)
    return _norms(input, windows, _order(norm_type))


@public
def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Size | None = None,
) -> Tensor:
    """Puts the results of `max_pool1d` back where they were, among zeros."""
    return _unpool(Windows.of(1, kernel_size, stride, padding), input, indices, output_size)


@public
def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of ([N,] C, H, W), or (maxima, indices)."""
    windows = Windows.of(2, kernel_size, stride, padding, dilation, ceil_mode)
    return maxima_or_both(windows.maxima(input, as_bool(return_indices, "return_indices")))


@public
def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of ([N,] C, H, W)."""
    windows = Windows.of(2, kernel_size, stride, padding, 1, ceil_mode)
    return windows.means(input, count_include_pad, divisor_override)


@public
def lp_pool2d(
    input: Tensor,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """The root of the sum of powers in each window of ([N,] C, H, W)."""
    windows = Windows.of(2, kernel_size, stride, ceil_mode=ceil_mode)
    return _norms(input, windows, _order(norm_type))


@public
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Size | None = None,
) -> Tensor:
    """Puts the results of `max_pool2d` back where they were, among zeros."""
    return _unpool(Windows.of(2, kernel_size, stride, padding), input, indices, output_size)


@public
def max_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of ([N,] C, D, H, W), or (maxima, indices)."""
    windows = Windows.of(3, kernel_size, stride, padding, dilation, ceil_mode)
    return maxima_or_both(windows.maxima(input, as_bool(return_indices, "return_indices")))


@public
def avg_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of ([N,] C, D, H, W)."""
    windows = Windows.of(3, kernel_size, stride, padding, 1, ceil_mode)
    return windows.means(input, count_include_pad, divisor_override)


@public
def lp_pool3d(
    input: Tensor,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """The root of the sum of powers in each window of ([N,] C, D, H, W)."""
    windows = Windows.of(3, kernel_size, stride, ceil_mode=ceil_mode)
    return _norms(input, windows, _order(norm_type))


@public
def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Size | None = None,
) -> Tensor:
    """Puts the results of `max_pool3d` back where they were, among zeros."""
    return _unpool(Windows.of(3, kernel_size, stride, padding), input, indices, output_size)
