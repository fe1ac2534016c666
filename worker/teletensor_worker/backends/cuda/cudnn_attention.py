"""Both passes of attention on cuDNN, which reads and writes most strides in place.

cuDNN compiles a kernel for each shape, in about a second. So only the first few lengths that a
layer meets get a plan of their own. Others are padded to a power of two, and given as data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape, contiguous_strides
from teletensor_protocol.ops.rules import resized
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import cudnn
from teletensor_worker.backends.cuda.attention_kernels import HALF_CORES, Start, padded_copy
from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES
from teletensor_worker.backends.layers import Attending, Gradients, Scoring

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

T = TypeVar("T")

_VECTOR = 8  # Elements. Widths and strides are multiples of this.
_MAX_WIDTH = 256
_MAX_WIDTH_EVERYWHERE = 128  # For both passes, on every card.
_KEY_TILE = 128
_EXACT_LENGTHS = 3
_MAX_LAYERS = 1 << 16

# The (queries, keys) that have plans of their own, for each layer. Nothing is ever taken out, so
# that a backward pass finds what its forward pass did.
_exact: dict[tuple[object, ...], list[Shape]] = {}


def _applies(gpu: Gpu, layouts: Attending[Layout], scoring: Scoring) -> bool:
    widest = _MAX_WIDTH_EVERYWHERE if scoring.dropout else _MAX_WIDTH
    return (
        gpu.capability >= HALF_CORES
        and layouts.out.dtype in dtypes.HALF
        and all(0 < x.shape[3] <= widest and not x.shape[3] % _VECTOR for x in layouts[1:3])
        and scoring.dropout < 1
        and scoring.scale > 0
    )


def _planned_lengths(layouts: Attending[Layout], scoring: Scoring) -> Shape:
    query, value = layouts.query.shape, layouts.value.shape
    layer = layouts.out.dtype, query[:2], query[3], value[1::2], layouts.mask is None, scoring
    known = _exact.setdefault(layer, []) if len(_exact) < _MAX_LAYERS else _exact.get(layer)
    lengths = query[2], value[2]
    if known is not None and lengths not in known and len(known) < _EXACT_LENGTHS:
        known.append(lengths)
    if lengths in (known or ()):
        return lengths
    return tuple(max(1 << (length - 1).bit_length(), _KEY_TILE) for length in lengths)


def _named(operands: Attending[T], grads: Gradients[T] | None) -> tuple[dict[str, T], dict[str, T]]:
    """What is read and what is written, under cuDNN's names."""
    query, key, value, mask, seeds, out, logsumexp = operands
    read: dict[str, T | None] = {"q": query, "k": key, "v": value, "bias": mask, "seed": seeds}
    written = {"o": out, "stats": logsumexp}
    if grads is not None:
        read |= written | {"dO": grads.out}
        written = {"dQ": grads.query, "dK": grads.key, "dV": grads.value}
    inputs, outputs = (
        {name: x for name, x in each.items() if x is not None} for each in (read, written)
    )
    return inputs, outputs


def _with_four_dims(name: str, layout: Layout, keys: int) -> Layout:
    dtype, offset, shape, strides = layout
    if name == "seed":
        return Layout(dtype, offset, (1,) * 4, (1,) * 4)
    if name == "stats":
        return Layout(dtype, offset, (*shape, 1), (*strides, 1))
    if name == "bias":  # Without what it only repeats, and with a column for each key.
        kept = (size if stride else 1 for size, stride in zip(shape[:3], strides, strict=False))
        return Layout(dtype, offset, (*kept, keys), (*strides[:3], strides[3] * (shape[3] > 1)))
    return layout


def _planned_shape(name: str, shape: Shape, queries: int, keys: int) -> Shape:
    if name == "bias":
        return (*shape[:2], queries if shape[2] > 1 else 1, keys)
    rows = 1 if name == "seed" else keys if name in ("k", "v", "dK", "dV") else queries
    return (*shape[:2], rows, shape[3])


class _Operand(NamedTuple):
    planned: Layout
    copy: Callable[[int, int], None] | None  # To or from a stand-in, if one is needed.


