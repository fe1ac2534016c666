"""Finds the rows that have given keys, without reading the whole key column.

An index is a few sorted runs of (key, row) in host memory. A change only adds pairs, so a pair may
be out of date, and each that a search finds is checked against the column. Runs never change, and
so the versions of a table share them.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Integers: TypeAlias = npt.NDArray[np.int64]  # A uint64 counts by its bits.

RUN_ROWS = 1 << 21  # Sorted in one step, between which other clients are served.
_STALE_SHARE = 0.5  # With so many more pairs than rows, the index is made afresh.
_FEW_PAIRS = 1024


class _Run(NamedTuple):
    keys: Integers
    rows: npt.NDArray[np.unsignedinteger]

    @staticmethod
    def of(keys: Integers, rows: npt.NDArray[np.integer]) -> "_Run":
        order = np.argsort(keys)
        return _Run(keys[order], rows[order].astype(np.min_scalar_type(rows.max())))

    def pairs(self, keys: Integers) -> Integers:
        first = np.searchsorted(self.keys, keys)
        (which,) = np.nonzero(self.keys.take(first, mode="clip") == keys)
        first = first[which]
        counts = np.searchsorted(self.keys, keys[which], "right") - first
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = self.rows[np.repeat(first, counts) + within]
        return np.stack([np.repeat(which, counts), rows.astype(np.int64)])


class KeyIndex(NamedTuple):
    runs: tuple[_Run, ...] = ()
    covered: int = 0  # Every row before this one has its pair.

    def extended(self, keys: Integers) -> "KeyIndex":
        """With the keys of the next rows that it does not cover."""
        rows = np.arange(self.covered, self.covered + len(keys))
        return KeyIndex(self._with(keys, rows), self.covered + len(keys))

    def changed(self, keys: Integers, rows: Integers, covered: int) -> "KeyIndex | None":
        """With new keys in some rows, or None if it is not worth keeping."""
        pairs = len(keys) + sum(len(run.keys) for run in self.runs)
        if pairs > covered * (1 + _STALE_SHARE) + _FEW_PAIRS:
            return None
        return KeyIndex(self._with(keys, rows) if len(keys) else self.runs, covered)

    def find(self, keys: Integers, read: Callable[[Integers], Integers]) -> Integers:
        """Positions in `keys`, over the rows that have them. `read` gives the keys in some rows."""
        order = np.argsort(keys)  # Neighbouring searches then share what the cache holds.
        rising = keys[order]
        found = [np.empty((2, 0), np.int64), *(run.pairs(rising) for run in self.runs)]
        which, rows = np.concatenate(found, axis=1)
        which, rows = order[which[rows < self.covered]], rows[rows < self.covered]
        is_true = read(rows) == keys[which]
        rows, first = np.unique(rows[is_true], return_index=True)
        return np.stack([which[is_true][first], rows])

    def _with(self, keys: Integers, rows: npt.NDArray[np.integer]) -> tuple[_Run, ...]:
        """Short runs of like length are merged, so that there are few."""
        runs = list(self.runs)
        while runs and len(runs[-1].keys) <= min(2 * len(keys), RUN_ROWS - len(keys)):
            last = runs.pop()
            keys = np.concatenate([last.keys, keys])
            rows = np.concatenate([last.rows.astype(np.int64), rows])
        return (*runs, _Run.of(keys, rows))
