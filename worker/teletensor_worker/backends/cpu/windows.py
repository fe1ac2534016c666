"""Pooling windows as strided views, which makes forward pooling a reduction.

Nothing is padded. Instead the output is cut into *regions* whose windows all lose the same cells
to the border: one large region inside, and thin ones round the edge.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from numpy.lib.stride_tricks import as_strided

from teletensor_protocol.blocks import Block
from teletensor_worker.backends.base import Array

Pair: TypeAlias = tuple[int, int]
CELL_DIMS = (4, 5)


@dataclass(frozen=True, slots=True)
class Run:
    """Neighbouring windows along one axis that are clipped alike."""

    windows: slice
    firsts: range  # the first cell of each window
    offsets: range  # a window's cells, from its first
    padded_cells: int  # with those in the padding, but not those that hang over beyond it

    def counted_cells(self, count_include_pad: bool) -> int:
        """What an average divides by."""
        return self.padded_cells if count_include_pad else len(self.offsets)


@dataclass(frozen=True, slots=True)
class Axis:
    """The windows along the height or the width."""

    size: int
    pooled: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        """From a window's first cell to its last, inclusive."""
        return (self.kernel - 1) * self.dilation + 1

    def part(self, windows: slice) -> "Axis":
        """Only these windows, renumbered from 0. Their cells stay; their `padded_cells` do not."""
        first, stop, _ = windows.indices(self.pooled)
        return replace(self, pooled=stop - first, padding=self.padding - first * self.stride)

    def runs(self) -> Iterator[Run]:
        """All whole windows as one run, and each clipped window as a run of its own."""
        window = 0
        while window < self.pooled:
            start = window * self.stride - self.padding
            first = start if start >= 0 else start % self.dilation
            offsets = range(0, min(start + self.span, self.size) - first, self.dilation)
            count = 1
            if len(offsets) == self.kernel:
                count = min(
                    (self.size - self.span - start) // self.stride + 1, self.pooled - window
                )
            yield Run(
                windows=slice(window, window + count),
                firsts=range(first, first + count * self.stride, self.stride),
                offsets=offsets,
                padded_cells=min(self.span, self.size + self.padding - start),
            )
            window += count


def axes_of(
    x: Array,
    pooled: Array,
    kernel: Pair,
    stride: Pair,
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
) -> tuple[Axis, Axis]:
    """The geometry down and across the planes of `x`."""
    down, across = map(Axis, x.shape[2:], pooled.shape[2:], kernel, stride, padding, dilation)
    return down, across


@dataclass(frozen=True, slots=True)
class Region:
    """A rectangle of windows, in every plane."""

    rows: Run
    columns: Run
    cells: Array  # (N, C, windows down, windows across, cells down, cells across)

    @property
    def place(self) -> Block:
        """Where the region lies in the output."""
        return (slice(None), slice(None), self.rows.windows, self.columns.windows)


def regions(x: Array, down: Axis, across: Axis) -> Iterator[Region]:
    """Cover the output with regions. There are none if `x` has no planes."""
    if x.size == 0:
        return
    for rows, columns in itertools.product(down.runs(), across.runs()):
        shape, strides = list(x.shape[:2]), list(x.strides[:2])
        walks = (rows.firsts, columns.firsts, rows.offsets, columns.offsets)
        for walk, step in zip(walks, x.strides[2:] * 2, strict=True):
            shape.append(len(walk))
            strides.append(walk.step * step if len(walk) > 1 else 0)
        corner = x[:, :, rows.firsts.start :, columns.firsts.start :]
        yield Region(rows, columns, as_strided(corner, shape, strides, writeable=False))
