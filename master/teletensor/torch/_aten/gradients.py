"""Backward ops that PyTorch has no decomposition of, or none that would fuse."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from teletensor.torch import _private
from teletensor.torch._rules import decomposes

aten = torch.ops.aten

# As ATen numbers a loss's reductions, and the modes and paddings of `grid_sample`.
_MEAN, _NEAREST, _ZEROS, _REFLECTION = 1, 1, 0, 2


def gradients(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    """Has autograd work out a backward op, from a form of the forward one that it can follow."""

    def differentiate() -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        result = forward(*leaves)
        if not result.requires_grad:
            return [torch.zeros_like(each) for each in inputs]
        return list(torch.autograd.grad(result, leaves, grad, materialize_grads=True))

    return _private.with_autograd_inside_kernel(differentiate)


@decomposes("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return grad.masked_fill(x.abs() <= threshold, 0)


@decomposes("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """A comparison joins the steps that follow it, where a scatter would be a pass of its own."""
    dim = min(1, x.dim() - 1)
    counts = target != ignored
    scale = grad / total_weight if reduction == _MEAN else grad
    if weight is not None:
        scale = scale * weight[target.where(counts, 0)]
    scale = (-scale).where(counts, 0)
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - dim - 1))
    if x.dim() > 1:
        target, scale = target.unsqueeze(dim), scale.unsqueeze(dim)
    return scale.where(classes == target, 0)


@decomposes("multi_margin_loss_backward")
def multi_margin_loss_backward(grad: Tensor, x: Tensor, *rest: object) -> Tensor:
    forward = _private.decompositions[aten.multi_margin_loss.default]
    return gradients(lambda x: forward(x, *rest).reshape(grad.shape), [x], grad)[0]


@decomposes("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int
) -> Tensor:
    forward = _private.decompositions[aten.multilabel_margin_loss_forward.default]
    return gradients(lambda x: forward(x, target, reduction)[0].reshape(grad.shape), [x], grad)[0]


@decomposes("_weight_norm_interface_backward")
def weight_norm_backward(*args: object) -> Sequence[Tensor]:
    results: Sequence[Tensor] = aten._weight_norm_differentiable_backward(*args)
    return results


def _pull(grad: Tensor, differences: Tensor, p: float, distances: Tensor) -> Tensor:
    """The gradient of each p-norm's vector."""
    size, distances = differences.abs(), distances.unsqueeze(-1)
    if p == 0:
        return torch.zeros_like(differences)
    slope = size == distances if p == torch.inf else (size / distances) ** (p - 1)
    return (differences.sign() * slope * grad.unsqueeze(-1)).where(size != 0, 0)


@decomposes("_cdist_backward")
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return _pull(grad, a.unsqueeze(-2) - b.unsqueeze(-3), p, distances).sum(-2)


@decomposes("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    pulls = _pull(grad, x[first] - x[second], p, distances)
    return torch.zeros_like(x).index_add(0, first, pulls).index_add(0, second, -pulls)


def _position(unit: Tensor, size: int, padding: int, aligned: bool) -> Tensor:
    """From a coordinate that runs from -1 to 1, to one that counts elements."""
    if padding == _REFLECTION:
        unit = 1 - ((unit + 1).remainder(4) - 2).abs()
    position = (unit + 1) * ((size - aligned) / 2) - (0 if aligned else 0.5)
    return position if padding == _ZEROS else position.clamp(0, size - 1)


def _sample_volumes(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    taps = []
    for size, unit in zip(x.shape[2:], grid.flatten(1, 3).unbind(-1)[::-1], strict=True):
        position = _position(unit, size, padding, aligned)
        low = position.detach().round() if mode == _NEAREST else position.detach().floor()
        near = (
            [(low, 1)]
            if mode == _NEAREST
            else [(low, 1 + low - position), (low + 1, position - low)]
        )
        taps.append(
            [(at.clamp(0, size - 1).long(), share * (at >= 0) * (at < size)) for at, share in near]
        )
    total = x.new_zeros(())
    for (layer, a), (row, b), (column, c) in itertools.product(*taps):
        places = ((layer * x.shape[3] + row) * x.shape[4] + column).unsqueeze(1)
        total = total + x.flatten(2).gather(2, places.expand(-1, x.shape[1], -1)) * (
            a * b * c
        ).unsqueeze(1)
    return total.unflatten(2, grid.shape[1:4])


@decomposes("grid_sampler_2d_backward", "grid_sampler_3d_backward")
@decomposes("_grid_sampler_2d_cpu_fallback_backward")
def grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool
) -> list[Tensor]:
    sample = (
        _private.decompositions[aten.grid_sampler_2d.default] if x.dim() == 4 else _sample_volumes
    )
    return gradients(lambda x, grid: sample(x, grid, mode, padding, aligned), [x, grid], grad)
