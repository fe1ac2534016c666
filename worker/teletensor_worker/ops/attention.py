"""Attention. A CPU takes a block of queries at a time, and so never holds the scores whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import Block, tiles
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op, Spec
from teletensor_protocol.ops import attention as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda import attention as cuda
from teletensor_worker.backends.layers import Attending, Gradients, Scoring
from teletensor_worker.ops.registry import PREPARERS, Kernel, launches

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

T = TypeVar("T")

_BLOCK_SCORES = 1 << 21


def _blocks(arrays: Attending[Array]) -> Iterator[Block]:
    """Of the batch, the heads and the queries."""
    batch, heads, queries, _ = arrays.query.shape
    count = max(_BLOCK_SCORES // (heads * arrays.key.shape[2]), 1)
    entries = max(count // queries, 1)
    return tiles((batch, heads, queries), (entries, heads, count))


def _grouped(x: Array, key: Array) -> Array:
    """Widened, and with the heads that share keys joined into one run of rows."""
    wide = x.astype(dtypes.widen_half(x.dtype), copy=False)
    return wide.reshape(len(x), key.shape[1], x.shape[1] // key.shape[1] * x.shape[2], x.shape[3])


def _scores(arrays: Attending[Array], scoring: Scoring, block: Block) -> Array:
    query, key = arrays.query[block], arrays.key[block[0]]
    scores = (_grouped(query, key) * scoring.scale) @ _grouped(key, key).mT
    scores = scores.reshape(*query.shape[:3], -1)
    if arrays.mask is not None:
        scores += np.broadcast_to(arrays.mask, (*arrays.query.shape[:3], key.shape[2]))[block]
    if scoring.causal:
        seen = np.tri(scores.shape[2], scores.shape[3], block[2].start, dtype=bool)
        np.copyto(scores, -np.inf, where=~seen)
    return scores


def _survival(arrays: Attending[Array], scoring: Scoring, block: Block) -> Array:
    """0 for each weight that is dropped, and else the factor that makes up for those.

    A weight's fate is SplitMix64 of its seed and its position, as in attention.cuh.
    """
    assert arrays.seeds is not None
    _, heads, queries, _ = arrays.query.shape
    keys = arrays.key.shape[2]
    first = np.arange(heads)[:, None] * queries + np.arange(queries)[block[2]]
    positions = (first[..., None] * keys + np.arange(keys)).astype(np.uint64)
    seeds = arrays.seeds[block[0], None, None, None].astype(np.uint64)
    bits = seeds + positions * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    factor = dtypes.widen_half(arrays.query.dtype).type(scoring.survival)
    factors: Array = (bits >> 32 >= scoring.threshold) * factor
    return factors


def _forward(arrays: Attending[Array], scoring: Scoring) -> None:
    for block in _blocks(arrays):
        scores, value = _scores(arrays, scoring, block), arrays.value[block[0]]
        peak = scores.max(-1, keepdims=True)
        peak[peak == -np.inf] = 0
        weights = np.exp(np.subtract(scores, peak, out=scores), out=scores)
        total = weights.sum(-1, keepdims=True)
        if arrays.logsumexp is not None:
            arrays.logsumexp[block] = (peak + np.log(total))[..., 0]
        total[total == 0] = 1
        if scoring.dropout:
            weights *= _survival(arrays, scoring, block)
        mixed = _grouped(weights, value) @ _grouped(value, value)
        arrays.out[block] = mixed.reshape(arrays.out[block].shape) / total


def _backward(arrays: Attending[Array], grads: Gradients[Array], scoring: Scoring) -> None:
    assert arrays.logsumexp is not None
    for block in _blocks(arrays):
        key, value = (_grouped(x[block[0]], x) for x in (arrays.key, arrays.value))
        query, out, grad = (_grouped(x[block], key) for x in (arrays.query, arrays.out, grads.out))
        if not block[2].start:
            to_key, to_value = np.zeros_like(key), np.zeros_like(value)
        totals = arrays.logsumexp[block][..., None]
        scores = _scores(arrays, scoring, block) - np.where(totals == -np.inf, 0, totals)
        kept = weights = _grouped(np.exp(scores), key)
        to_weights = grad @ value.mT
        if scoring.dropout:
            survival = _grouped(_survival(arrays, scoring, block), key)
            kept, to_weights = weights * survival, to_weights * survival
        to_scores = weights * (to_weights - (grad * out).sum(-1, keepdims=True)) * scoring.scale
        grads.query[block] = (to_scores @ key).reshape(grads.query[block].shape)
        to_key += to_scores.mT @ query
        to_value += kept.mT @ grad
        if block[2].stop >= arrays.query.shape[2]:
            grads.key[block[0]], grads.value[block[0]] = to_key, to_value


def _scoring(attrs: Attrs) -> Scoring:
    return Scoring(*(attrs[name] for name in Scoring._fields))


def _sorted(
    op: Op,
    scoring: Scoring,
    outputs: Sequence[T],
    inputs: Sequence[T],
    heads_first: Callable[[T], T],
) -> tuple[Attending[T], Gradients[T] | None]:
    query, key, value, *rest = inputs[0 if op is rows.attention else 3 :]
    seeds = rest.pop() if scoring.dropout else None
    operands = query, key, value, rest[0] if rest else None, seeds
    if op is rows.attention:
        logsumexp = outputs[1] if len(outputs) > 1 else None
        return Attending(*operands, heads_first(outputs[0]), logsumexp), None
    return Attending(*operands, inputs[1], inputs[2]), Gradients(
        inputs[0], *map(heads_first, outputs)
    )


def _has_scores(operands: Attending[Array] | Attending[Layout]) -> bool:
    return bool(math.prod(operands.query.shape[:3]) * operands.key.shape[2])


def _prepare(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
    scoring = _scoring(attrs)

    def run(outputs: list[Array], inputs: list[Array]) -> None:
        arrays, grads = _sorted(op, scoring, outputs, inputs, lambda x: x.swapaxes(1, 2))
        if not _has_scores(arrays):
            for out in outputs:
                out.fill(-np.inf if out is arrays.logsumexp else 0)
        elif grads is None:
            _forward(arrays, scoring)
        else:
            _backward(arrays, grads, scoring)

    return Kernel(run)


PREPARERS.update(dict.fromkeys([rows.attention, rows.attention_backward], _prepare))


def _heads_first(layout: Layout) -> Layout:
    shape, strides = ((x[0], x[2], x[1], x[3]) for x in (layout.shape, layout.strides))
    return layout._replace(shape=shape, strides=strides)


@launches(rows.attention, rows.attention_backward)
def _launcher(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    scoring, count = _scoring(attrs), len(outputs)
    tensors = [layout for layout in inputs if isinstance(layout, Layout)]
    layouts, grads = _sorted(op, scoring, outputs, tensors, _heads_first)
    if not _has_scores(layouts):
        return None
    start = cuda.prepare(gpu, layouts, grads, scoring)

    def launch(*addresses: int) -> None:
        start(*_sorted(op, scoring, addresses[:count], addresses[count:], int))

    return Kernel(launch=launch, capturable=True)
