"""Scans along the sharded dimension. Each shard hands on one slice: all that came up to its end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from teletensor._core.dispatch import call, is_offered
from teletensor._sharded import cuts, moving
from teletensor._sharded.aligning import keep_failures
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol import dtypes
from teletensor_protocol.ops import reduction, running, scan
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_SHORTEST_SHARD = 8  # On average. With fewer slices, one in 64 bits is no small part of a shard.
_PARTS = 8  # A shard's results are mended in so many steps, and so need little room beside them.


def _shards(job: Job) -> list[Tensor] | None:
    """Those that have any length, unless the op had better be given whole lines."""
    x, dim = job.inputs[0], job.attrs["dim"]
    shards = [shard for _, shard in cuts.filled(x)]
    is_short = x.shape[dim] < _SHORTEST_SHARD * len(shards) and x.size > cuts.UNSHARDED_ELEMENTS
    return None if len(shards) < 2 or is_short or not x.size else shards


def _cut_alike(job: Job, *results: Sequence[Tensor]) -> list[Pieces]:
    """Puts the empty shards back, so that the results are cut like the input."""
    dim, x = job.attrs["dim"], job.inputs[0]
    pieces = []
    for spec, result in zip(job.outputs, map(iter, results), strict=True):
        shards = [
            next(result) if own.shape[dim] else own.new_empty(own.shape, dtype=spec.dtype)
            for own in x.shards
        ]
        pieces.append(Pieces(dim, shards))
    return pieces


def _carries(
    ends: Sequence[list[Tensor]],
    shards: Sequence[Tensor],
    combine: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
) -> list[list[Tensor]]:
    """For each shard after the first, the `ends` of all before it combined, on its worker."""
    carries: list[list[Tensor]] = []
    for end, following in zip(ends, shards[1:], strict=False):
        total = combine(carries[-1], end) if carries else end
        carries.append([moving.on(each, cuts.device_of(following)) for each in total])
    return carries


@across(scan.cumsum, scan.cumprod)
def _totals(job: Job) -> list[Pieces] | None:
    x, dim, dtype = job.inputs[0], job.attrs["dim"], job.attrs["dtype"]
    if (shards := _shards(job)) is None or not is_offered(running.scan_from, x):
        return None
    wide, product = running.accumulator(dtype), job.op is scan.cumprod
    attrs, results = {**job.attrs, "product": product}, []
    nothing = 1 if product else -0.0 if wide in dtypes.INEXACT else 0
    start = shards[0].new_full(resized(x.shape, dim, 1), nothing, dtype=wide)
    # A shard's own product may overflow where the running one does not. So such shards take turns,
    # as do those whose elements are rounded before they count.
    is_exact = x.dtype in dtypes.EXACT and dtype in dtypes.INTEGER
    if not is_exact and (
        product or dtypes.promote(x.dtype, dtype) != dtype or x.dtype in dtypes.EXACT
    ):
        for shard in shards:
            inputs = [shard, moving.on(start, cuts.device_of(shard))]
            result, start = call(running.scan_from, inputs, attrs)
            results.append(result)
        return _cut_alike(job, results)
    op, over = reduction.prod if product else reduction.sum_, {"dims": (dim,), "keepdim": True}
    ends = [call(op, [shard], {**over, "dtype": wide}) for shard in shards[:-1]]
    carries = _carries(ends, shards, lambda a, b: [a[0] * b[0] if product else a[0] + b[0]])
    for shard, (carry,) in zip(shards, [[start], *carries], strict=True):
        results.append(call(running.scan_from, [shard, carry], attrs)[0])
    return _cut_alike(job, results)


@across(running.cummax, running.cummin, running.logcumsumexp)
def _mended(job: Job) -> list[Pieces] | None:
    """Each shard scans by itself, and then takes in what came before it."""
    if (shards := _shards(job)) is None:
        return None

    def combine(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        if job.op is running.logcumsumexp:
            return [earlier[0].logaddexp(later[0])]
        wins = later[0] >= earlier[0] if job.op is running.cummax else later[0] <= earlier[0]
        wins |= later[0] != later[0]
        return [new.where(wins, old) for old, new in zip(earlier, later, strict=True)]

    found = [call(job.op, [shard], job.attrs) for shard in shards]
    for (span, _), own in zip(cuts.filled(job.inputs[0]), found, strict=True):
        own[1:] = [indices.add_(span.start) for indices in own[1:]]
    ends = [[each.narrow(job.attrs["dim"], -1, 1).clone() for each in own] for own in found[:-1]]
    for carry, own in zip(_carries(ends, shards, combine), found[1:], strict=True):
        for parts in zip(*(each.chunk(_PARTS, job.attrs["dim"]) for each in own), strict=True):
            for part, mended in zip(parts, combine(carry, [*parts]), strict=True):
                part.copy_(mended)
        for each in own:
            keep_failures(each)
    return _cut_alike(job, *zip(*found, strict=True))


@across(scan.softmax, scan.log_softmax)
def _softmax(job: Job) -> list[Pieces] | None:
    """The greatest element and the sum are reductions, and the rest goes element by element."""
    x, dim, dtype = job.inputs[0], job.attrs["dim"], job.attrs["dtype"]
    if _shards(job) is None:
        return None
    working = dtypes.widen_half(dtypes.promote(x.dtype, dtype))
    peak = x.amax(dim, keepdim=True).to(working)
    powers = (x - peak).exp_()
    total = powers.sum(dim, keepdim=True, dtype=dtypes.float64)
    if job.op is scan.softmax:
        return cuts.pieces_of(powers.div_(total.to(working)).to(dtype))
    del powers
    return cuts.pieces_of((x - peak).sub_(total.log().to(working)).to(dtype))
