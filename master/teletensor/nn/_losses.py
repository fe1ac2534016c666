"""Losses of predictions against targets. `reduction` is "mean", "sum" or "none".

Each is one fused program in float32 or wider. `size_average` and `reduce` are PyTorch's older way
to give the reduction.
"""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

from teletensor._base.args import as_bool, as_float, as_int, public
from teletensor._core.composite import composite
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import wide, widened
from teletensor.nn._activations import logsigmoid
from teletensor.nn._linear import linear
from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "gaussian_nll_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "linear_cross_entropy",
    "mse_loss",
    "nll_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
]

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def chosen(
    reduction: Reduction, size_average: bool | None = None, reduce: bool | None = None
) -> Reduction:
    if size_average is not None or reduce is not None:
        return "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return reduction


def reduced(losses: Tensor, reduction: Reduction, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _require_alike(input: Tensor, target: Tensor) -> None:
    if input._data.layout.shape != target._data.layout.shape:
        raise ValueError("the target must have the shape of the input")


@widened
def _powers(
    x: Tensor, target: Tensor, weight: Tensor | None, power: int, reduction: Reduction
) -> Tensor:
    errors = (x - target).square() if power == 2 else (x - target).abs()
    if weight is not None and reduction == "mean":
        weighted = errors * weight  # Either sum may overflow where the means do not.
        return weighted.mean() / weight.mean() * (weighted.numel() / max(weight.numel(), 1))
    return reduced(errors, reduction, weight)


@public
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    return _powers(input, target, weight, 2, chosen(reduction, size_average, reduce))


@public
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    return _powers(input, target, weight, 1, chosen(reduction, size_average, reduce)).real


@widened
def _huber(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    delta: float,
    divisor: float,
    reduction: Reduction,
) -> Tensor:
    error = (x - target).abs()
    line = (error - 0.5 * delta) * (delta / divisor)
    return reduced((error / (2 * divisor) * error).where(error < delta, line), reduction, weight)


@public
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: Reduction = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared error up to an error of `delta`, and from there on a straight line."""
    if not (delta := as_float(delta, "delta")) > 0:
        raise ValueError(f"delta must be positive, not {delta}")
    return _huber(input, target, weight, delta, 1, chosen(reduction))


@public
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` with a `delta` of `beta`, over `beta`."""
    if not (beta := as_float(beta, "beta")) >= 0:
        raise ValueError(f"beta cannot be negative, as {beta} is")
    reduction = chosen(reduction, size_average, reduce)
    return (
        _huber(input, target, None, beta, beta, reduction)
        if beta
        else l1_loss(input, target, reduction=reduction)
    )


@widened
def _binary(p: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction) -> Tensor:
    losses = (target - 1) * (-p).log1p().clamp_min(-100) - target * p.log().clamp_min(-100)
    return reduced(losses, reduction, weight)


@public
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Of probabilities, with logarithms of at least -100. One outside [0, 1] gives NaN."""
    _require_alike(input, target)
    return _binary(input, target, weight, chosen(reduction, size_average, reduce))


@widened
def _binary_of_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: Reduction,
) -> Tensor:
    hits = logsigmoid(x) if pos_weight is None else logsigmoid(x) * pos_weight
    return reduced((target - 1) * logsigmoid(-x) - target * hits, reduction, weight)


@public
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow on the way."""
    _require_alike(input, target)
    return _binary_of_logits(
        input, target, weight, pos_weight, chosen(reduction, size_average, reduce)
    )


def _classes_first(input: Tensor, weight: Tensor | None) -> tuple[int, Tensor | None]:
    """The dimension of the classes, and the weight laid along it."""
    require(input._data.layout.dtype, dtypes.FLOATING)
    if not input.ndim:
        raise ValueError("expected (C), (N, C) or (N, C, ...)")
    dim = int(input.ndim > 1)
    if weight is not None and weight.shape != (input.shape[dim],):
        raise ValueError(f"the weight must have one element for each of {input.shape[dim]} classes")
    return dim, None if weight is None else weight.reshape(len(weight), *[1] * (input.ndim - 2))


@composite
def _of_labels(
    input: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float | None,
    reduction: Reduction,
    *,
    logits: bool,
) -> Tensor:
    """From logits it makes only each row's logsumexp, and never all the log-probabilities."""
    dim, spread = _classes_first(input, weight)
    shape = input.shape[:dim] + input.shape[dim + 1 :]
    require(labels.dtype, dtypes.INTEGER, "the target")
    if labels.shape != shape and (shape, labels.shape) != ((), (1,)):
        raise ValueError(f"the target must have shape {shape}")
    labels = labels.reshape(shape).long()
    counted = labels != ignore_index
    index = labels.where(counted, 0)
    totals = wide(input).logsumexp(dim) if logits else 0
    losses = totals - wide(input.gather(dim, index.unsqueeze(dim))).squeeze(dim)
    shares = counted if weight is None else weight.take(index).where(counted, 0)
    losses = losses * shares
    if smoothing is not None:
        assert isinstance(totals, Tensor)
        surprises = totals.unsqueeze(dim) - wide(input)
        average = (surprises if spread is None else surprises * spread).mean(dim)
        losses = losses * (1 - smoothing) + average * smoothing
    losses = losses.where(counted, 0)
    total = reduced(losses, reduction)
    return (total / shares.to(total.dtype).mean() if reduction == "mean" else total).to(input.dtype)


@widened
def _of_shares(
    x: Tensor, shares: Tensor, weight: Tensor | None, smoothing: float, reduction: Reduction
) -> Tensor:
    dim, spread = _classes_first(x, weight)
    shares = shares * (1 - smoothing) + smoothing / max(x.shape[dim], 1)
    return reduced(-reduced(x.log_softmax(dim) * shares, "none", spread).sum(dim), reduction)


@public
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Minus the log-probability of each target class, from (N, C, ...) or (C)."""
    return _of_labels(
        input,
        target,
        weight,
        as_int(ignore_index, "ignore_index"),
        None,
        chosen(reduction, size_average, reduce),
        logits=False,
    )


@public
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of `log_softmax(input)`. The target is classes, or their probabilities."""
    if not 0 <= (smoothing := as_float(label_smoothing, "label_smoothing")) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}")
    reduction = chosen(reduction, size_average, reduce)
    if target.is_floating_point():
        _require_alike(input, target)
        return _of_shares(input, target, weight, smoothing, reduction)
    return _of_labels(
        input,
        target,
        weight,
        as_int(ignore_index, "ignore_index"),
        smoothing or None,
        reduction,
        logits=True,
    )


