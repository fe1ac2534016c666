"""Counting a sharded tensor into bins. Each shard fills its own, and they add up."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from teletensor._core.dispatch import call
from teletensor._core.fetch import fetch
from teletensor._sharded import cuts, merging, moving
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks
from teletensor_protocol.ops import histogram, selection

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_EXACT_COUNT = (
    1 << 24
)  # `histc` counts in the input's dtype, and float32 holds every count to here.
_WIDENED_PARTS = 4


@across(histogram.bincount)
def _bincount(job: Job) -> list[Pieces]:
    lead = next(x for x in job.inputs if x.sharded_dim is not None)
    shares = zip(*(cuts.recut(x, 0, cuts.cut_of(lead)) for x in job.inputs), strict=True)
    counts = merging.together(job.op, list(shares), job.attrs)
    bins = max(map(len, counts))
    padded = [x if len(x) == bins else moving.cat([x, x.new_zeros(bins - len(x))]) for x in counts]
    return cuts.pieces_of(merging.stack(job, padded).sum(0))


@across(selection.histogram)
def _histogram(job: Job) -> list[Pieces] | None:
    x, edges, *weights = job.inputs
    if (dim := x.sharded_dim) is None:
        return None
    cut = cuts.cut_of(x)
    copies = moving.on_each(moving.on(edges, cuts.home_of(edges)), [span.device for span in cut])
    shares = zip(x.shards, copies, *(cuts.recut(each, dim, cut) for each in weights), strict=True)
    return cuts.pieces_of(merging.stack(job, [call(job.op, own)[0] for own in shares]).sum(0))


@across(histogram.histc)
def _histc(job: Job) -> list[Pieces] | None:
    (x,), attrs = job.inputs, dict(job.attrs)
    if len(shards := [shard for _, shard in cuts.filled(x)]) < 2 or not x.size:
        return None
    if attrs["low"] == attrs["high"]:
        ends = x.amin(), x.amax()
        attrs["low"], attrs["high"] = map(float, fetch(*ends))
        if not math.isfinite(attrs["high"] - attrs["low"]):  # Fail as one worker would.
            both = moving.stacked_on([end.shards[0] for end in ends], cuts.home_of(x))
            return cuts.whole(*call(job.op, [both], job.attrs))

    def counts(shard: Tensor) -> Tensor:
        """Integers wrap round alike in whatever order they add up."""
        if x.dtype not in (*dtypes.HALF, dtypes.float32):
            return call(job.op, [shard], attrs)[0]
        step = shard.size // _WIDENED_PARTS if x.dtype in dtypes.HALF else _EXACT_COUNT
        total = shard.new_zeros(attrs["bins"], dtype=dtypes.float64)
        for block in blocks(shard.shape, min(max(step, cuts.GATHERED_ELEMENTS), _EXACT_COUNT)):
            total = total + call(job.op, [shard[block].float()], attrs)[0]
        return total

    return cuts.pieces_of(merging.stack(job, [counts(x) for x in shards]).sum(0).to(x.dtype))
