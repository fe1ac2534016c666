"""How the ops that work across shards put their partial results together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from teletensor._core import dense
from teletensor._core.composite import composite_merge
from teletensor._core.dispatch import call, wrap
from teletensor._sharded import backing, cuts, moving
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import Job
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Attrs, Op, creation, order

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

Term: TypeAlias = Callable[[int, int], tuple[float, float]]


def joined(job: Job, dim: int | None, shards: Sequence[Tensor]) -> Tensor:
    """The sharded tensor that has these shards."""
    return wrap(backing.Sharded.of(job.workers, Pieces(dim, shards)))


def together(op: Op, calls: Sequence[Sequence[Tensor]], attrs: Attrs | None = None) -> list[Tensor]:
    """Runs an op whose size depends on the data many times, with one wait for all the sizes."""
    operands = [[x._data for x in inputs] for inputs in calls]
    return [wrap(data) for (data,) in dense.run_together(op, operands, attrs or {})]


def stacks(job: Job, rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each of the shards' partial results, along a new first dimension that is not sharded.

    Those that are large are dealt out, and each worker gets a band of all of them.
    """
    first, columns = rows[0][0], list(zip(*rows, strict=True))
    if first.size * len(rows) <= cuts.UNSHARDED_ELEMENTS or not first.ndim:
        home = cuts.home_of(job.inputs[0])
        with moving.Shipment() as shipment:
            return [shipment.stack(column, home) for column in columns]
    dim = 1 + max(range(first.ndim), key=first.shape.__getitem__)
    devices = list(dict.fromkeys(map(cuts.device_of, columns[0])))
    cut = cuts.even_cut(devices, first.shape[dim - 1])
    wholes = (joined(job, 0, [each[None] for each in column]) for column in columns)
    return [joined(job, dim, cuts.recut(whole, dim, cut)) for whole in wholes]


def stack(job: Job, partials: Sequence[Tensor]) -> Tensor:
    return stacks(job, [[each] for each in partials])[0]


def series(like: Tensor, lengths: Shape, term: Term) -> Tensor:
    """A number for each shard, made on the device of `like` with no upload.

    For a run of shards of one length, `term` takes its start and that length, and gives the first
    number and the step. So an even cut costs one or two ops.
    """
    runs, start = [], 0
    for length, run in itertools.groupby(lengths):
        numbers, count = term(start, length), len(list(run))
        attrs = {
            "count": count,
            "dtype": dtypes.int64 if type(numbers[0]) is int else dtypes.float64,
        }
        runs += call(creation.arange, numbers, attrs, device=cuts.home_of(like))
        start += length * count
    return moving.cat(runs)


@composite_merge
def best(
    values: Tensor, indices: Tensor, lengths: Shape, k: int, dim: int, largest: bool
) -> tuple[Tensor, Tensor]:
    """Of each shard's best `k`, laid end to end.

    The indices count within each shard, and a candidate's place tells which that is.
    """
    found, among = call(order.topk, [values], {"k": k, "dim": dim, "largest": largest})
    starts = series(among, lengths, lambda start, length: (start, length))
    if min(lengths) >= k:
        shards = among // max(k, 1)
    else:
        ends = series(among, tuple([min(k, n) for n in lengths]), lambda s, n: (s + n, n))
        (shards,) = call(order.searchsorted, [ends, among], {"right": True})
    return found, indices.gather(dim, among) + starts[shards]
