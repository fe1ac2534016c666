"""The indices of a sort along the sharded dimension, for workers that lack room for its values.

Only indices are kept, and the values are looked up as each stretch of the result needs them. That
takes 12 bytes for each element, the result's 8 included, whatever the dtype.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np

from teletensor._core.dispatch import wrap
from teletensor._sharded import across_order, cuts, moving, room
from teletensor._sharded.aligning import keep_failures
from teletensor._sharded.backing import Sharded
from teletensor._sharded.cuts import Partition, Pieces
from teletensor._sharded.job import Job
from teletensor_protocol import dtypes
from teletensor_protocol.ops import order

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_RUNS = 2  # A shard is sorted in so many parts.
_TURNS = 6  # A worker receives its share of the result in so many.
_SORTING_BYTES = 13  # What an ordinary sort takes for each element, besides a copy of its value.


def in_little_room(x: Tensor, dim: int, descending: bool) -> Tensor | None:
    """None if an ordinary sort will do. It may wait to find that out."""
    if not isinstance(data := x._data.plain, Sharded):
        return None
    job = Job(data.workers, order.topk, [x], {}, (), None)
    lines = across_order.lines_of(x, dim)
    if lines is None or across_order.are_dealt_whole(job, lines) or _has_room(job, lines):
        return None
    cut = cuts.even_cut(job.helpers, x.shape[dim])
    if x.ndim == 1:
        return wrap(Sharded.of(job.workers, Pieces(0, _of_vector(job, x, cut, descending))))
    blanks = cuts.blanks(x.shape, dtypes.int64, dim, cut)
    result = wrap(Sharded.of(job.workers, Pieces(dim, blanks)))
    for line in np.ndindex(lines.shape[:-1]):
        result.movedim(dim, -1)[line] = lines[line].argsort(descending=descending)
    for shard in blanks:
        keep_failures(shard)
    return result


def _has_room(job: Job, lines: Tensor) -> bool:
    share = cuts.largest_share(lines)
    return room.turns(job.helpers, share * (lines.dtype.itemsize + _SORTING_BYTES)) == 1


def _of_vector(job: Job, x: Tensor, cut: Partition, descending: bool) -> list[Tensor]:
    x = across_order.compact(job, x)
    spans = [each for span in cuts.cut_of(x) for each in span.split(_RUNS) if each.length]
    runs = cuts.recut(x, 0, tuple(spans))
    stretches = tuple(each for span in cut for each in span.split(_TURNS))
    bounds = across_order.bounds_of(
        x, [across_order.ascending(run) for run in runs], stretches, descending
    )
    narrow = cuts.index_dtype(len(x))
    indices = [
        run.argsort(descending=descending).add_(span.start).to(narrow)
        for run, span in zip(runs, spans, strict=True)
    ]
    found: list[list[Tensor]] = [[] for _ in cut]
    for turn in range(_TURNS):
        received = []
        with moving.Shipment() as shipment:
            for at in range(turn, len(stretches), _TURNS):
                ends = cast("list[list[int]]", bounds[:, at : at + 2].tolist())
                places = [own[slice(*pair)] for own, pair in zip(indices, ends, strict=True)]
                values = [
                    run.index_select(0, own - span.start)
                    for run, own, span in zip(runs, places, spans, strict=True)
                ]
                device = stretches[at].device
                received.append([shipment.join(each, 0, device) for each in (values, places)])
                del values, places
        for pieces in found:
            keys, origins = received.pop(0)
            pieces.append(origins.gather(0, keys.argsort(descending=descending)))
            del keys, origins
    del indices, pieces
    return [moving.cat(found.pop(0)).long() for _ in cut]
