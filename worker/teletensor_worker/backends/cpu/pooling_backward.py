"""Backward pooling: from a gradient of the pooled shape to `out`, of the input's shape.

Windows overlap, so the 16-bit types are added up in float32 copies of whole planes and rounded
once. All other scratch memory covers only a block of windows.
"""

from collections.abc import Iterator

import numpy as np

from teletensor_protocol.blocks import Block, blocks
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cpu.elements import computable, compute_dtype
from teletensor_worker.backends.cpu.windows import Axis, Pair, axes_of

BLOCK = 1 << 17


def max_backward(
    grad: Array,
    indices: Array,
    out: Array,
    *,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> None:
    """Add each gradient to the cell that `indices` names, if that is a cell of its own window."""
    if out.size == 0:
        return
    down, across = axes_of(out, grad, kernel, stride, padding, dilation)
    for planes, sums in _accumulate(out):
        starts = np.arange(0, sums.size, down.size * across.size).reshape(*sums.shape[:2], 1, 1)
        for rows, columns in blocks(grad.shape[2:], BLOCK):
            cells = indices[planes][:, :, rows, columns]
            shares = computable(grad[planes][:, :, rows, columns])
            valid = _in_own_window(cells, down.part(rows), across.part(columns))
            cells = cells + starts
            if not valid.all():
                cells, shares = cells[valid], shares[valid]
            np.add.at(sums.ravel(), cells.ravel(), shares.ravel())


def _in_own_window(indices: Array, down: Axis, across: Axis) -> Array:
    width = across.size
    tops, lefts, heights, widths = np.empty((4, down.pooled, across.pooled), np.int64)
    tops.T[...], heights.T[...] = _extents(down)
    lefts[...], widths[...] = _extents(across)
    distance = (indices - (tops * width + lefts)).view(np.uint64)  # wraps round if negative
    limits = (heights * width).view(np.uint64)
    valid: Array = distance < limits
    # The distances that pass are short, so a narrow type will do to split them into rows and
    # columns. Division is much faster there.
    narrow = np.min_scalar_type(max(int(limits.max()), width, down.dilation, across.dilation))
    column = distance.astype(narrow)
    row = column // width
    column -= row * width
    valid &= column < widths.astype(narrow)
    if down.dilation > 1 or across.dilation > 1:
        valid &= (row % down.dilation == 0) & (column % across.dilation == 0)
    return valid


def _extents(axis: Axis) -> tuple[Array, Array]:
    """Each window's first cell, and the distance from there to just past its last."""
    firsts, extents = np.empty((2, axis.pooled), np.int64)
    for run in axis.runs():
        firsts[run.windows] = np.arange(run.firsts.start, run.firsts.stop, run.firsts.step)
        extents[run.windows] = run.offsets[-1] + 1 if run.offsets else 0
    return firsts, extents


def _accumulate(out: Array) -> Iterator[tuple[Block, Array]]:
    """Blocks of planes, each with zeros to add into. Those then become that block of `out`."""
    dtype = compute_dtype(out.dtype)
    for planes in blocks(out.shape[:2], BLOCK // (out.shape[2] * out.shape[3])):
        target = out[planes]
        sums = target if dtype == out.dtype else np.empty(target.shape, dtype)
        sums.view(np.uint8).fill(0)
        yield planes, sums
        if sums is not target:
            target[...] = sums


def avg_backward(
    grad: Array, out: Array, *, kernel: Pair, stride: Pair, padding: Pair, count_include_pad: bool
) -> None:
    """Share each gradient out evenly over its window: first across, then down."""
    if out.size == 0:
        return
    down, across = axes_of(out, grad, kernel, stride, padding)
    dtype = compute_dtype(out.dtype)
    heights, widths = (_counted_cells(axis, count_include_pad, dtype) for axis in (down, across))
    moves_across = _moves(across)
    parts = blocks([down.pooled], BLOCK // across.size)
    bands = [(rows, _moves(down.part(rows))) for (rows,) in parts]
    for planes, sums in _accumulate(out):
        for rows, moves_down in bands:
            shares = computable(grad[planes][:, :, rows]) / np.outer(heights[rows], widths)
            spread = np.zeros((*shares.shape[:3], across.size), dtype)
            for windows, cells in moves_across:
                spread[..., cells] += shares[..., windows]
            for windows, cells in moves_down:
                sums[:, :, cells] += spread[:, :, windows]


def _counted_cells(axis: Axis, count_include_pad: bool, dtype: DType) -> Array:
    counts = np.empty(axis.pooled, dtype)
    for run in axis.runs():
        counts[run.windows] = run.counted_cells(count_include_pad)
    return counts


def _moves(axis: Axis) -> list[tuple[slice, slice]]:
    """Few pairs of slices (windows, cells) that together join every window to each of its cells."""
    moves = []
    for run in axis.runs():
        firsts, length = run.firsts, len(run.offsets)
        if len(firsts) <= length:
            for window, first in enumerate(firsts, run.windows.start):
                moves.append((slice(window, window + 1), slice(first, first + length)))
        else:
            for offset in run.offsets:
                cells = slice(firsts[0] + offset, firsts[-1] + offset + 1, firsts.step)
                moves.append((run.windows, cells))
    return moves
