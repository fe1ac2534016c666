"""Cuts a shape into blocks, for whatever moves or computes a little at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from teletensor_protocol.layout import Shape

Block: TypeAlias = tuple[slice, ...]  # One slice for each dimension, with a start and a stop.


def blocks(shape: Sequence[int], limit: int) -> Iterable[Block]:
    """Covers `shape` with blocks of at most `limit` elements, or of one if that is 0.

    Each block is an unbroken run of the row-major order, and the blocks come in that order.
    """
    if 0 < math.prod(shape) <= limit:
        return (tuple([slice(0, size) for size in shape]),)
    return tiles(shape, tile_shape(shape, limit))


def runs(length: int, step: int) -> Iterator[slice]:
    """Covers one dimension with slices of `step`, of which the last may be shorter."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def tile_shape(shape: Sequence[int], limit: int, unit: Sequence[int] | None = None) -> Shape:
    """The most whole `unit`s that have at most `limit` elements, or one. Rows are filled first."""
    unit = unit or [1] * len(shape)
    tile = [max(min(step, size), 1) for step, size in zip(unit, shape, strict=True)]
    for dim in reversed(range(len(shape))):
        tile[dim] = max(min(tile[dim] * max(limit // math.prod(tile), 1), shape[dim]), 1)
    return tuple(tile)


def tiles(shape: Sequence[int], tile: Sequence[int]) -> Iterator[Block]:
    """Covers `shape` with blocks of the shape `tile`, which are shorter at the far edges."""
    if len(shape) == 0:
        return iter([()])
    if 0 in shape:
        return iter([])
    rows = runs(shape[0], tile[0])
    if tuple(tile[1:]) == tuple(shape[1:]):
        return zip(rows, *(itertools.repeat(slice(0, size)) for size in shape[1:]), strict=False)
    return ((row, *rest) for row in rows for rest in tiles(shape[1:], tile[1:]))


def shape_of(block: Block) -> Shape:
    return tuple([at.stop - at.start for at in block])


def moved(block: Block, by: Iterable[int]) -> Block:
    return tuple([slice(at.start + n, at.stop + n) for at, n in zip(block, by, strict=True)])
