"""Distances between embeddings, and the losses that ask for a margin."""

from __future__ import annotations

from collections.abc import Callable

from teletensor._base.args import as_bool, as_dim, as_float, as_int, public
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import widened
from teletensor._ops.linalg import cdist
from teletensor._ops.positions import triu_indices
from teletensor._ops.ranges import scaled_norm
from teletensor._ops.stacking import broadcast_tensors
from teletensor.nn._activations import logsigmoid
from teletensor.nn._losses import Reduction, binary_cross_entropy_with_logits, chosen, reduced

__all__ = [
    "cosine_embedding_loss",
    "cosine_similarity",
    "hinge_embedding_loss",
    "margin_ranking_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "pairwise_distance",
    "pdist",
    "soft_margin_loss",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]


@widened
def _cosine(a: Tensor, b: Tensor, dim: int, eps: float) -> Tensor:
    a, b = broadcast_tensors(a, b)
    (of_a, factor), (of_b, _) = (scaled_norm(x, 2, (as_dim(dim, x.ndim),)) for x in (a, b))
    a, b = a / of_a.clamp_min(eps * factor), b / of_b.clamp_min(eps * factor)
    return (a * b).sum(dim) * factor**2


@public
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`. A norm counts as at least `eps`."""
    return _cosine(x1, x2, as_int(dim, "dim"), as_float(eps, "eps"))


@widened
def _distance(a: Tensor, b: Tensor, p: float, eps: float, keepdim: bool) -> Tensor:
    return (a - b + eps).norm(float(p), -1, keepdim)


@public
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""
    return _distance(x1, x2, as_float(p, "p"), as_float(eps, "eps"), keepdim).real


@public
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The distances between all pairs of rows, in the order of `triu_indices`. It waits."""
    if input.ndim != 2:
        raise ValueError("expected a matrix")
    return cdist(input, input, p)[
        tuple(triu_indices(len(input), len(input), 1, device=input.device))
    ]


@widened
def _ranking(a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: Reduction) -> Tensor:
    return reduced((margin - target * (a - b)).relu(), reduction)


@public
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`relu(margin - target * (input1 - input2))`."""
    return _ranking(
        input1, input2, target, as_float(margin, "margin"), chosen(reduction, size_average, reduce)
    )


@widened
def _hinge(x: Tensor, target: Tensor, margin: float, reduction: Reduction) -> Tensor:
    return reduced(x.where(target != -1, 0) + (margin - x).relu().where(target != 1, 0), reduction)


@public
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`input` where the target is 1, and `relu(margin - input)` where it is -1."""
    return _hinge(
        input, target, as_float(margin, "margin"), chosen(reduction, size_average, reduce)
    )


@widened
def _cosine_hinge(
    a: Tensor, b: Tensor, target: Tensor, margin: float, reduction: Reduction
) -> Tensor:
    (of_a, a_factor), (of_b, b_factor) = (scaled_norm(x, 2, (-1,)) for x in (a, b))
    a, b = a / of_a.hypot(1e-6 * a_factor), b / of_b.hypot(1e-6 * b_factor)
    cosine = (a * b).sum(-1) * (a_factor * b_factor)
    return reduced(
        (1 - cosine).where(target == 1, (cosine - margin).relu().where(target == -1, 0)), reduction
    )


@public
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`1 - cosine` where the target is 1, and `relu(cosine - margin)` where it is -1."""
    if not input1.ndim == input2.ndim == target.ndim + 1 <= 2:
        raise ValueError("expected two vectors and a target of rank 0, or a batch of each")
    return _cosine_hinge(
        input1, input2, target, as_float(margin, "margin"), chosen(reduction, size_average, reduce)
    )


@widened
def _soft_margin(x: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
    return reduced(-logsigmoid(x * target), reduction)


@public
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`log(1 + exp(-target * input))`."""
    return _soft_margin(input, target, chosen(reduction, size_average, reduce))


@public
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The mean of `binary_cross_entropy_with_logits` over the classes, which come last."""
    losses = binary_cross_entropy_with_logits(input, target, weight, reduction="none")
    return reduced(losses.mean(-1), chosen(reduction, size_average, reduce))


def _samples(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ValueError("expected (C) or (N, C)")
    return input if input.ndim == 2 else input.reshape(1, -1)


@widened
def _multi_margin(
    x: Tensor, weight: Tensor | None, p: int, margin: float, reduction: Reduction, *, labels: Tensor
) -> Tensor:
    scores = _samples(x)
    index = labels.reshape(len(scores), 1)
    shortfalls = ((margin - scores.gather(1, index) + scores).relu() ** p).scatter(1, index, 0)
    shares = None if weight is None else weight.take(labels)
    return reduced(shortfalls.mean(1).reshape(labels.shape), reduction, shares)


@public
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The mean over the other classes i of `relu(margin - input[target] + input[i]) ** p`."""
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    return _multi_margin(
        input,
        weight,
        p,
        as_float(margin, "margin"),
        chosen(reduction, size_average, reduce),
        labels=target,
    )


@widened
def _multilabel_margin(x: Tensor, reduction: Reduction, *, labels: Tensor) -> Tensor:
    scores = _samples(x)
    labels = labels.reshape(scores.shape)
    listed = (labels >= 0).cumprod(1)
    index = labels * listed
    others = listed.new_zeros(listed.shape).scatter_add_(1, index, listed) == 0
    shortfalls = (1 - scores.gather(1, index).unsqueeze(2) + scores.unsqueeze(1)).relu()
    losses = shortfalls.where(listed.bool().unsqueeze(2) & others.unsqueeze(1), 0).mean(2).sum(1)
    return reduced(losses.reshape(x.shape[:-1]), reduction)


@public
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`multi_margin_loss`, summed over the classes that each row of `target` lists before a -1."""
    return _multilabel_margin(input, chosen(reduction, size_average, reduce), labels=target)


@public
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: Reduction = "mean",
) -> Tensor:
    """`relu(margin + d(anchor, positive) - d(anchor, negative))`.

    With `swap`, the negative's distance is from the nearer of the other two.
    """
    if not as_float(margin, "margin") > 0:
        raise ValueError(f"margin must be positive, not {margin}")
    distance = distance_function or pairwise_distance
    far = distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if as_bool(swap, "swap") else far
    return reduced((margin + distance(anchor, positive) - far).relu(), chosen(reduction))


@widened
def _triplet(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: Reduction,
) -> Tensor:
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction,
    )


@public
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss`, with `pairwise_distance`."""
    reduction = chosen(reduction, size_average, reduce)
    return _triplet(anchor, positive, negative, margin, p, eps, swap, reduction).real
