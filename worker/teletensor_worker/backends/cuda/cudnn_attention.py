"""Both passes of attention on cuDNN, which reads and writes most strides in place."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape, contiguous_strides
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import cudnn
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES
from teletensor_worker.backends.layers import Attending, Gradients, Scoring

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_MIN_CAPABILITY = 80
_VECTOR = 8  # Elements. Widths and strides are multiples of this.
_MAX_WIDTH = 256
_MAX_WIDTH_EVERYWHERE = 128  # For both passes, on every card.
_KEY_TILE = 128

_Named = tuple[tuple[str, Layout], ...]


def _applies(gpu: Gpu, arrays: Attending, scoring: Scoring) -> bool:
    """Only cuDNN knows what it dropped, so with dropout this must hold for both passes or none."""
    widest = _MAX_WIDTH_EVERYWHERE if scoring.dropout else _MAX_WIDTH
    return (
        gpu.capability >= _MIN_CAPABILITY
        and arrays.out.dtype in dtypes.HALF
        and all(0 < x.shape[3] <= widest and not x.shape[3] % _VECTOR for x in arrays[1:3])
        and scoring.dropout < 1
        and scoring.scale > 0
    )


@functools.lru_cache(cudnn.CACHED_PLANS)
def _readable(dtype: DType, shape: Shape, steps: Shape) -> tuple[Layout, bool]:
    """A layout that cuDNN takes, and whether these steps in bytes already follow it."""
    packed = contiguous_strides((*shape[:3], -(-shape[3] // _VECTOR) * _VECTOR))
    strides = tuple(
        step // dtype.itemsize if size > 1 else usual
        for size, step, usual in zip(shape, steps, packed, strict=True)
    )
    fits = strides[3] == 1 and all(stride > 0 and not stride % _VECTOR for stride in strides[:3])
    return Layout(dtype, 0, shape, strides if fits else packed), fits


def _placed(gpu: Gpu, x: Array, *, is_input: bool) -> tuple[Array, Layout]:
    """`x`, or memory that stands in for it."""
    if x.ndim == 4:
        layout, fits = _readable(x.dtype, x.shape, x.strides)
    else:  # The logsumexp, and numbers.
        layout = Layout.contiguous(x.dtype, (*x.shape, 1, 1, 1)[:4])
        fits = x.flags.c_contiguous
    if fits and not gpu.address(x) % VECTOR_BYTES:
        return x, layout
    if x.ndim == 4:
        layout = _readable(x.dtype, x.shape, (0,) * 4)[0]
    stand_in = cudnn.scratch(gpu, layout._replace(shape=x.shape, strides=layout.strides[: x.ndim]))
    if is_input:
        stand_in[...] = x
    return stand_in, layout


def _bias(gpu: Gpu, mask: Array, keys: int) -> Array:
    """Without what it only repeats, and with a column for each key."""
    mask = mask[tuple(slice(None if step else 1) for step in mask.strides[:3])]
    if mask.shape[3] == keys:
        return mask
    wide = gpu.empty(mask.size * keys, mask.dtype).reshape(*mask.shape[:3], keys)
    wide[...] = mask
    return wide


def _counts(gpu: Gpu, batch: int, count: int) -> Array:
    counts = gpu.empty(batch, dtypes.int32)
    counts.fill(count)
    return counts


def run(gpu: Gpu, arrays: Attending, grads: Gradients | None, scoring: Scoring) -> bool:
    """The backward pass if there are `grads`. False, with nothing written, if cuDNN cannot."""
    if not _applies(gpu, arrays, scoring) or not (library := cudnn.library(gpu)):
        return False
    (batch, _, queries, _), keys = arrays.query.shape, arrays.key.shape[2]
    inputs = {"q": arrays.query, "k": arrays.key, "v": arrays.value}
    if arrays.mask is not None:
        inputs["bias"] = _bias(gpu, arrays.mask, keys)
    if arrays.seeds is not None:
        inputs |= {"seed": arrays.seeds[:1], "offset": gpu.zeros(1, dtypes.int64)}
    if grads is None:
        outputs = [x for x in (arrays.out, arrays.logsumexp) if x is not None]
    else:
        inputs |= {"o": arrays.out, "dO": grads.out, "stats": arrays.logsumexp}
        outputs = list(grads[1:])
        if keys % _KEY_TILE:  # Else it scores the rest of the last tile as 0, which can give NaN.
            inputs["seq_len_q"] = _counts(gpu, batch, queries)
            inputs["seq_len_kv"] = _counts(gpu, batch, keys)
    read = {name: _placed(gpu, x, is_input=True) for name, x in inputs.items()}
    written = [_placed(gpu, x, is_input=False) for x in outputs]
    named = tuple((name, layout) for name, (_, layout) in read.items())
    plan = _plan(library, named, tuple(layout for _, layout in written), scoring)
    if plan is None:
        if scoring.dropout:
            raise RuntimeError("cuDNN refused attention with dropout; the log at DEBUG says why")
        return False
    plan([x for x, _ in (*read.values(), *written)])
    for out, (stand_in, _) in zip(outputs, written, strict=True):
        if stand_in is not out:
            out[...] = stand_in
    return True


@functools.lru_cache(cudnn.CACHED_PLANS)
def _kernel_cache(library: cudnn.Cudnn, *kind: object) -> cudnn.KernelCache:
    """Graphs that differ only in sizes share one, so that a new length compiles nothing."""
    return library.frontend.create_kernel_cache()


@functools.lru_cache(cudnn.CACHED_PLANS)
def _plan(
    library: cudnn.Cudnn, inputs: _Named, outputs: tuple[Layout, ...], scoring: Scoring
) -> cudnn.Plan | None:
    names, layouts = zip(*inputs, strict=True)

    def describe(graph: cudnn.Graph, tensors: list[cudnn.GraphTensor]) -> list[cudnn.GraphTensor]:
        given = dict(zip(names, tensors, strict=True))
        given |= {"attn_scale": scoring.scale, "use_causal_mask": scoring.causal}
        if scoring.dropout:
            given["dropout"] = scoring.dropout, given.pop("seed"), given.pop("offset")
        if "dO" in given:
            return list(graph.sdpa_backward(**given, use_padding_mask="seq_len_q" in given))
        return list(graph.sdpa(**given, generate_stats=len(outputs) > 1)[: len(outputs)])

    widths = tuple(x.shape[1::2] for x in layouts[:3])
    cache = _kernel_cache(library, names, len(outputs), layouts[0].dtype, widths, scoring)
    return library.plan(layouts, outputs, describe)
