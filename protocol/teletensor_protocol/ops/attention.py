"""softmax(scale * query @ key.mT + mask) @ value, of operands (batch, heads, tokens, width).

Keys and values may have fewer heads than queries: each then serves a run of neighbouring ones.
With `causal`, query i sees the keys up to i. A query that sees none gives zeros, and a logsumexp
of -inf.

The operands may be followed by a mask, which is added to the scores, and then, if `dropout` is not
0, by an int64 seed for each entry of the batch. The same seeds drop the same weights.

Results are (batch, tokens, heads, width), since what comes next merges the last two.
"""

import math
from collections.abc import Sequence

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require, require_broadcast
from teletensor_protocol.ops.table import Family, Spec, row


def _check(
    query: Spec, key: Spec, value: Spec, rest: Sequence[Spec], scale: float, dropout: float
) -> None:
    require(query.dtype, dtypes.FLOATING)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError("query, key and value must have one dtype")
    if not len(query.shape) == len(key.shape) == len(value.shape) == 4:
        raise ValueError("query, key and value must be (batch, heads, tokens, width)")
    batch, heads, queries, width = query.shape
    if key.shape[:3] != value.shape[:3] or key.shape[0] != batch:
        raise ValueError("key and value must have the query's batch, and equal heads and tokens")
    if key.shape[3] != width:
        raise ValueError(f"the queries have width {width} and the keys {key.shape[3]}")
    if heads != key.shape[1] and (not key.shape[1] or heads % key.shape[1]):
        raise ValueError(f"{heads} heads of queries cannot share {key.shape[1]} of keys")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"the probability of dropout must be from 0 to 1, not {dropout}")
    if dropout and (not rest or rest[-1] != Spec((batch,), dtypes.int64)):
        raise ValueError(f"dropout needs {batch} int64 seeds")
    masks = rest[:-1] if dropout else rest
    if len(masks) > 1:
        raise TypeError(f"expected at most one mask, not {len(masks)}")
    for mask in masks:
        require(mask.dtype, (query.dtype,), "the mask")
        if len(mask.shape) != 4:
            raise ValueError("the mask must have 4 dimensions")
        require_broadcast(mask.shape, (batch, heads, queries, key.shape[2]))


def _tokens_first(x: Spec) -> Spec:
    batch, heads, tokens, width = x.shape
    return Spec((batch, tokens, heads, width), x.dtype)


def _results(query: Spec, value: Spec) -> tuple[Spec, Spec]:
    rows = query.shape[:3]
    return Spec((*rows, value.shape[3]), query.dtype), Spec(rows, dtypes.widen_half(query.dtype))


@row(Family.LAYER)
def attention(
    query: Spec,
    key: Spec,
    value: Spec,
    *rest: Spec,
    causal: bool,
    scale: float,
    dropout: float,
    logsumexp: bool,
) -> tuple[Spec, ...]:
    """With `logsumexp`, also that of each query's scores, as (batch, heads, tokens)."""
    _check(query, key, value, rest, scale, dropout)
    out, totals = _results(query, value)
    return (_tokens_first(out), totals)[: 1 + logsumexp]


@row(Family.LAYER)
def attention_backward(
    grad: Spec,
    out: Spec,
    logsumexp: Spec,
    query: Spec,
    key: Spec,
    value: Spec,
    *rest: Spec,
    causal: bool,
    scale: float,
    dropout: float,
) -> tuple[Spec, ...]:
    """The gradients of query, key and value. `grad` and `out` have heads before tokens."""
    _check(query, key, value, rest, scale, dropout)
    result, totals = _results(query, value)
    for name, given, wanted in [
        ("grad", grad, result),
        ("out", out, result),
        ("logsumexp", logsumexp, totals),
    ]:
        require(given.dtype, (wanted.dtype,), name)
        if given.shape != wanted.shape:
            raise ValueError(f"{name} must have shape {wanted.shape}, not {given.shape}")
    return tuple(map(_tokens_first, (query, key, value)))
