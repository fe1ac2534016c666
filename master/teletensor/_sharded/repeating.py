"""Repeats slices along the sharded dimension, each as often as its count says.

The result is cut evenly, however uneven the counts are. It is filled a stretch at a time, since
finding which slice a place repeats takes several indices for that place.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from teletensor._core.dispatch import call, wrap
from teletensor._core.fetch import fetch
from teletensor._sharded import cuts, moving
from teletensor._sharded.aligning import keep_failures
from teletensor._sharded.backing import Sharded
from teletensor._sharded.cuts import Pieces, Span
from teletensor_protocol import dtypes
from teletensor_protocol.ops import creation, order
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_PARTS = 8  # Of a share, of the input and of the result alike.


def repeated(x: Tensor, counts: Tensor, dim: int, total: int) -> Tensor | None:
    """None unless `x` is cut along `dim`, is worth it, and `counts` add up to `total`. It waits."""
    data, shape = x._data.plain, resized(x.shape, dim, total)
    if not isinstance(data, Sharded) or x.sharded_dim != dim or not x.size:
        return None
    if max(total, x.shape[dim]) <= cuts.GATHERED_ELEMENTS:
        return None
    blocks = tuple(each for span in cuts.cut_of(x) for each in span.split(_PARTS) if each.length)
    slices, tallies = (cuts.recut(*pair, blocks) for pair in ((x, dim), (counts, 0)))
    least, *sums = map(int, fetch(counts.amin(), *(own.sum() for own in tallies)))
    if least < 0 or sum(sums) != total:
        return None
    ends = list(itertools.pairwise(itertools.accumulate(sums, initial=0)))
    cut = cuts.even_cut(cuts.reachable(data.workers), total)
    shards = cuts.blanks(shape, x.dtype, dim, cut)
    # All workers take their first stretch before any takes its second, so none waits for long.
    for stretches in zip(*(span.split(_PARTS) for span in cut), strict=True):
        for shard, span, (device, start, stop) in zip(shards, cut, stretches, strict=True):
            for own, tally, (first, last) in zip(slices, tallies, ends, strict=True):
                if (part := Span(device, max(start, first), min(stop, last))).length > 0:
                    owners = _owners(moving.on(tally, device), part.start - first, part.length)
                    place = shard.narrow(dim, part.start - span.start, part.length)
                    place.copy_(moving.on(own, device).index_select(dim, owners))
                    del owners
    for shard in shards:
        keep_failures(shard)
    return wrap(Sharded.of(data.workers, Pieces(dim, shards)))


def _owners(counts: Tensor, start: int, length: int) -> Tensor:
    attrs = {"count": length, "dtype": dtypes.int64}
    (places,) = call(creation.arange, [start, 1], attrs, device=counts.device)
    return call(order.searchsorted, [counts.cumsum(0).long(), places], {"right": True})[0]