def _operand(gpu: Gpu, given: Layout, shape: Shape, *, is_input: bool, pads: bool) -> _Operand:
    is_half = given.dtype in dtypes.HALF
    packed = contiguous_strides(
        (*shape[:3], -(-shape[3] // _VECTOR) * _VECTOR) if is_half else shape
    )
    steps = zip(shape, given.strides, packed, strict=True)
    strides = tuple(stride if size > 1 else usual for size, stride, usual in steps)
    readable = strides[3] == 1 and all(
        stride > 0 and not stride % _VECTOR for stride in strides[:3]
    )
    aligned = not given.offset * given.dtype.itemsize % VECTOR_BYTES
    # Where lengths vary, so would strides that were taken as they come.
    if (
        aligned
        and shape == given.shape
        and (strides == packed or (readable and is_half and not pads))
    ):
        return _Operand(Layout(given.dtype, 0, shape, strides), None)
    planned = Layout(given.dtype, 0, shape, packed)
    return _Operand(
        planned, padded_copy(gpu, *((planned, given) if is_input else (given, planned)))
    )


def prepare(
    gpu: Gpu,
    layouts: Attending[Layout],
    grads: Gradients[Layout] | None,
    scoring: Scoring,
) -> Start | None:
    """The backward pass if there are `grads`. None if cuDNN cannot do it."""
    if not _applies(gpu, layouts, scoring) or not (library := cudnn.library(gpu)):
        return None
    (batch, _, queries, _), keys = layouts.query.shape, layouts.key.shape[2]
    lengths = _planned_lengths(layouts, scoring)
    pads = lengths != (queries, keys)
    read, written = _named(layouts, grads)
    operands = {}
    for name, layout in (read | written).items():
        given = _with_four_dims(name, layout, keys)
        shape = _planned_shape(name, given.shape, *lengths)
        operands[name] = _operand(gpu, given, shape, is_input=name in read, pads=pads)
    numbers: dict[str, tuple[int, int, DType]] = (
        {"offset": (1, 0, dtypes.int64)} if scoring.dropout else {}
    )
    # Without them the backward pass scores the rest of its last tile as 0, which can give NaN.
    if pads or (grads is not None and keys % _KEY_TILE):
        numbers |= {
            "seq_len_q": (batch, queries, dtypes.int32),
            "seq_len_kv": (batch, keys, dtypes.int32),
        }
    inputs = {
        name: Layout.contiguous(dtype, (count, 1, 1, 1))
        for name, (count, _, dtype) in numbers.items()
    }
    inputs |= {name: operands[name].planned for name in read}
    if grads and (bias := inputs.get("bias")) and bias.shape[2] == 1:
        # The backward pass does not broadcast a row, but it can step by 0.
        shape, strides = resized(bias.shape, 2, lengths[0]), resized(bias.strides, 2, 0)
        inputs["bias"] = bias._replace(shape=shape, strides=strides)
    plan = _plan(
        library, tuple(inputs.items()), tuple(operands[name].planned for name in written), scoring
    )
    if plan is None and scoring.dropout:
        raise RuntimeError("cuDNN refused attention with dropout; the log at DEBUG says why")
    return plan and functools.partial(
        _run, gpu, plan, list(numbers.values()), list(operands.values())
    )


def _run(
    gpu: Gpu,
    plan: cudnn.Plan,
    numbers: list[tuple[int, int, DType]],
    operands: list[_Operand],
    addresses: Attending[int],
    grads: Gradients[int] | None,
) -> None:
    scratch: list[Array] = [gpu.empty(count, dtype) for count, _, dtype in numbers]
    for array, (_, number, _) in zip(scratch, numbers, strict=True):
        array.fill(number)
    read, written = _named(addresses, grads)
    places, afterwards = list(map(gpu.address, scratch)), []
    for at, (address, (planned, copy)) in enumerate(
        zip([*read.values(), *written.values()], operands, strict=True)
    ):
        if copy is None:
            places.append(address)
            continue
        scratch.append(gpu.empty(planned.span()[1], np.uint8))
        places.append(gpu.address(scratch[-1]))
        if at < len(read):
            copy(places[-1], address)
        else:
            afterwards.append(functools.partial(copy, address, places[-1]))
    plan(places)
    for copy_back in afterwards:
        copy_back()


@functools.lru_cache(cudnn.CACHED_PLANS)
def _plan(
    library: cudnn.Cudnn,
    inputs: tuple[tuple[str, Layout], ...],
    outputs: tuple[Layout, ...],
    scoring: Scoring,
) -> cudnn.Plan | None:
    names, layouts = zip(*inputs, strict=True)

    def describe(graph: cudnn.Graph, tensors: list[cudnn.GraphTensor]) -> list[cudnn.GraphTensor]:
        given = dict(zip(names, tensors, strict=True))
        given |= {"attn_scale": scoring.scale, "use_causal_mask": scoring.causal}
        given["use_padding_mask"] = "seq_len_q" in given
        if scoring.dropout:
            given["dropout"] = scoring.dropout, given.pop("seed"), given.pop("offset")
        if "dO" in given:
            return list(graph.sdpa_backward(**given))
        return list(graph.sdpa(**given, generate_stats=len(outputs) > 1)[: len(outputs)])

    return library.plan(layouts, outputs, describe)
