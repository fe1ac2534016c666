"""Finds places in the order of a whole line, of which each shard has sorted its own part.

The value in a place is the greatest that has no more than so many elements below it. Each round
tries a batch of values, which shards count by bisection, and so learns some of its bits. The number
of rounds depends on the dtype's width and not on the data, and the master waits for none of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from teletensor._core.dense import Dense
from teletensor._core.dispatch import call, wrap
from teletensor._sharded import cuts, moving
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import creation, order

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_LEAST_BITS, _MOST_BITS = 2, 11  # That a round finds.
_MOST_TRIALS = 1 << 12  # In a round, over all lines and places.
_ROUND_DIVISOR = 8  # A round tries so many times fewer than there is room for, if it can.
_SPARE_COUNTS = 6  # The merging worker's temporaries, besides the counts of each run.


def _affordable_trials(nbytes: int, runs: int) -> int:
    """So many that the counts of a round take half as much room as a run."""
    return nbytes // runs // 2 // (dtypes.int64.itemsize * (runs + _SPARE_COUNTS))


def is_worth_counting(x: Tensor, places: int) -> bool:
    """Whether counts for so many `places`, over all lines, are small beside the shards of `x`."""
    return places << _LEAST_BITS <= _affordable_trials(x.nbytes, len(x.shards))


def _value_of(keys: Tensor, dtype: DType) -> Tensor:
    """Keys are the signed integers of the dtype's width, and rise with the values."""
    least = -1 << (8 * dtype.itemsize - 1)
    if dtype == dtypes.bool_:
        return keys >= 0
    if dtype in dtypes.INTEGER:
        return (keys if dtype in dtypes.SIGNED else keys + least).to(dtype)
    signed = np.dtype(f"i{dtype.itemsize}")
    keys = keys.clamp_min(-int(np.array(np.inf, dtype).view(signed)))  # Above it, all are NaN.
    bits = cast(Dense, (least - keys).where(keys < 0, keys).to(signed)._data)
    return wrap(bits.restride(bits.layout._replace(dtype=dtype)))


class SortedRuns:
    """One ascending run from each shard, in their order. A line is the last dimension.

    Ranks count from 0 and are dense, with a vector for each line. Answers come to their worker.
    """

    def __init__(self, runs: Sequence[Tensor], lengths: Tensor | None = None) -> None:
        """If the runs are padded, `lengths` has those of each without that."""
        self._lengths = lengths
        self._runs = runs
        self._dtype = runs[0].dtype
        self.length = sum(run.shape[-1] for run in runs)

    def counts(self, values: Tensor, *, right: bool) -> Tensor:
        """For each run, how many elements are below each value, or with `right` not above it."""
        copies = moving.on_each(values, [cuts.device_of(run) for run in self._runs])
        pairs = zip(self._runs, copies, strict=True)
        found = [call(order.searchsorted, pair, {"right": right})[0] for pair in pairs]
        return moving.stacked_on(found, cuts.device_of(values))

    def values_at(self, ranks: Tensor) -> Tensor:
        """A zero may lose its sign."""
        affordable = _affordable_trials(sum(run.nbytes for run in self._runs), len(self._runs))
        most = (
            min(affordable // _ROUND_DIVISOR, _MOST_TRIALS) // max(ranks.size, 1)
        ).bit_length() - 1
        width = 8 * self._dtype.itemsize
        rounds = math.ceil(width / min(max(most, _LEAST_BITS), _MOST_BITS))
        ranks = ranks.unsqueeze(-1)
        keys = ranks.new_full(ranks.shape, -1 << (width - 1))
        for turn in reversed(range(rounds)):
            shift, top = width * turn // rounds, width * (turn + 1) // rounds
            attrs = {"count": 1 << (top - shift), "dtype": dtypes.int64}
            trials = keys + (call(creation.arange, [0, 1], attrs, device=ranks.device)[0] << shift)
            below = self.counts(_value_of(trials, self._dtype).flatten(-2), right=False).sum(0)
            keys = trials.gather(-1, (below.view(trials.shape) <= ranks).sum(-1, True) - 1)
        return _value_of(keys, self._dtype).squeeze(-1)

    def shares(self, ranks: Tensor, *, descending: bool = False) -> tuple[Tensor, Tensor]:
        """For each run, how many of its elements a stable sort puts before each rank.

        Also whether it holds the element that goes there. Among ties, earlier runs come first.
        """
        values = self.values_at((self.length - 1 - ranks).clamp_min(0) if descending else ranks)
        before, through = (self.counts(values, right=right) for right in (False, True))
        ties = (through if self._lengths is None else through.minimum(self._lengths)) - before
        if descending:
            lengths = np.array([run.shape[-1] for run in self._runs], np.int64)
            before = -(through - lengths.reshape(-1, *[1] * ranks.ndim))
        wanted = ranks - before.sum(0) - (ties.cumsum(0) - ties)
        return before + wanted.clamp_min(0).minimum(ties), (wanted >= 0) & (wanted < ties)
