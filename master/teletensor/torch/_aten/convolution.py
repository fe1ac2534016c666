"""Convolutions and their transposes."""

from __future__ import annotations

import torch

import teletensor as tt
from teletensor._ops.padding import constant_pad_nd
from teletensor.nn._convolution import Convolution
from teletensor.nn._spatial import is_channels_last
from teletensor.torch._rules import lowers
from teletensor_protocol.layout import Shape


def _allows_tf32() -> bool:
    """As on CUDA, it does by default."""
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")


def _per_dim(sizes: list[int], weight: tt.Tensor) -> Shape:
    return tuple(sizes * (weight.ndim - 2) if len(sizes) == 1 else sizes)


def _passes(x: tt.Tensor, weight: tt.Tensor, geometry: list[list[int]], groups: int) -> Convolution:
    stride, padding, dilation = (_per_dim(each, weight) for each in geometry)
    channels_last = is_channels_last(x) or is_channels_last(weight)
    return Convolution(stride, padding, dilation, groups, channels_last, _allows_tf32())


@lowers("convolution", "_convolution", lays_out=True, settings=_allows_tf32)
def convolution(
    x: tt.Tensor,
    weight: tt.Tensor,
    bias: tt.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> tt.Tensor:
    passes = _passes(x, weight, [stride, padding, dilation], groups)
    if transposed:
        return passes.transposed(x, weight, bias, _per_dim(output_padding, weight))
    return passes.forward(x, weight, bias)


@lowers("convolution_backward", lays_out=True, settings=_allows_tf32)
def convolution_backward(
    grad: tt.Tensor,
    x: tt.Tensor,
    weight: tt.Tensor,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> list[tt.Tensor | None]:
    passes = _passes(x, weight, [stride, padding, dilation], groups)
    results: list[tt.Tensor | None] = [None, None, None]
    if wanted[0] and transposed:
        results[0] = passes.forward(grad, weight)[tuple(map(slice, x.shape))]
    elif wanted[0]:
        results[0] = passes.backward_input(grad, weight, x.shape[2:])
    if wanted[1] and transposed:
        # A long output_padding adds windows that no element of the input filled.
        missing = zip(_per_dim(output_padding, weight), passes.stride, strict=True)
        sides = [side for extra, step in missing for side in (extra // step, 0)][::-1]
        filled = constant_pad_nd(x, sides) if any(sides) else x
        results[1] = passes.backward_weight(filled, grad, weight.shape[2:])
    elif wanted[1]:
        results[1] = passes.backward_weight(grad, x, weight.shape[2:])
    if wanted[2]:
        results[2] = grad.sum((0, *range(2, grad.ndim)))
    return results
