"""Convolution: on cuDNN, or else as products of the weights with blocks of unfolded windows.

All three passes relate the same three arrays: x, weight and y. Each writes one of them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import Block, tiles
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Attrs, Op, Spec
from teletensor_protocol.ops import convolution as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda import cudnn_convolution
from teletensor_worker.backends.cuda.cudnn_convolution import Written
from teletensor_worker.backends.layers import Geometry
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import PREPARERS, Kernel
from teletensor_worker.ops.scratch import block_size

Pass: TypeAlias = Callable[[Backend, Geometry, Array, Array, Array], None]

_ALL = slice(None)
_BLOCKS = 8  # Products want larger blocks than elementwise work does.


def _blocks(backend: Backend, x: Array, weight: Array, y: Array) -> Iterator[Block]:
    """Some images and some rows of their results, with not too many windows among them."""
    cells = max(x.shape[1] * math.prod(weight.shape[2:]), y.shape[1]) * math.prod(y.shape[3:])
    count = max(_BLOCKS * block_size(backend) // cells, 1)
    images, height = max(count // y.shape[2], 1), y.shape[2]
    return tiles((len(y), height), (images, count))


def _taps(
    geometry: Geometry, x: Array, weight: Array, y: Array, band: slice
) -> Iterator[tuple[tuple[int | slice, ...], tuple[slice, ...]]]:
    """For each cell of the kernel: its place among the windows, and what it meets of the input."""
    spans = [(band.start, band.stop), *((0, size) for size in y.shape[3:])]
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


def _windows_shape(x: Array, weight: Array, y: Array, band: slice) -> Shape:
    return (*x.shape[:2], *weight.shape[2:], band.stop - band.start, *y.shape[3:])


def _windows(
    backend: Backend, geometry: Geometry, x: Array, weight: Array, y: Array, band: slice
) -> Array:
    """(images, groups, cells of a filter, places)."""
    windows = backend.xp.zeros(_windows_shape(x, weight, y, band), dtypes.widen_half(x.dtype))
    for place, met in _taps(geometry, x, weight, y, band):
        windows[place] = x[met]
    return windows.reshape(len(x), geometry.groups, math.prod(weight.shape[1:]), -1)


def _filters(weight: Array, groups: int) -> Array:
    wide = weight.astype(dtypes.widen_half(weight.dtype), copy=False)
    return wide.reshape(groups, len(weight) // groups, -1)


def _places(y: Array, groups: int) -> Array:
    wide = y.astype(dtypes.widen_half(y.dtype), copy=False)
    return wide.reshape(len(y), groups, y.shape[1] // groups, -1)


def _write_y(backend: Backend, geometry: Geometry, x: Array, weight: Array, y: Array) -> None:
    filters = _filters(weight, geometry.groups)
    for images, band in _blocks(backend, x, weight, y):
        out, windows = y[images, :, band], _windows(backend, geometry, x[images], weight, y, band)
        store(backend, out, (filters @ windows).reshape(out.shape))


def _write_x(backend: Backend, geometry: Geometry, x: Array, weight: Array, y: Array) -> None:
    filters = _filters(weight, geometry.groups).swapaxes(1, 2)
    for images, band in _blocks(backend, x, weight, y):
        if not band.start:
            total = backend.xp.zeros(x[images].shape, filters.dtype)
        windows = filters @ _places(y[images, :, band], geometry.groups)
        windows = windows.reshape(_windows_shape(total, weight, y, band))
        for place, met in _taps(geometry, x, weight, y, band):
            total[met] += windows[place]
        if band.stop == y.shape[2]:
            store(backend, x[images], total)


def _write_weight(backend: Backend, geometry: Geometry, x: Array, weight: Array, y: Array) -> None:
    groups = geometry.groups
    total = _filters(backend.xp.zeros(weight.shape, dtypes.widen_half(x.dtype)), groups)
    for images, band in _blocks(backend, x, weight, y):
        # Images join places, so that the product sums over both.
        windows = _windows(backend, geometry, x[images], weight, y, band).transpose(1, 0, 3, 2)
        grads = _places(y[images, :, band], groups).transpose(1, 2, 0, 3)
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
    fused = backend.gpu and cudnn_convolution.prepare(
        backend.gpu, written, result.dtype, shapes, *options
    )

    def run(outputs: list[Array], inputs: list[Array]) -> None:
        arrays = [*inputs, outputs[0].transpose(order)]
        if fused:
            fused(arrays)
        else:
            write(backend, geometry, *(arrays[at] for at in places))

    return Kernel(run, capturable=bool(fused))


PREPARERS.update(dict.fromkeys(_PASSES, _prepare))
