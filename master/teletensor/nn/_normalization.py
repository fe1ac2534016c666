"""Normalising layers. Statistics are taken in float32 or wider, and results are rounded once."""

from __future__ import annotations

import math

from teletensor._base.args import Size, as_bool, as_float, as_int, as_ints, public
from teletensor._core.composite import composite
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import wide, widened
from teletensor._ops.dtype_info import finfo
from teletensor._ops.padding import constant_pad_nd
from teletensor._ops.ranges import padded_root, scaled_norm
from teletensor.nn._spatial import is_channels_last
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import require

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
]


def _check(input: Tensor, shape: Shape, **parameters: Tensor | None) -> None:
    require(input._data.layout.dtype, dtypes.FLOATING)
    for name, parameter in parameters.items():
        if parameter is not None and parameter._data.layout.shape != shape:
            raise ValueError(f"{name} must have shape {shape}")


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _standardized(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """By halves, whose difference cannot overflow."""
    return (mean * -0.5).add(x, alpha=0.5) * (scale * 2)


def _trailing(input: Tensor, normalized_shape: Size, **parameters: Tensor | None) -> Shape:
    shape = as_ints(normalized_shape, "normalized_shape")
    _check(input, shape, **parameters)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"the input's shape must end in normalized_shape, {shape}")
    return shape


@composite
def _layer_norm(
    input: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    statistics: bool,
) -> list[Tensor]:
    x = wide(input)
    spread, mean = x.std_mean(tuple(range(-len(shape), 0)), keepdim=True, correction=0)
    scale = padded_root(spread, eps).reciprocal()
    result = _affine(_standardized(x, mean, scale), weight, bias, shape).to(input.dtype)
    if not input.numel():
        mean = mean.new_zeros(mean.shape)
    return [result, mean, scale] if statistics else [result]


