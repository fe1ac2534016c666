"""Convolution: on cuDNN, or else as products of the weights with blocks of unfolded windows.

All three passes relate the same three arrays: x, weight and y. Each writes one of them.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import Block, blocks, shape_of
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Attrs, Op, Spec
from teletensor_protocol.ops import convolution as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda import cudnn_convolution
from teletensor_worker.backends.cuda.cudnn_convolution import Written
from teletensor_worker.backends.layers import Geometry
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import PREPARERS, Kernel
from teletensor_worker.ops.tiling import WORTHWHILE

Pass: TypeAlias = Callable[[Backend, Geometry, Array, Array, Array], None]

_ALL = slice(None)
_BLOCKS = 8  # Products want larger blocks than elementwise work does.
_BLOCKS_AT_ONCE = 5  # The windows, their product, the last block's, and copies in another order.


def _wide_bytes(x: Array) -> int:
    return int(x.size) * dtypes.widen_half(x.dtype).itemsize


def _blocks(backend: Backend, x: Array, weight: Array, y: Array, kept: int) -> Iterable[Block]:
    """Some images and some places in their results, with not too many windows among them.

    The pass needs `kept` bytes besides.
    """
    scratch.room.claim(kept)
    itemsize, room = dtypes.widen_half(x.dtype).itemsize, scratch.room.get()
    fitting = max(room - kept, scratch.ALLOWANCE // 4) // (_BLOCKS_AT_ONCE * itemsize)
    places = math.prod(y.shape[2:])
    cells = max(x.shape[1] * math.prod(weight.shape[2:]), y.shape[1], x[0].size // places)
    count = min(_BLOCKS * scratch.block_size(backend), fitting) // cells
    return blocks((len(y), *y.shape[2:]), count)


def _taps(
    geometry: Geometry, x: Array, weight: Array, band: Block
) -> Iterator[tuple[tuple[int | slice, ...], tuple[slice, ...]]]:
    """For each cell of the kernel: its place among the windows, and what it meets of the input."""
    spans = [(span.start, span.stop) for span in band]
    axes = []
    steps = zip(spans, x.shape[2:], weight.shape[2:], *geometry[:3], strict=True)
    for (start, stop), size, kernel, stride, padding, dilation in steps:
        axis = []
        for cell in range(kernel):
            shift = cell * dilation - padding
            first, end = max(start, -(shift // stride)), min(stop, (size - 1 - shift) // stride + 1)
            if first < end:
                met = slice(first * stride + shift, (end - 1) * stride + shift + 1, stride)
                axis.append((cell, slice(first - start, end - start), met))
        axes.append(axis)
    for tap in itertools.product(*axes):
        cells, places, met_cells = zip(*tap, strict=True)
        yield (_ALL, _ALL, *cells, *places), (_ALL, _ALL, *met_cells)


def _windows_shape(x: Array, weight: Array, band: Block) -> Shape:
    return (*x.shape[:2], *weight.shape[2:], *shape_of(band))


def _windows(backend: Backend, geometry: Geometry, x: Array, weight: Array, band: Block) -> Array:
    """(images, groups, cells of a filter, places)."""
    windows = backend.xp.zeros(_windows_shape(x, weight, band), dtypes.widen_half(x.dtype))
    for place, met in _taps(geometry, x, weight, band):
        windows[place] = x[met]
    return windows.reshape(len(x), geometry.groups, math.prod(weight.shape[1:]), -1)


def _bytes_of_filters(weight: Array) -> int:
    is_ready = weight.flags.c_contiguous and weight.dtype not in dtypes.HALF
    return 0 if is_ready else _wide_bytes(weight)


def _filters(weight: Array, groups: int) -> Array:
    wide = weight.astype(dtypes.widen_half(weight.dtype), copy=False)
    return wide.reshape(groups, len(weight) // groups, -1)


def _places(y: Array, groups: int) -> Array:
    wide = y.astype(dtypes.widen_half(y.dtype), copy=False)
    return wide.reshape(len(y), groups, y.shape[1] // groups, -1)


def _write_y(backend: Backend, geometry: Geometry, x: Array, weight: Array, y: Array) -> None:
    parts = _blocks(backend, x, weight, y, _bytes_of_filters(weight))
    filters = _filters(weight, geometry.groups)
    for block in parts:
        images, band = block[0], block[1:]
        out, windows = y[images, :, *band], _windows(backend, geometry, x[images], weight, band)
        store(backend, out, (filters @ windows).reshape(out.shape))


def _write_x(backend: Backend, geometry: Geometry, x: Array, weight: Array, y: Array) -> None:
    # Windows overlap, so whole images are summed apart, unless they are their own best place.
    in_place = x.dtype not in dtypes.HALF and x.flags.c_contiguous
    kept = _bytes_of_filters(weight) + (0 if in_place else _wide_bytes(x[0]))
    parts = _blocks(backend, x, weight, y, kept)
    filters = _filters(weight, geometry.groups).swapaxes(1, 2)
    for images, group in itertools.groupby(parts, lambda block: block[0]):
        total = x[images] if in_place else backend.xp.empty(x[images].shape, filters.dtype)
        total.fill(0)
        for band in (block[1:] for block in group):
            windows = filters @ _places(y[images, :, *band], geometry.groups)
            windows = windows.reshape(_windows_shape(total, weight, band))
            for place, met in _taps(geometry, x, weight, band):
                total[met] += windows[place]
        if not in_place:
            store(backend, x[images], total)
        del total


def _write_weight(backend: Backend, geometry: Geometry, x: Array, weight: Array, y: Array) -> None:
    groups, parts = geometry.groups, _blocks(backend, x, weight, y, 2 * _wide_bytes(weight))
    total = _filters(backend.xp.zeros(weight.shape, dtypes.widen_half(x.dtype)), groups)
    for block in parts:
        images, band = block[0], block[1:]
        # Images join places, so that the product sums over both.
        windows = _windows(backend, geometry, x[images], weight, band).transpose(1, 0, 3, 2)
        grads = _places(y[images, :, *band], groups).transpose(1, 2, 0, 3)
        total += grads.reshape(*total.shape[:2], -1) @ windows.reshape(groups, -1, total.shape[2])
    store(backend, weight, total.reshape(weight.shape))


# Where x, weight and y are among a row's two inputs and its output.
_PASSES: dict[Op, tuple[Written, Pass, Shape]] = {
    rows.convolution: ("y", _write_y, (0, 1, 2)),
    rows.convolution_backward_input: ("x", _write_x, (2, 1, 0)),
    rows.convolution_backward_weight: ("weight", _write_weight, (1, 2, 0)),
}


def _prepare(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
    written, write, places = _PASSES[op]
    geometry = Geometry(*(attrs[name] for name in Geometry._fields))
    (result,), rank = op.infer(specs, attrs), len(specs[0].shape)
    order = (0, rank - 1, *range(1, rank - 1)) if attrs["channels_last"] else tuple(range(rank))
    shapes = (*(spec.shape for spec in specs), tuple(result.shape[dim] for dim in order))
    if any(0 in shape for shape in shapes):
        return Kernel(lambda outputs, inputs: outputs[0].fill(0), capturable=True)
    options = geometry, attrs["channels_last"], attrs["tf32"]
    gpu = backend.gpu

    def on_cudnn(*shapes: Shape) -> cudnn_convolution.Pass | None:
        if gpu is None:
            return None
        return cudnn_convolution.prepare(gpu, written, result.dtype, shapes, *options)

    def run_within_room(fused: cudnn_convolution.Pass | None, arrays: list[Array]) -> None:
        """cuDNN takes fewer images at a time while that helps. Products need the least of all."""
        room = scratch.room.get()
        if fused and (fused.most_scratch <= room or fused.scratch(arrays) <= room):
            fused(arrays)
            return
        if fused and written != "weight" and len(arrays[0]) > 1:
            (read, weight, out), middle = arrays, (len(arrays[0]) + 1) // 2
            halves = [[read[at], weight, out[at]] for at in (slice(middle), slice(middle, None))]
            passes = [on_cudnn(*(x.shape for x in half)) for half in halves]
            if passes[0] and passes[0].scratch(halves[0]) <= WORTHWHILE * fused.scratch(arrays):
                for each, half in zip(passes, halves, strict=True):
                    run_within_room(each, half)
                return
        write(backend, geometry, *(arrays[at] for at in places))

    def run(outputs: list[Array], inputs: list[Array]) -> None:
        run_within_room(whole, [*inputs, outputs[0].transpose(order)])

    whole = on_cudnn(*shapes)
    return Kernel(run, capturable=bool(whole))


PREPARERS.update(dict.fromkeys(_PASSES, _prepare))
