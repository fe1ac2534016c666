"""Packs temporaries into one block, so that those which live at the same time share no byte."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_GRAIN = 256  # What cuBLAS and cuDNN like their operands aligned to.
_WORTH_CARE = 1 << 20
_MOST_WITH_CARE = 2048  # That takes time in the square of their number.


class Life(NamedTuple):
    first: int  # The task that makes it.
    last: int
    nbytes: int


class Packing(NamedTuple):
    offsets: list[int]
    nbytes: int


def rounded(nbytes: int) -> int:
    return -(-max(nbytes, 1) // _GRAIN) * _GRAIN


def pack(lives: Sequence[Life]) -> Packing:
    """`lives` are in the order of their births."""
    quick = _in_order(lives)
    if not _WORTH_CARE <= quick.nbytes < 2**50 or len(lives) < 3:
        return quick
    by_size = sorted(range(len(lives)), key=lambda at: -lives[at].nbytes)
    large, small = by_size[:_MOST_WITH_CARE], sorted(by_size[_MOST_WITH_CARE:])
    below = _largest_first([lives[at] for at in large])
    above = _in_order([lives[at] for at in small])
    if below.nbytes + above.nbytes >= quick.nbytes:
        return quick
    offsets = dict(zip(large, below.offsets, strict=True))
    offsets |= {at: below.nbytes + start for at, start in zip(small, above.offsets, strict=True)}
    return Packing([offsets[at] for at in range(len(lives))], below.nbytes + above.nbytes)


def _largest_first(lives: Sequence[Life]) -> Packing:
    """Each takes the lowest gap among those that it meets, so no small one splits a large gap."""
    firsts, lasts, sizes = np.array(lives, np.int64).T
    starts = np.zeros_like(sizes)
    for at, (first, last, nbytes) in enumerate(lives):
        met = np.flatnonzero((firsts[:at] <= last) & (lasts[:at] >= first))
        met = met[np.argsort(starts[met])]
        floors = np.concatenate(([0], np.maximum.accumulate(starts[met] + sizes[met])))
        fits = np.append(starts[met] - floors[:-1] >= nbytes, True)
        starts[at] = floors[fits.argmax()]
    return Packing(starts.tolist(), int((starts + sizes).max()))


def _in_order(lives: Sequence[Life]) -> Packing:
    heap, offsets, now = _Heap(), [], 0
    ending = defaultdict[int, list[tuple[int, int]]](list)
    for first, last, nbytes in lives:
        for moment in range(now, first):
            for start, stop in ending.pop(moment, ()):
                heap.give_back(start, stop)
        now = first
        offsets.append(start := heap.take(nbytes))
        ending[last].append((start, start + nbytes))
    return Packing(offsets, heap.size)


class _Heap:
    """Best fit, with neighbouring holes joined."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # Size and start, in order.
        self._stops: dict[int, int] = {}  # By start.
        self._starts: dict[int, int] = {}  # By stop.

    def take(self, nbytes: int) -> int:
        at = bisect.bisect_left(self._holes, (nbytes, 0))
        if at < len(self._holes):
            size, start = self._holes[at]
            self._remove(start)
            if size > nbytes:
                self._insert(start + nbytes, start + size)
            return start
        start = self._starts.get(self.size, self.size)
        if start < self.size:
            self._remove(start)
        self.size = start + nbytes
        return start

    def give_back(self, start: int, stop: int) -> None:
        if stop in self._stops:
            stop = self._remove(stop)
        if start in self._starts:
            self._remove(start := self._starts[start])
        self._insert(start, stop)

    def _insert(self, start: int, stop: int) -> None:
        bisect.insort(self._holes, (stop - start, start))
        self._stops[start], self._starts[stop] = stop, start

    def _remove(self, start: int) -> int:
        stop = self._stops.pop(start)
        del self._starts[stop], self._holes[bisect.bisect_left(self._holes, (stop - start, start))]
        return stop