@public
def layer_norm(
    input: Tensor,
    normalized_shape: Size,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the last dimensions a mean of 0 and a variance of 1, and then scales and shifts."""
    shape = _trailing(input, normalized_shape, weight=weight, bias=bias)
    return _layer_norm(input, shape, weight, bias, as_float(eps, "eps"), False)[0]


@public
def native_layer_norm(
    input: Tensor, normalized_shape: Size, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """`layer_norm`, the means, and the reciprocals of the standard deviations."""
    shape = _trailing(input, normalized_shape, weight=weight, bias=bias)
    return tuple(_layer_norm(input, shape, weight, bias, as_float(eps, "eps"), True))


@widened
def _rms_norm(x: Tensor, shape: Shape, eps: float, *, weight: Tensor | None) -> Tensor:
    norm, factor = scaled_norm(x, 2, tuple(range(-len(shape), 0)))
    root = norm * (1 / (factor * math.sqrt(max(math.prod(shape), 1))))
    return _affine(x * padded_root(root, eps).reciprocal(), weight, None, shape)


@public
def rms_norm(
    input: Tensor, normalized_shape: Size, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides by the root of the mean square of the last dimensions, and then scales."""
    shape = _trailing(input, normalized_shape, weight=weight)
    margin = finfo(dtypes.widen_half(input.dtype)).eps if eps is None else as_float(eps, "eps")
    return _rms_norm(input, shape, margin, weight=weight)


def _channels(input: Tensor, **parameters: Tensor | None) -> int:
    if len(input._data.layout.shape) < 2:
        raise ValueError("expected a batch and channels, so at least 2 dimensions")
    _check(input, input.shape[1:2], **parameters)
    return input.shape[1]


@composite
def _group_norm(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    batch, channels, *sizes = input.shape
    x = wide(input).reshape(batch, groups, channels // groups, math.prod(sizes))
    spread, mean = x.std_mean((2, 3), keepdim=True, correction=0)
    scale = padded_root(spread, eps).reciprocal()
    result = _affine(_standardized(x, mean, scale), weight, bias, (*x.shape[1:3], 1))
    return result.to(input.dtype).reshape(input.shape), mean[..., 0, 0], scale[..., 0, 0]


def _groups(input: Tensor, num_groups: int, **parameters: Tensor | None) -> int:
    channels, groups = _channels(input, **parameters), as_int(num_groups, "num_groups")
    if groups < 1 or channels % groups:
        raise ValueError(f"{channels} channels cannot be split into {groups} groups")
    return groups


@public
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each group of channels of each sample, and then scales and shifts each channel."""
    groups = _groups(input, num_groups, weight=weight, bias=bias)
    return _group_norm(input, groups, weight, bias, as_float(eps, "eps"))[0]


@public
def native_group_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> tuple[Tensor, ...]:
    """`group_norm`, the means, and the reciprocals of the standard deviations."""
    x = input.reshape(N, C, HxW)
    groups = _groups(x, group, weight=weight, bias=bias)
    result, mean, scale = _group_norm(x, groups, weight, bias, as_float(eps, "eps"))
    return result.reshape(input.shape), mean, scale


@composite
def _channel_norm(
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    over: str | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes statistics `over` the "batch" or each "sample", or with None uses the running ones."""
    channels_last = is_channels_last(input)
    x, channel = (wide(input.movedim(1, -1)), input.ndim - 1) if channels_last else (wide(input), 1)
    shape = (input.shape[1], *[1] * (x.ndim - channel - 1))
    if over:
        dims = [dim for dim in range(over == "sample", x.ndim) if dim != channel]
        count = math.prod(x.shape[dim] for dim in dims)
        spread, mean = x.std_mean(dims, keepdim=True, correction=0)
        scale = padded_root(spread, eps).reciprocal()
        unbiased = momentum * count / max(count - 1, 1)
        for old, new in zip(running, (mean * momentum, spread * unbiased * spread), strict=True):
            if old is not None and x.numel():
                update = new.mean(0) if over == "sample" else new
                old.copy_(wide(old) * (1 - momentum) + update.reshape(old.shape))
    else:
        mean, variance = (wide(each).reshape(shape) for each in running if each is not None)
        scale = (variance + eps).rsqrt()
    result = _affine(_standardized(x, mean, scale), weight, bias, shape).to(input.dtype)
    return result.movedim(-1, 1) if channels_last else result, mean.flatten(), scale.flatten()


def _by_channel(
    input: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    over: str | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    _channels(input, running_mean=mean, running_var=var, weight=weight, bias=bias)
    if not over and (mean is None or var is None):
        raise ValueError("running_mean and running_var are needed, unless statistics are taken")
    return _channel_norm(
        input, (mean, var), weight, bias, over, as_float(momentum, "momentum"), as_float(eps, "eps")
    )


@public
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel by the running statistics, or by the batch's, which update those."""
    over = "batch" if as_bool(training, "training") else None
    if over and input.numel() == _channels(input) > 0:
        raise ValueError("training needs more than one value for each channel")
    return _by_channel(input, running_mean, running_var, weight, bias, over, momentum, eps)[0]


@public
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """`batch_norm`; and the batch's means and reciprocal deviations, or outside training empty."""
    over = "batch" if as_bool(training, "training") else None
    result, *statistics = _by_channel(
        input, running_mean, running_var, weight, bias, over, momentum, eps
    )
    return result, *(each if over else each[:0] for each in statistics)


@public
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm`, with each sample's own statistics."""
    over = "sample" if as_bool(use_input_stats, "use_input_stats") else None
    if over and math.prod(input.shape[2:]) == 1:
        raise ValueError("a sample needs more than one value for each channel")
    return _by_channel(input, running_mean, running_var, weight, bias, over, momentum, eps)[0]


@widened
def _local_response(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    terms = x.flatten(2) * (abs(alpha) / size) ** 0.5
    windows = constant_pad_nd(terms, (0, 0, size // 2, (size - 1) // 2)).unfold(1, size, 1)
    norms = windows.norm(2, -1).reshape(x.shape)
    step = (padded_root(norms, k) if alpha >= 0 else (k - norms * norms).sqrt()) ** -beta
    return x * step * step  # The whole factor may be out of range.


@public
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divides by `(k + alpha * m) ** beta`, with m the mean square of `size` nearby channels."""
    if input.ndim < 3:
        raise ValueError("expected at least 3 dimensions")
    if (size := as_int(size, "size")) < 1:
        raise ValueError(f"size must be positive, not {size}")
    require(input.dtype, dtypes.REAL)
    return _local_response(input, size, alpha, beta, k) if input.numel() else input
