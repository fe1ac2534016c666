"""Attention. A GPU never holds its whole matrix of scores."""

from __future__ import annotations

import math
from typing import NamedTuple

from teletensor._base.args import as_bool, as_float, public
from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._ops.comparison import where
from teletensor._ops.random import randint
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Attrs
from teletensor_protocol.ops import attention as rows
from teletensor_protocol.ops.rules import broadcast, require_broadcast

__all__ = ["scaled_dot_product_attention"]


class Attention(NamedTuple):
    """Both passes over (batch, heads, tokens, width). Results are views, with tokens outermost.

    `mask` is added to the scores. It has the dtype of the query and 4 dimensions, which broadcast.
    `seeds` come from `dropout_seeds`, and are needed unless `dropout` is 0.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    dropout: float = 0.0
    seeds: Tensor | None = None

    def forward(self, *, logsumexp: bool = False) -> list[Tensor]:
        """The result and, if asked for, the (batch, heads, tokens) that `backward` needs."""
        out, *rest = call(rows.attention, self._inputs(), self._attrs(logsumexp=logsumexp))
        return [out.transpose(1, 2), *rest]

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> list[Tensor]:
        """The gradients of query, key and value."""
        inputs = [grad, out, logsumexp, *self._inputs()]
        return [x.transpose(1, 2) for x in call(rows.attention_backward, inputs, self._attrs())]

    def _inputs(self) -> list[Tensor]:
        optional = (self.mask, self.seeds if self.dropout else None)
        return [self.query, self.key, self.value, *(x for x in optional if x is not None)]

    def _attrs(self, **more: bool) -> Attrs:
        scale = max(self.query.shape[-1], 1) ** -0.5 if self.scale is None else self.scale
        return {"causal": self.causal, "scale": scale, "dropout": self.dropout, **more}


def dropout_seeds(query: Tensor) -> Tensor:
    return randint(2**62, query.shape[:1], device=query.device)


def additive(mask: Tensor, dtype: dtypes.DType) -> Tensor:
    """A mask to add to the scores, from one of those or from one that is True where keys count."""
    if mask._data.layout.dtype == dtypes.bool_:
        return where(mask, mask.new_zeros((), dtype=dtype), -math.inf)
    if mask.dtype not in (dtype, dtypes.float32):
        raise TypeError(f"the mask must be bool, float32 or {dtype}, not {mask.dtype}")
    return mask.to(dtype)


def _with_one_batch(x: Tensor, batch: Shape, heads: int) -> Tensor:
    if len(batch) == 1 and x.shape[:-2] == (*batch, heads):
        return x
    return x.expand(*batch, heads, *x.shape[-2:]).reshape(math.prod(batch), heads, *x.shape[-2:])


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, tokens, width = x.shape
    return x.unsqueeze(-3).expand(*batch, own, heads // own, tokens, width).flatten(-4, -3)


@public
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * query @ key.mT + mask) @ value, over (..., heads, tokens, width).

    A bool mask is True where a key counts, and a query for which none does gives zeros. With
    `enable_gqa`, keys and values may have fewer heads, each serving neighbouring ones of `query`.
    """
    ranks = [len(x._data.layout.shape) for x in (query, key, value)]
    if min(ranks) < 2:
        raise ValueError("query, key and value must each have at least 2 dimensions")
    if as_bool(enable_gqa, "enable_gqa") and _heads(key) * _heads(value):
        heads, shared = _heads(query), math.lcm(_heads(key), _heads(value))
        key, value = (
            x if _heads(x) in (1, shared) else _repeat_heads(x, shared) for x in (key, value)
        )
    else:
        (heads,) = broadcast(*((_heads(x),) for x in (query, key, value)))
        (shared,) = broadcast((_heads(key),), (_heads(value),))
    batch = broadcast(*(x.shape[:-3] for x in (query, key, value)))
    leading = (*batch, heads, query.shape[-2])[-(max(ranks) - 1) :]
    mask = None
    if attn_mask is not None:
        mask = additive(attn_mask, query.dtype)
        require_broadcast(mask.shape, (*leading, key.shape[-2]))
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        if len(batch) > 1:
            mask = _with_one_batch(mask, batch, _heads(mask))
    query = _with_one_batch(query, batch, heads)
    key, value = (_with_one_batch(x, batch, shared) for x in (key, value))
    dropout = as_float(dropout_p, "dropout_p")
    causal, seeds = as_bool(is_causal, "is_causal"), dropout_seeds(query) if dropout else None
    scale = None if scale is None else as_float(scale, "scale")
    (out,) = Attention(query, key, value, mask, causal, scale, dropout, seeds).forward()
    return out.reshape(*leading, value.shape[-1])
