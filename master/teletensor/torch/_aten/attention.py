"""`scaled_dot_product_attention`, as one op in each direction."""

from __future__ import annotations

import torch

import teletensor as tt
from teletensor.nn._attention import Attention, additive
from teletensor.torch import _private
from teletensor.torch._layouts import without_repeats
from teletensor.torch._rules import lowers

_whole = torch.ops.aten.scaled_dot_product_attention.default

# PyTorch's own op for added devices saves its seed on the CPU, and changes between releases.
attention, attention_backward = _private.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, "
    "float dropout, bool causal, float? scale, bool for_backward) -> Tensor[]",
    "attention_backward(Tensor grad, Tensor out, Tensor logsumexp, Tensor query, Tensor key, "
    "Tensor value, Tensor? mask, Tensor? seeds, float dropout, bool causal, float? scale) "
    "-> (Tensor, Tensor, Tensor)",
)


@lowers(attention)
def _forward(
    query: tt.Tensor,
    key: tt.Tensor,
    value: tt.Tensor,
    mask: tt.Tensor | None,
    seeds: tt.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    for_backward: bool,
) -> list[tt.Tensor]:
    mask = None if mask is None else additive(without_repeats(mask), query.dtype)
    passes = Attention(query, key, value, mask, causal, scale, dropout, seeds)
    return passes.forward(logsumexp=for_backward)


@lowers(attention_backward)
def _backward(
    grad: tt.Tensor,
    out: tt.Tensor,
    logsumexp: tt.Tensor,
    query: tt.Tensor,
    key: tt.Tensor,
    value: tt.Tensor,
    mask: tt.Tensor | None,
    seeds: tt.Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> list[tt.Tensor]:
    mask = None if mask is None else additive(without_repeats(mask), query.dtype)
    passes = Attention(query, key, value, mask, causal, scale, dropout, seeds)
    return passes.backward(grad, out, logsumexp)


def _tokens_first(like: torch.Tensor, width: int) -> torch.Tensor:
    batch, heads, tokens, _ = like.shape
    return like.new_empty(batch, tokens, heads, width).transpose(1, 2)


def _forward_meta(*args: torch.Tensor) -> list[torch.Tensor]:
    query, _, value, *_, for_backward = args
    wide = torch.promote_types(query.dtype, torch.float32)
    logsumexp = query.new_empty(query.shape[:3], dtype=wide)
    return [_tokens_first(query, value.shape[3]), logsumexp][: 1 + for_backward]


def _backward_meta(*args: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(_tokens_first(each, each.shape[3]) for each in args[3:6])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: _private.Context, *args: torch.Tensor) -> torch.Tensor:
        out, logsumexp = attention(*args, True)
        context.save_for_backward(out, logsumexp, *args[:5])
        context.options = args[5:]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: _private.Context, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *attention_backward(grad, *context.saved_tensors, *context.options), *[None] * 5


def _route(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if not _is_fused(query, key, value, enable_gqa) or not _takes_mask(mask, query, causal):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return _private.as_composite(_whole)(query, key, value, mask, dropout, causal, **options)
    if query.dim() == 3:
        mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
        heads = query[:, None], key[:, None], value[:, None]
        return _route(*heads, mask, dropout, causal, scale=scale)[:, 0]
    if mask is not None and mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    seeds = torch.randint(2**62, query.shape[:1], device=query.device) if dropout else None
    args = query, key, value, mask, seeds, dropout, causal, scale
    if torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value)):
        return _Differentiable.apply(*args)
    return attention(*args, False)[0]


def _is_fused(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, grouped: bool) -> bool:
    """If not, PyTorch's own form either works or says what is wrong."""
    cuda = torch.backends.cuda
    if not (
        cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    ):
        return False
    if not 3 <= query.dim() == key.dim() == value.dim() <= 4 or not query.is_floating_point():
        return False
    if not query.dtype == key.dtype == value.dtype or 0 in (*query.shape, *value.shape):
        return False
    return bool(
        key.shape[:-1] == value.shape[:-1]
        and (query.shape[0], query.shape[-1]) == (key.shape[0], key.shape[-1])
        and (query.shape[-3] % key.shape[-3] == 0 if grouped else query.shape[-3] == key.shape[-3])
    )


def _takes_mask(mask: torch.Tensor | None, query: torch.Tensor, causal: bool) -> bool:
    if mask is None:
        return True
    if causal or (mask.requires_grad and torch.is_grad_enabled()):
        return False
    return mask.dim() <= query.dim() and mask.dtype in (torch.bool, query.dtype)


def register() -> None:
    _private.register(attention, _forward_meta, "Meta")
    _private.register(attention_backward, _backward_meta, "Meta")
    for key in (_private.KEY, f"Autograd{_private.KEY}"):
        _private.register(_whole, _route, key)
