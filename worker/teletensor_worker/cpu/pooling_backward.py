"""Backward pooling: from a gradient of the pooled shape to `out`, of the input's shape.

Both passes work on a few whole planes at a time, so their scratch memory is at most a few times
the output.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from teletensor_worker.cpu.blocks import Array, Block, blocks
from teletensor_worker.cpu.elements import computable, compute_dtype
from teletensor_worker.cpu.windows import Axis, Pair, axes_of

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
    width, area = across.size, down.size * across.size
    tops, heights = _extents(down)
    lefts, widths = _extents(across)
    # A cell of a window lies only a little after its first, so the division that splits that
    # distance into rows and columns can be done in a narrow type, where it is much faster.
    firsts = tops[:, None] * width + lefts
    limits = np.repeat(heights * width, across.pooled).reshape(firsts.shape).view(np.uint64)
    narrow = np.min_scalar_type(max(int(limits.max()), width, *dilation))
    widths = np.tile(widths.astype(narrow), (down.pooled, 1))

    for planes, sums in _accumulate(out):
        starts = np.arange(0, sums.size, area).reshape(*sums.shape[:2], 1, 1)
        for part in blocks(firsts.shape, BLOCK):
            cells, shares = indices[planes + part], computable(grad[planes + part])
            distance = (cells - firsts[part]).view(np.uint64)  # wraps round if negative
            valid = distance < limits[part]
            column = distance.astype(narrow)
            row = column // width
            column -= row * width
            valid &= column < widths[part]
            if dilation != (1, 1):
                valid &= (row % down.dilation == 0) & (column % across.dilation == 0)
            cells = cells + starts
            if not valid.all():
                cells, shares = cells[valid], shares[valid]
            np.add.at(sums.ravel(), cells.ravel(), shares.ravel())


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
    areas = np.outer(*(_counted_cells(axis, count_include_pad, dtype) for axis in (down, across)))
    moves_down, moves_across = _moves(down), _moves(across)
    for planes, sums in _accumulate(out):
        shares = computable(grad[planes]) / areas
        rows = np.zeros((*shares.shape[:3], across.size), dtype)
        for windows, cells in moves_across:
            rows[..., cells] += shares[..., windows]
        for windows, cells in moves_down:
            sums[:, :, cells] += rows[:, :, windows]


def _counted_cells(axis: Axis, count_include_pad: bool, dtype: np.dtype[Any]) -> Array:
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
