"""Adaptive pooling along a sharded dimension, a few windows at a time.

A table of the places in all windows would be larger than the data, and so may one window be.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from typing import TypeAlias

from teletensor._core.tensor import Tensor
from teletensor._ops.indexing import cat
from teletensor._sharded import cuts, moving
from teletensor._sharded.joining import balanced, joined_like
from teletensor.nn._resizing import adaptive_windows
from teletensor_protocol.layout import Shape

_PARTS = 16  # Of a shard.

# Pools a dense tensor along a dim, given the places in each window and which are not repeats.
Pool: TypeAlias = Callable[[Tensor, int, Tensor, Tensor], list[Tensor]]
# Pools all of a dim, and keeps it.
Reduce: TypeAlias = Callable[[Tensor, int], list[Tensor]]


def is_needed(x: Tensor, counts: Shape, *, are_even: bool) -> bool:
    """Windows of one length are ordinary pooling's, unless they are long beside a shard."""
    dim = x.sharded_dim
    if dim is None or dim < x.ndim - len(counts) or x.size <= cuts.GATHERED_ELEMENTS:
        return False
    return not are_even or _are_long(x, counts[dim - x.ndim])


def _are_long(x: Tensor, count: int) -> bool:
    return count < _PARTS * len({shard.device for shard in x.shards})


def well_cut(x: Tensor, rank: int) -> Tensor:
    """A few long rows are cut along their length, since a window's result goes to one worker."""
    longest, dim = max(range(x.ndim - rank, x.ndim), key=x.shape.__getitem__), x.sharded_dim or 0
    is_short = x.shape[dim] < _PARTS * len(x.shards) <= x.shape[longest]
    return balanced(x, longest) if is_short and x.size > cuts.UNSHARDED_ELEMENTS else x


def pooled(x: Tensor, counts: Shape, pool: Pool, reduce: Reduce) -> Tensor:
    """The values alone. The sharded dimension goes first, so that the others meet fewer."""
    x = well_cut(x, len(counts))
    own = x.sharded_dim
    for dim in sorted(range(-len(counts), 0), key=lambda dim: dim + x.ndim != own):
        x = along(x, dim, counts[dim], pool, reduce)[0]
    return x


def along(x: Tensor, dim: int, count: int, pool: Pool, reduce: Reduce) -> list[Tensor]:
    """The values, and any indices along `dim` that the two functions give after them."""
    size = x.shape[dim]
    if x.sharded_dim != dim % x.ndim:
        return pool(x, dim, *adaptive_windows(x.shards[0], size, count))
    rows, are_long = [], _are_long(x, count)
    for windows, span in _groups(x, count, singly=are_long):
        cells = x.narrow(dim, span.start, span.length)
        if are_long:
            cells = cells if len(cells.shards) > 1 else cells.shards[0]
            found = [moving.on(each, span.device) for each in reduce(cells, dim)]
        else:
            cells = moving.on(cells, span.device)
            places, inside = adaptive_windows(cells, size, count, windows)
            found = pool(cells, dim, places - span.start, inside)
            del places, inside
        rows.append([found[0], *(indices + span.start for indices in found[1:])])
    return [cat([joined_like(x, column)], dim) for column in zip(*rows, strict=True)]


def _groups(x: Tensor, count: int, *, singly: bool) -> Iterator[tuple[range, cuts.Span]]:
    """Windows that start in one shard, and the cells that they cover."""
    cut, windows = cuts.cut_of(x), range(count)
    size = cut[-1].stop
    for device, *ends in cut:
        first, stop = (
            bisect.bisect_left(windows, n, key=lambda at: at * size // count) for n in ends
        )
        step = 1 if singly else max(-((first - stop) // _PARTS), 1)
        for start in range(first, stop, step):
            own = range(start, min(start + step, stop))
            yield own, cuts.Span(device, own.start * size // count, -(-own.stop * size // count))
