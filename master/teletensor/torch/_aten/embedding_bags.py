"""`EmbeddingBag` in both directions, and the `max_norm` of embeddings."""

from __future__ import annotations

from typing import Final

import teletensor as tt
from teletensor.nn import functional
from teletensor.torch import _errors
from teletensor.torch._rules import lowers

_MODES: Final = ("sum", "mean", "max")


@lowers("embedding_renorm_")
def renorm_(weight: tt.Tensor, indices: tt.Tensor, max_norm: float, norm_type: float) -> None:
    functional.embedding(indices, weight, max_norm=max_norm, norm_type=norm_type)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: tt.Tensor,
    indices: tt.Tensor,
    offsets: tt.Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: tt.Tensor | None,
    has_last_offset: bool,
    padding: int,
) -> list[tt.Tensor]:
    """The result, each index's bag, each bag's size, and for "max" the rows that won, or -1.

    Indices that count for nothing are in a spare bag, after the others.
    """
    pooled = functional.embedding_bag(
        indices,
        weight,
        offsets,
        mode=_MODES[mode],
        per_sample_weights=scales,
        include_last_offset=has_last_offset,
        padding_idx=None if padding < 0 else padding,
    )
    count, places = len(pooled), tt.arange(len(indices), device=indices.device)
    bags = (tt.searchsorted(offsets, places, right=True) - 1).masked_fill(indices == padding, count)
    sizes = bags.new_zeros(count + 1).index_add(0, bags, tt.ones_like(bags))[:count]
    if _MODES[mode] != "max":
        return [pooled, bags, sizes, sizes]
    wins = weight.index_select(0, indices) == _with_spare(pooled).index_select(0, bags)
    none = places.new_full((count + 1, weight.shape[1]), len(places))
    first = none.index_reduce(0, bags, tt.where(wins, places[:, None], len(places)), "amin")
    return [pooled, bags, sizes, tt.cat([indices, indices.new_full((1,), -1)])[first[:count]]]


def _with_spare(bags: tt.Tensor) -> tt.Tensor:
    return tt.cat([bags, bags.new_zeros(1, *bags.shape[1:])])


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    grad: tt.Tensor,
    indices: tt.Tensor,
    offsets: tt.Tensor,
    bags: tt.Tensor,
    sizes: tt.Tensor,
    winners: tt.Tensor,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: tt.Tensor | None,
) -> tt.Tensor:
    if sparse:
        raise _errors.missing("EmbeddingBag(sparse=True)")
    total = grad.new_zeros(count, grad.shape[1])
    if _MODES[mode] == "max":
        return total.scatter_add(0, winners.clamp_min(0), tt.where(winners >= 0, grad, 0))
    if _MODES[mode] == "mean":
        grad = grad / sizes.clamp_min(1)[:, None]
    rows = _with_spare(grad).index_select(0, bags)
    if by_frequency:
        uses = indices.new_zeros(count).index_add(0, indices, tt.ones_like(indices))
        rows = rows / uses.index_select(0, indices)[:, None]
    return total.index_add(0, indices, rows if scales is None else rows * scales[:, None])


@lowers("_embedding_bag_per_sample_weights_backward")
def scales_backward(
    grad: tt.Tensor, weight: tt.Tensor, indices: tt.Tensor, offsets: tt.Tensor, bags: tt.Tensor
) -> tt.Tensor:
    return (_with_spare(grad).index_select(0, bags) * weight.index_select(0, indices)).sum(1)
