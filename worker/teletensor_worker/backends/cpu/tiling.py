"""Presenting any reduction as a series of small matrices, with one group to a row.

A *group* is the set of elements that give one output. A *tile* is a matrix that holds the same part
of several groups. Whatever the rank, dims and strides, a reduction has only to reduce a tile along
its rows and to merge the results of successive tiles.

An op written in NumPy makes several passes over its data, each with a temporary. Over a tile that
fits the cache, only the first pass goes to main memory, and scratch does not grow with the input.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from teletensor_protocol.blocks import Block, blocks
from teletensor_worker.backends.base import Array

TILE = 1 << 16
# Tiles are at least this long if the groups are, so that merging costs little next to reducing.
MIN_LENGTH = 64
# NumPy pays for each run of its innermost loop. Runs shorter than this are worth a transposition.
MIN_RUN = 24


@dataclass(frozen=True, slots=True)
class Tiling:
    """How to walk arrays of one shape and layout."""

    length: int  # elements in a group
    output_shape: tuple[int, ...]
    output_axes: tuple[int, ...]  # the order in which the axes of the output are walked
    kept_shape: tuple[int, ...]
    reduced_shape: tuple[int, ...]
    axes: tuple[int, ...]  # the order in which the axes of the input are walked
    groups_per_tile: int
    column_major: bool

    def batches(self) -> Iterator[Block]:
        """The sets of groups that are reduced together."""
        return iter(blocks(self.kept_shape, self.groups_per_tile))

    def tiles(self, x: Array, batch: Block, convert: Callable[[Array], Array]) -> Iterator[Array]:
        """The tiles of one batch, each passed through the elementwise function `convert`."""
        x = x.transpose(self.axes)
        for part in blocks(self.reduced_shape, TILE // self.groups_per_tile):
            if self.column_major:
                tile = x[part + batch]
                yield convert(tile).reshape(math.prod(tile.shape[: len(part)]), -1).T
            else:
                tile = x[batch + part]
                yield convert(tile).reshape(math.prod(tile.shape[: len(batch)]), -1)

    def load(self, source: Array, batch: Block) -> Array:
        """One element per group of the batch, from an array of the output's shape."""
        return source.transpose(self.output_axes)[batch].ravel()

    def store(self, out: Array, batch: Block, results: Array) -> None:
        """Write one result per group of the batch, rounding it to the dtype of `out`."""
        target = out.reshape(self.output_shape).transpose(self.output_axes)
        target[batch] = results.reshape(target[batch].shape)


@functools.lru_cache(maxsize=256)
def plan(
    shape: tuple[int, ...], strides: tuple[int, ...], dims: tuple[int, ...], ordered: bool = False
) -> Tiling:
    """Tile a non-empty array. If `ordered`, a group's elements come in row-major order."""
    others = [axis for axis in range(len(shape)) if axis not in dims]
    kept = memory_order(strides, others)
    reduced = list(dims) if ordered else memory_order(strides, dims)
    length = math.prod(shape[axis] for axis in dims)

    # Grow the tile from the innermost axis outwards, so that it reads long runs of memory.
    inner_first = [a for a in reversed(memory_order(strides, range(len(shape)))) if shape[a] > 1]
    most_groups = max(1, TILE // min(length, MIN_LENGTH))
    groups = size = 1
    for axis in inner_first:
        extent = min(shape[axis], TILE // size)
        if axis not in dims:
            extent = min(extent, most_groups // groups)
            groups *= extent
        size *= extent

    across = min(groups, _run(shape, strides, kept))
    along = min(TILE // groups, _run(shape, strides, reduced))
    column_major = across > along if min(across, along) < MIN_RUN else inner_first[0] not in dims
    return Tiling(
        length=length,
        output_shape=tuple(shape[axis] for axis in others),
        output_axes=tuple(others.index(axis) for axis in kept),
        kept_shape=tuple(shape[axis] for axis in kept),
        reduced_shape=tuple(shape[axis] for axis in reduced),
        axes=(*reduced, *kept) if column_major else (*kept, *reduced),
        groups_per_tile=groups,
        column_major=column_major,
    )


def _run(shape: tuple[int, ...], strides: tuple[int, ...], axes: list[int]) -> int:
    """How many elements a row-major walk over `axes` covers before its step changes."""
    run = step = 1
    for axis in reversed(axes):
        if run == 1:
            step = strides[axis]
        elif shape[axis] > 1 and strides[axis] != step * run:
            break
        run *= shape[axis]
    return run


def memory_order(strides: Sequence[int], axes: Iterable[int]) -> list[int]:
    """Sort `axes` so that a row-major walk over them moves through memory in the smallest steps."""
    return sorted(axes, key=lambda axis: -abs(strides[axis]))