@public
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy` of `linear(input, linear_weight, linear_bias)`."""
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = linear(input, linear_weight.flatten(0, -2), bias).unflatten(
        -1, linear_weight.shape[:-1]
    )
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignored, None, reduction, label_smoothing)


@widened
def _divergence(
    x: Tensor, target: Tensor, log_target: bool, reduction: Reduction, count: int
) -> Tensor:
    logs = target if log_target else target.log().where(target != 0, 0)
    losses = (target.exp() if log_target else target) * (logs - x)
    if count > 1 and reduction == "sum" and losses.numel():
        return losses.mean() * (losses.numel() / count)
    return reduced(losses, reduction) / count


@public
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`. "batchmean" is the sum over the size of the batch."""
    how = chosen("sum" if reduction == "batchmean" else reduction, size_average, reduce)
    count = len(input) if reduction == "batchmean" and input.ndim else 1
    return _divergence(input, target, as_bool(log_target, "log_target"), how, count)


@widened
def _poisson(
    x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: Reduction
) -> Tensor:
    losses = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if full:
        stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return reduced(losses, reduction)


@public
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Minus the log-likelihood of counts, given rates or their logarithms."""
    return _poisson(
        input,
        target,
        log_input,
        full,
        as_float(eps, "eps"),
        chosen(reduction, size_average, reduce),
    )


@widened
def _gaussian(
    x: Tensor, target: Tensor, var: Tensor, full: bool, eps: float, reduction: Reduction
) -> Tensor:
    var = var.clamp_min(eps).masked_fill(var < 0, math.nan)
    error = x - target
    base = 0.5 * (var.log() + full * math.log(2 * math.pi))
    return reduced(base + error / var * (0.5 * error), reduction)


@public
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: Reduction = "mean",
) -> Tensor:
    """Minus the log-likelihood of `target`, given means and variances. A negative one gives NaN."""
    var = var if isinstance(var, Tensor) else input.new_full((), var)
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] != input.shape else var
    return _gaussian(
        input, target, var.expand(input.shape), full, as_float(eps, "eps"), chosen(reduction)
    )
