"""Selecting and sorting along the sharded dimension. Each shard first sorts its own part.

A selection then moves only counts. A sort uses the same counts to find where the result's even cuts
fall in each shard, so every element moves once and no input, however tied, can upset the balance.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from teletensor._base import sites
from teletensor._core.dispatch import call, is_offered, wrap
from teletensor._sharded import cuts, merging, moving
from teletensor._sharded.cuts import Partition, Pieces
from teletensor._sharded.job import Job, across
from teletensor._sharded.runs import SortedRuns, is_worth_counting
from teletensor._sharded.shortlists import shortlists
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import order, selection

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_SHORT_SLICE = 1 << 10  # In elements. A shorter one is not worth a transfer of its own.
_MODE_ROUNDS = 4  # A mode's result is tiny, so only this part of a share may be received at once.


def _ranked(x: Tensor, k: int, largest: bool) -> list[Tensor]:
    return call(order.topk, [x], {"k": k, "dim": x.ndim - 1, "largest": largest})


def ascending(x: Tensor) -> Tensor:
    if is_offered(selection.sort_values, x):
        return call(selection.sort_values, [x])[0]
    return _ranked(x, x.shape[-1], largest=False)[0]


def lines_of(x: Tensor, dim: int) -> Tensor | None:
    """`x` with `dim` last, if that is spread over shards that are worth leaving where they are."""
    if x.sharded_dim != dim or len(cuts.filled(x)) < 2 or x.size <= cuts.GATHERED_ELEMENTS:
        return None
    return x.movedim(dim, -1)


def _shards(x: Tensor) -> list[Tensor]:
    return [shard for _, shard in cuts.filled(x)]


def _ranks(x: Tensor, ranks: Sequence[int]) -> Tensor:
    """The same for each line."""
    vector = wrap(cuts.home_of(x)._upload(np.array(ranks, np.int64), dtypes.int64))
    return vector.expand(*x.shape[:-1], -1)


def are_dealt_whole(job: Job, x: Tensor) -> bool:
    """Whether the lines are better given out whole, by cutting along another dimension."""
    count, lines = len(job.helpers), max(x.shape[:-1], default=1)
    is_even = cuts.divides_evenly(lines, count)
    return lines > 1 and (is_even or (lines >= count and x.shape[-1] < _SHORT_SLICE * count**2))


def compact(job: Job, x: Tensor) -> Tensor:
    """Each shard sends to each worker, so very many shards are first joined into one for each."""
    if len(x.shards) <= 2 * len(job.workers):
        return x
    cut = cuts.even_cut(job.helpers, x.shape[-1])
    return merging.joined(job, x.ndim - 1, cuts.recut(x, x.ndim - 1, cut))


def bounds_of(x: Tensor, runs: Sequence[Tensor], cut: Partition, descending: bool) -> HostArray:
    """Where the cuts fall, by run, line and cut. It waits for them."""
    ranks = _ranks(x, [0, *(span.stop for span in cut)])
    return SortedRuns(runs).shares(ranks, descending=descending)[0].numpy()


def _dealt(runs: Sequence[Tensor], bounds: HostArray, cut: Partition) -> list[Tensor]:
    """For each span, its part of each run, end to end. So ties stay in the order of the shards."""
    batch, received = runs[0].shape[:-1], []
    lines = [
        (run[line], bounds[at][line]) for line in np.ndindex(batch) for at, run in enumerate(runs)
    ]
    with moving.Shipment() as shipment:
        for at, span in enumerate(cut):
            slices = [line[int(ends[at]) : int(ends[at + 1])] for line, ends in lines]
            received.append(shipment.join(slices, 0, span.device))
    return [x.reshape(*batch, span.length) for x, span in zip(received, cut, strict=True)]


@across(order.topk)
def _topk(job: Job) -> list[Pieces] | None:
    k, dim, largest = (job.attrs[name] for name in ("k", "dim", "largest"))
    x = job.inputs[0]
    filled = cuts.filled(x)
    candidates = sum([min(k, stop - start) for (_, start, stop), _ in filled])
    candidates *= x.size // max(x.shape[dim], 1)
    if len(filled) < 2:
        return None
    if candidates < x.size and candidates <= max(
        x.size // len(filled) // 8, cuts.GATHERED_ELEMENTS
    ):
        return _best_of_candidates(job)
    if (lines := lines_of(x, dim)) is None:
        results = call(job.op, [moving.on(x, cuts.home_of(x))], job.attrs)
        if k < x.shape[dim]:
            return cuts.whole(*results)
    elif are_dealt_whole(job, lines):
        return None
    cut = cuts.even_cut(job.helpers, k)
    if lines is None:
        return [Pieces(dim, [x.clone() for x in cuts.recut(each, dim, cut)]) for each in results]
    # A worker sorts what it receives in two halves, and so needs less room beside it.
    halves = tuple(half for span in cut for half in span.split(2))
    ranked = _in_order(compact(job, lines), halves, largest)
    return [
        Pieces(dim, [_joined_pair(each, dim, spec.dtype) for _ in cut])
        for each, spec in zip(ranked, job.outputs, strict=True)
    ]


def _joined_pair(halves: list[Tensor], dim: int, dtype: DType) -> Tensor:
    """Takes the first two out of the list."""
    return moving.cat([halves.pop(0).movedim(-1, dim) for _ in range(2)], dim).to(dtype)


def _best_of_candidates(job: Job) -> list[Pieces]:
    """Each shard's candidates come in order, ties by index. So laid end to end, ties still are."""
    x, k, dim = job.inputs[0], job.attrs["k"], job.attrs["dim"]
    filled, home = cuts.filled(x), cuts.home_of(x)
    lengths, attrs = tuple([stop - start for (_, start, stop), _ in filled]), job.attrs
    site = sites.current(1)
    found = [
        call(order.topk, [shard], attrs if k <= length else {**attrs, "k": length}, site=site)
        for (_, shard), length in zip(filled, lengths, strict=True)
    ]
    with moving.Shipment() as shipment:
        values, indices = [shipment.join(each, dim, home) for each in zip(*found, strict=True)]
    return cuts.whole(*merging.best(values, indices, lengths, k, dim, attrs["largest"]))


