"""Pooling of (N, C, H, W) arrays. The shape of `out` gives the number of windows."""

import functools
from collections.abc import Iterator

import numpy as np

from teletensor_protocol.blocks import Block
from teletensor_protocol.ops.reduction import HEADROOM
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cpu.elements import computable
from teletensor_worker.backends.cpu.pooling_backward import avg_backward, max_backward
from teletensor_worker.backends.cpu.reduce import first_extreme, reduce
from teletensor_worker.backends.cpu.tiling import Tiling, plan
from teletensor_worker.backends.cpu.windows import CELL_DIMS, Pair, Region, axes_of, regions

__all__ = [
    "avg_backward",
    "avg_forward",
    "max_backward",
    "max_forward",
    "stochastic_forward",
    "stochastic_mean",
]


def max_forward(
    x: Array,
    out: Array,
    indices: Array | None,
    *,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> None:
    """The first maximum wins, unless there is a NaN: then the last NaN does."""
    for region in regions(x, *axes_of(x, out, kernel, stride, padding, dilation)):
        cells = region.cells
        if cells.size == 0:  # dilation can step over the whole input
            out[region.place] = -np.inf
            if indices is not None:
                indices[region.place] = _first_indices(region, x.shape[3])
        elif indices is None:
            reduce(cells, out[region.place], op="amax", dims=CELL_DIMS)
        else:
            for tiling, batch in _batches(region):
                best, position = first_extreme(tiling.tiles(cells, batch, computable), True)
                if (nans := np.isnan(best)).any():
                    backwards = tiling.tiles(np.flip(cells, CELL_DIMS), batch, computable)
                    last = tiling.length - 1 - first_extreme(backwards, True)[1]
                    position = np.where(nans, last, position)
                tiling.store(out[region.place], batch, best)
                tiling.store(indices[region.place], batch, _offsets(region, position, x.shape[3]))
            indices[region.place] += _first_indices(region, x.shape[3])


def avg_forward(
    x: Array, out: Array, *, kernel: Pair, stride: Pair, padding: Pair, count_include_pad: bool
) -> None:
    """Cells in the padding add nothing, but with `count_include_pad` they are counted."""
    for region in regions(x, *axes_of(x, out, kernel, stride, padding)):
        area = region.rows.counted_cells(count_include_pad)
        area *= region.columns.counted_cells(count_include_pad)
        for tiling, batch in _batches(region):
            tiles = functools.partial(tiling.tiles, region.cells, batch, computable)
            means = _sums(tiles()) / area
            if not (is_finite := np.isfinite(means)).all():
                scaled = _sums(tile / HEADROOM for tile in tiles()) / area
                means = np.where(is_finite, means, scaled * HEADROOM)
            tiling.store(out[region.place], batch, means)


def _sums(tiles: Iterator[Array]) -> Array:
    total: Array = functools.reduce(np.add, (tile.sum(axis=1) for tile in tiles))
    return total


def stochastic_forward(
    x: Array, uniform: Array, out: Array, indices: Array | None, *, kernel: Pair, stride: Pair
) -> None:
    """Pick the first cell whose running sum reaches `uniform` times the sum of its window.

    The pick depends on how the sums round, so they are taken strictly in row-major order and in
    the type that the GPU uses.
    """
    for region in regions(x, *axes_of(x, out, kernel, stride)):
        for tiling, batch in _batches(region):
            tiles = functools.partial(tiling.tiles, region.cells, batch, computable)
            total, scale = _last_sums(tiles(), None), None
            if (overflows := np.isinf(total)).any():
                scale = np.where(overflows, 1 / HEADROOM, 1).astype(total.dtype)[:, None]
                total = _last_sums(tiles(), scale)
            threshold = tiling.load(uniform[region.place], batch).astype(total.dtype) * total
            threshold[~(threshold <= total)] = 0  # no cell would reach it: take the first
            value, position = _first_to_reach(tiles(), scale, threshold)
            tiling.store(out[region.place], batch, value)
            if indices is not None:
                tiling.store(indices[region.place], batch, _offsets(region, position, x.shape[3]))
        if indices is not None:
            indices[region.place] += _first_indices(region, x.shape[3])


def _last_sums(tiles: Iterator[Array], scale: Array | None) -> Array:
    for _, running in _running_sums(tiles, scale):
        total = running[:, -1]
    return total


def _running_sums(tiles: Iterator[Array], scale: Array | None) -> Iterator[tuple[Array, Array]]:
    """Each tile, with the running sums of the weights from the start of its rows' windows."""
    carry: Array | int = 0
    for tile in tiles:
        running = _weights(tile if scale is None else tile * scale)
        running[:, 0] += carry
        if running.shape[1] < len(running):  # `cumsum` is slow on short rows
            for column in range(1, running.shape[1]):
                running[:, column] += running[:, column - 1]
        else:
            running.cumsum(axis=1, out=running)
        carry = running[:, -1]
        yield tile, running


def _first_to_reach(
    tiles: Iterator[Array], scale: Array | None, threshold: Array
) -> tuple[Array, Array]:
    value, position = np.empty_like(threshold), np.zeros(len(threshold), np.int64)
    seen = 0
    for tile, running in _running_sums(tiles, scale):
        # Running sums never fall, so the cells that fall short are the ones before the pick.
        short = np.count_nonzero(running < threshold[:, None], axis=1)
        cell = tile[np.arange(len(tile)), np.minimum(short, tile.shape[1] - 1)]
        np.copyto(value, cell, where=position == seen)
        position += short
        seen += tile.shape[1]
    return value, position


def stochastic_mean(x: Array, out: Array, *, kernel: Pair, stride: Pair) -> None:
    """What `stochastic_forward` gives on average: sum(x^2) / sum(x) over the positive cells."""
    for region in regions(x, *axes_of(x, out, kernel, stride)):
        for tiling, batch in _batches(region):
            tiles = functools.partial(tiling.tiles, region.cells, batch, computable)
            total, squares = _weight_sums(tiles())
            means = squares / total
            if (is_wild := (total > 0) & ~((squares > 1e-280) & (squares < np.inf))).any():
                scale = np.where(total > 1, 2.0**-600, 2.0**600)
                sums, squares = _weight_sums(tile * scale[:, None] for tile in tiles())
                means = np.where(is_wild, squares / sums / scale, means)
            tiling.store(out[region.place], batch, np.where(total > 0, means, 0))


def _weight_sums(tiles: Iterator[Array]) -> tuple[Array, Array]:
    """Of the weights, and of their squares."""
    total = squares = np.zeros(())
    for tile in tiles:
        weights = _weights(tile).astype(np.float64, copy=False)
        total = total + weights.sum(axis=1)
        squares = squares + np.einsum("ij,ij->i", weights, weights)
    return total, squares


def _weights(tile: Array) -> Array:
    """A copy of `tile` with zero for negative cells and NaNs."""
    weights: Array = np.maximum(tile, 0)
    np.copyto(weights, 0, where=np.isnan(weights))
    return weights


def _batches(region: Region) -> Iterator[tuple[Tiling, Block]]:
    tiling = plan(region.cells.shape, region.cells.strides, CELL_DIMS, ordered=True)
    return ((tiling, batch) for batch in tiling.batches())


def _first_indices(region: Region, width: int) -> Array:
    """The index within its plane of each window's first cell."""
    rows, columns = region.rows.firsts, region.columns.firsts
    tops = np.arange(rows.start, rows.stop, rows.step)
    indices: Array = tops[:, None] * width + np.arange(columns.start, columns.stop, columns.step)
    return indices


def _offsets(region: Region, position: Array, width: int) -> Array:
    """Turn row-major positions within a window into distances from its first cell's index."""
    down, across = region.rows.offsets, region.columns.offsets
    row = position // len(across)
    offsets: Array = position * across.step + row * (down.step * width - len(across) * across.step)
    return offsets
