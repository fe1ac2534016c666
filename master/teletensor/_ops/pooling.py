"""Pooling of (N, C, H, W) or (C, H, W) tensors. Sizes are ints or pairs.

The stride defaults to the kernel's size. `ceil_mode` keeps a last window that hangs over the edge.
Indices are int64 and count `h * W + w` within a plane. Backward passes are deterministic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from teletensor._base.args import Size, as_bool, as_int, as_ints, public
from teletensor._core.dispatch import Value, call
from teletensor._ops.creation import arange
from teletensor._ops.random import Generator, rand
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Attrs, Spec, pooling

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = [
    "avg_pool2d",
    "avg_pool2d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "stochastic_pool2d",
    "stochastic_pool2d_backward",
]


def _geometry(kernel: Size, stride: Size | None, ceil_mode: bool, **more: Size) -> dict[str, Any]:
    attrs: dict[str, Any] = {"ceil_mode": as_bool(ceil_mode, "ceil_mode")}
    sizes = {"kernel": kernel, "stride": kernel if stride is None else stride, **more}
    for name, size in sizes.items():
        pair = as_ints(size, name)
        if len(pair) not in (1, 2):
            raise ValueError(f"{name} must be an int or a pair, not {size}")
        attrs[name] = pair[0], pair[-1]
    return attrs


def _overridden(pooled: Tensor, shape: Shape, attrs: Attrs, divisor: int) -> Tensor:
    """Times each window's area, padding included, over `divisor`."""
    if not as_int(divisor, "divisor_override"):
        raise ValueError("divisor_override cannot be 0")
    dtype = dtypes.widen_half(pooled.dtype)
    lengths: list[Tensor] = []
    for at in (-2, -1):
        starts = arange(pooled.shape[at], dtype=dtype, device=pooled.device) * attrs["stride"][at]
        lengths.append(
            (shape[at] + 2 * attrs["padding"][at] - starts).clamp_max(attrs["kernel"][at])
        )
    return (pooled * (lengths[0].outer(lengths[1]) / divisor)).to(pooled.dtype)


def _one_or_both(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@public
def max_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, or (maxima, indices). The first maximum wins, or the last NaN."""
    attrs = _geometry(kernel_size, stride, ceil_mode, padding=padding, dilation=dilation)
    attrs["indices"] = as_bool(return_indices, "return_indices")
    return _one_or_both(call(pooling.max_pool2d, [x], attrs))


@public
def avg_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window, or its sum over `divisor_override`."""
    attrs = _geometry(kernel_size, stride, ceil_mode, padding=padding)
    attrs["count_include_pad"] = as_bool(count_include_pad, "count_include_pad")
    if divisor_override is None:
        return call(pooling.avg_pool2d, [x], attrs)[0]
    (means,) = call(pooling.avg_pool2d, [x], attrs | {"count_include_pad": True})
    return _overridden(means, x.shape, attrs, divisor_override)


@public
def stochastic_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    training: bool = True,
    uniform: Value | None = None,
    generator: Generator | None = None,
    return_indices: bool = False,
) -> Any:
    """One cell of each window, picked in proportion to its value; or (cells, indices).

    With one `u` in [0, 1) for each output, from `uniform` if given, it is the first cell in
    row-major order whose running sum reaches `u` times the window's sum. Negative cells weigh
    nothing. With `training=False` the result is the expected value, `sum(x**2) / sum(x)`.
    """
    attrs = _geometry(kernel_size, stride, ceil_mode)
    if not as_bool(training, "training"):
        if return_indices:
            raise ValueError("no cell is picked with training=False, so there are no indices")
        return call(pooling.stochastic_mean2d, [x], attrs)[0]
    if uniform is None:
        (pooled,) = pooling.stochastic_mean2d.infer([Spec.of(x._data.layout)], attrs)
        dtype = dtypes.widen_half(x.dtype)
        uniform = rand(pooled.shape, generator=generator, dtype=dtype, device=x.device)
    attrs["indices"] = as_bool(return_indices, "return_indices")
    return _one_or_both(call(pooling.stochastic_pool2d, [x, uniform], attrs))


@public
def max_pool2d_backward(
    grad: Tensor,
    indices: Tensor,
    input_shape: Sequence[int],
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Adds each gradient to the cell at its index. An index outside its window adds nothing."""
    attrs = _geometry(kernel_size, stride, ceil_mode, padding=padding, dilation=dilation)
    attrs["shape"] = as_ints(input_shape, "input_shape")
    return call(pooling.max_pool2d_backward, [grad, indices], attrs)[0]


@public
def avg_pool2d_backward(
    grad: Tensor,
    input_shape: Sequence[int],
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Spreads each gradient evenly over its window."""
    attrs = _geometry(kernel_size, stride, ceil_mode, padding=padding)
    attrs["count_include_pad"] = as_bool(count_include_pad, "count_include_pad")
    attrs["shape"] = as_ints(input_shape, "input_shape")
    if divisor_override is not None:
        pooling.avg_pool2d_backward.infer([Spec.of(grad._data.layout)], attrs)
        grad = _overridden(grad, attrs["shape"], attrs, divisor_override)
        attrs["count_include_pad"] = True
    return call(pooling.avg_pool2d_backward, [grad], attrs)[0]


@public
def stochastic_pool2d_backward(
    grad: Tensor,
    indices: Tensor,
    input_shape: Sequence[int],
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Adds each gradient, unscaled, to the cell that was picked."""
    return max_pool2d_backward(grad, indices, input_shape, kernel_size, stride, ceil_mode=ceil_mode)