def _in_order(x: Tensor, cut: Partition, largest: bool) -> list[list[Tensor]]:
    """For each span, the best values and their indices. Each step drops what it is done with."""
    spans, shards, k = [span for span, _ in cuts.filled(x)], _shards(x), cut[-1].stop
    counts = [span.length for span in spans]
    narrow = cuts.index_dtype(x.shape[-1])
    if k < x.shape[-1]:  # Indices take room, so first learn how many each shard is to give.
        bounds = bounds_of(x, [ascending(shard) for shard in shards], cut, largest)
        counts = [int(own.max()) for own in bounds]
    values, indices = [], []
    for span, shard, count in zip(spans, shards, counts, strict=True):
        best, where = _ranked(shard, count, largest)
        values.append(best)
        indices.append(where.add_(span.start).to(narrow))
        del best, where
    if k == x.shape[-1]:
        bounds = bounds_of(x, [run.flip(-1) if largest else run for run in values], cut, largest)
    values = _dealt(values, bounds, cut)
    indices = _dealt(indices, bounds, cut)
    for at, span in enumerate(cut):
        values[at], among = _ranked(values[at], span.length, largest)
        indices[at] = indices[at].gather(-1, among)
        del among
    return [values, indices]


@across(selection.sort_values)
def _sort_values(job: Job) -> list[Pieces] | None:
    x = lines_of(job.inputs[0], job.inputs[0].ndim - 1)
    if x is None or are_dealt_whole(job, x):
        return None
    cut = cuts.even_cut(job.helpers, x.shape[-1])
    runs = [ascending(shard) for shard in _shards(compact(job, x))]
    runs = _dealt(runs, bounds_of(x, runs, cut, descending=False), cut)
    return [Pieces(x.ndim - 1, [ascending(run) for run in runs])]


