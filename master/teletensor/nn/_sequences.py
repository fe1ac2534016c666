"""Layers over sequences that are made of the others: attention with its projections, and CTC."""

from __future__ import annotations

import math
from collections.abc import Sequence

from teletensor._base.args import as_bool, as_int, public
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import wide
from teletensor._ops.conventions import as_tensor
from teletensor._ops.creation import arange
from teletensor._ops.indexing import cat
from teletensor._ops.padding import constant_pad_nd
from teletensor._ops.shaping import stack
from teletensor.nn._attention import additive, scaled_dot_product_attention
from teletensor.nn._dropout import dropout
from teletensor.nn._linear import linear
from teletensor.nn._losses import Reduction, chosen, reduced
from teletensor_protocol import dtypes

__all__ = ["ctc_loss", "multi_head_attention_forward"]


def _hiding(mask: Tensor, dtype: dtypes.DType) -> Tensor:
    """Here, unlike in `scaled_dot_product_attention`, True hides a key."""
    return additive(~mask if mask.dtype == dtypes.bool_ else mask, dtype)


@public
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Projects (tokens, [batch,] width), attends and projects again. It also gives the weights.

    Those are the whole matrix of scores, so pass `need_weights=False` if you can.
    """
    if (
        query.shape[-1:] != (embed_dim_to_check,)
        or query.ndim not in (2, 3)
        or (is_causal and attn_mask is None)
    ):
        raise ValueError(
            f"expected (tokens, [batch,] {embed_dim_to_check}), and with is_causal a mask"
        )
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    weights = (
        separate if use_separate_proj_weight or in_proj_weight is None else in_proj_weight.chunk(3)
    )
    biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    batch = query.shape[1] if query.ndim == 3 else 1
    heads: list[Tensor] = []
    for x, weight, bias, extra, static in zip(
        (query, key, value),
        weights,
        biases,
        (None, bias_k, bias_v),
        (None, static_k, static_v),
        strict=True,
    ):
        if weight is None:
            raise ValueError("a projection's weight is missing")
        x = linear(x if x.ndim == 3 else x.unsqueeze(1), weight, bias)
        x = x if extra is None else cat([x, extra.expand(1, batch, -1)])
        x = x.unflatten(2, (num_heads, -1)).movedim(0, 2)
        x = x if static is None else static.unflatten(0, (batch, num_heads))
        heads.append(constant_pad_nd(x, (0, 0, 0, 1)) if heads and add_zero_attn else x)
    q, k, v = heads
    mask = None if attn_mask is None else _hiding(attn_mask, q.dtype)
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (batch, num_heads))
    if key_padding_mask is not None:
        padding = _hiding(key_padding_mask, q.dtype).reshape(batch, 1, 1, -1)
        mask = padding if mask is None else mask + padding
    if mask is not None and (added := (bias_k is not None) + bool(add_zero_attn)):
        mask = constant_pad_nd(mask, (0, added))
    p, shares = dropout_p if as_bool(training, "training") else 0.0, None
    if as_bool(need_weights, "need_weights"):
        scores = q / math.sqrt(q.shape[-1]) @ k.mT
        shares = dropout((scores if mask is None else scores + mask).softmax(-1), p)
        mixed = shares @ v
        shares = shares.mean(1) if average_attn_weights else shares
        shares = shares if query.ndim == 3 else shares[0]
    elif is_causal and key_padding_mask is None:
        mixed = scaled_dot_product_attention(q, k, v, None, p, is_causal=True)
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, p)
    result = linear(mixed.movedim(2, 0).flatten(2), out_proj_weight, out_proj_bias)
    return result if query.ndim == 3 else result.squeeze(1), shares


@public
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of all alignments of (steps, [N,] C) with the targets. It waits."""
    x, device = wide(log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)), log_probs.device
    steps, lengths = (
        as_tensor(each, dtypes.int64, device).reshape(x.shape[1])
        for each in (input_lengths, target_lengths)
    )
    most_steps, longest, least = stack(
        [steps.amax(), lengths.amax(), steps.minimum(lengths).amin()]
    ).tolist()
    if most_steps > len(x) or least < 0:
        raise ValueError(f"lengths cannot be negative, and there are only {len(x)} steps")
    # The states: a blank, the first label, a blank, and so on.
    states = arange(2 * longest + 1, device=device)
    starts = (
        lengths.cumsum(0) - lengths
        if targets.ndim == 1
        else arange(len(lengths), device=device) * targets.shape[1]
    )
    is_label = (states % 2 == 1) & (states < 2 * lengths.unsqueeze(1))
    listed = constant_pad_nd(targets.reshape(-1).long(), (0, 1), as_int(blank, "blank"))
    labels = listed[(starts.unsqueeze(1) + states // 2).where(is_label, -1)]
    may_skip = labels != constant_pad_nd(labels, (2, -2), blank)
    totals = x.new_full(labels.shape, -math.inf).masked_fill(states == 0, 0)
    for step, row in enumerate(x[:most_steps]):
        one, two = (constant_pad_nd(totals, (n, -n), -math.inf) for n in (1, 2))
        arrived = totals.logaddexp(one).logaddexp(two.where(may_skip, -math.inf))
        totals = (arrived + row.gather(1, labels)).where(steps.unsqueeze(1) > step, totals)
    from_end = 2 * lengths.unsqueeze(1) - states
    losses = -totals.where((from_end == 0) | (from_end == 1), -math.inf).logsumexp(1)
    if as_bool(zero_infinity, "zero_infinity"):
        losses = losses.masked_fill(losses == math.inf, 0)
    losses = losses / lengths.clamp_min(1) if chosen(reduction) == "mean" else losses
    return reduced(losses if log_probs.ndim == 3 else losses[0], reduction).to(log_probs.dtype)
