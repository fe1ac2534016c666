"""Works out which rows a change moves where. No workers.

A table is cut into *stripes* of rows that change on their own: its shards, if every column is cut
alike, or else one stripe of all rows. A stripe grows and shrinks only at its end, so a change
touches no more rows than it is given.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Rows: TypeAlias = npt.NDArray[np.int64]


class Move(NamedTuple):
    """A stripe or a part has `length` rows afterwards, with the rows `sources` at `positions`."""

    length: int
    positions: Rows  # Rising.
    sources: Rows  # Among the given rows, or for a deletion, in the stripe.


def stripes_of(cuts: Sequence[Sequence[int]]) -> Sequence[int]:
    """Their lengths, from those of each column's parts."""
    return cuts[0] if all(cut == cuts[0] for cut in cuts) else [sum(cuts[0])]


def appending(stripes: Sequence[int], count: int) -> list[Move]:
    last = max((at for at, length in enumerate(stripes) if length), default=0)
    shares = [0] * last + _level(stripes[last:], count)
    return _adding(stripes, _NONE, _NONE, np.arange(count), shares)


def upserting(stripes: Sequence[int], count: int, matches: Rows, rows: Rows) -> list[Move]:
    """Each of the table's `rows`, which rise, is replaced by the given row in `matches`."""
    is_new = np.ones(count, bool)
    is_new[matches] = False
    added = np.flatnonzero(is_new)
    return _adding(stripes, matches, rows, added, _level(stripes, len(added)))


def deleting(stripes: Sequence[int], rows: Rows) -> list[Move]:
    """The places of `rows`, which rise, are filled from their stripe's end."""
    moves = []
    for before, (start, own) in zip(stripes, _split(stripes, rows), strict=True):
        dead = rows[own] - start
        length = before - len(dead)
        movers = np.setdiff1d(np.arange(length, before), dead, assume_unique=True)
        moves.append(Move(length, dead[dead < length], movers))
    return moves


def for_parts(move: Move, cut: Sequence[int]) -> list[Move]:
    """One stripe's move, for a column that has it in several parts. Only the last of them grows."""
    moves = []
    for at, start in enumerate(itertools.accumulate(cut[:-1], initial=0)):
        length = max(move.length - start, 0)
        length = length if at == len(cut) - 1 else min(length, cut[at])
        own = slice(*np.searchsorted(move.positions, [start, start + length]))
        moves.append(Move(length, move.positions[own] - start, move.sources[own]))
    return moves


_NONE: Rows = np.empty(0, np.int64)


def _adding(
    stripes: Sequence[int], matches: Rows, rows: Rows, added: Rows, shares: Sequence[int]
) -> list[Move]:
    moves, news = [], np.split(added, np.cumsum(shares)[:-1])
    for before, (start, own), new in zip(stripes, _split(stripes, rows), news, strict=True):
        length = before + len(new)
        positions = np.concatenate([rows[own] - start, np.arange(before, length)])
        moves.append(Move(length, positions, np.concatenate([matches[own], new])))
    return moves


def _split(stripes: Sequence[int], rows: Rows) -> list[tuple[int, slice]]:
    """Each stripe's first row, and which of `rows` lie in it."""
    bounds = itertools.pairwise(itertools.accumulate(stripes, initial=0))
    return [(start, slice(*np.searchsorted(rows, [start, stop]))) for start, stop in bounds]


def _level(lengths: Sequence[int], count: int) -> list[int]:
    """Deals `count` rows out, to the shortest first."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    while (total := count + sum(lengths[at] for at in order)) < len(order) * lengths[order[-1]]:
        order.pop()
    level, extra = divmod(total, len(order))
    shares = [0] * len(lengths)
    for place, at in enumerate(sorted(order)):
        shares[at] = level + (place < extra) - lengths[at]
    return shares