@across(selection.kth)
def _kth(job: Job) -> list[Pieces] | None:
    x, ranks = job.inputs
    if lines_of(x, x.ndim - 1) is None or not ranks.size:
        return None
    if not is_worth_counting(x, ranks.size):
        if max(x.shape[:-1], default=1) >= len(job.workers):
            return None
        ranks, length = ranks.clamp(0, x.shape[-1] - 1), x.shape[-1]
        ordered = _ranked(x, length, largest=False) if job.attrs["indices"] else [ascending(x)]
        return cuts.pieces_of(*(each.gather(-1, ranks) for each in ordered))
    ranks = moving.on(ranks, cuts.home_of(x)).clamp(0, x.shape[-1] - 1)
    if (short := shortlists(x, ranks)) is not None:
        if not job.attrs["indices"]:
            return cuts.whole(short.runs.values_at(short.ranks).squeeze(-1))
        places, is_holder = (each.squeeze(-1) for each in short.runs.shares(short.ranks))
        return _elements_at(x, short.below + places, is_holder)
    runs = SortedRuns([ascending(shard) for shard in _shards(x)])
    if not job.attrs["indices"]:
        return cuts.whole(runs.values_at(ranks))
    places, is_holder = runs.shares(ranks)
    del runs
    return _elements_at(x, places, is_holder)


def _elements_at(x: Tensor, places: Tensor, is_holder: Tensor) -> list[Pieces]:
    """Each shard finds the element at its own place, and the holder's is the one that counts."""
    filled, home = cuts.filled(x), cuts.device_of(places)
    with moving.Shipment() as shipment:
        own = [shipment.bring(p, span.device) for p, (span, _) in zip(places, filled, strict=True)]
    values, indices = [], []
    for place, (span, shard) in zip(own, filled, strict=True):
        value, index = call(selection.kth, [shard, place], {"indices": True})
        values.append(value)
        indices.append(index + span.start)
    holder = is_holder.argmax(0, keepdim=True)
    return cuts.whole(
        *(moving.stacked_on(each, home).gather(0, holder)[0] for each in (values, indices))
    )


@across(selection.mode)
def _mode(job: Job) -> list[Pieces] | None:
    """Cut the sorted line into pieces. The mode is that of a piece, or else lies on a cut."""
    x = lines_of(job.inputs[0], job.inputs[0].ndim - 1)
    if x is None or are_dealt_whole(job, x):
        return None
    x, home, devices = compact(job, x), cuts.home_of(x), job.helpers
    cut = cuts.even_cut([*devices] * _MODE_ROUNDS, x.shape[-1])
    cut = tuple(span for span in cut if span.length)
    runs = [ascending(shard) for shard in _shards(x)]
    bounds, candidates = bounds_of(x, runs, cut, descending=False), []
    for start in range(0, len(cut), len(devices)):
        pieces = _dealt(runs, bounds[..., start:], cut[start : start + len(devices)])
        while pieces:
            candidates += _mode_and_least(pieces.pop())
    found = ascending(moving.joined_on(candidates, x.ndim - 1, home))
    before, through = (SortedRuns(runs).counts(found, right=right) for right in (False, True))
    del runs
    ties = through - before
    is_nan = found != found  # They all differ, so each counts once, and the first stands for them.
    best = ties.sum(0).masked_fill(is_nan, 1).argmax(-1, keepdim=True)
    first = is_nan.gather(-1, best)
    before, ties = (each.gather(-1, best.expand(len(each), *best.shape)) for each in (before, ties))
    seen = ties.cumsum(0)
    is_holder = (ties > 0) & (seen == ties).where(first, seen == seen[-1])
    return _elements_at(x, before.where(first, before + ties - 1), is_holder)


def _mode_and_least(piece: Tensor) -> list[Tensor]:
    """A value that lies on the cut before a piece is its least. NaN must not pass for that."""
    return [call(selection.mode, [piece])[0], _ranked(piece, 1, largest=False)[0]]
