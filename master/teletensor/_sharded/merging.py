"""How the ops that work across shards put their partial results together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor._core import dense
from teletensor._core.dispatch import wrap
from teletensor._sharded import backing, cuts, moving
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import Job
from teletensor_protocol.ops import Attrs, Op

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor


def joined(job: Job, dim: int | None, shards: Sequence[Tensor]) -> Tensor:
    """The sharded tensor that has these shards."""
    return wrap(backing.Sharded.of(job.workers, Pieces(dim, shards)))


def together(op: Op, calls: Sequence[Sequence[Tensor]], attrs: Attrs | None = None) -> list[Tensor]:
    """Runs an op whose size depends on the data many times, with one wait for all the sizes."""
    operands = [[x._data for x in inputs] for inputs in calls]
    return [wrap(data) for (data,) in dense.run_together(op, operands, attrs or {})]


def stack(job: Job, partials: Sequence[Tensor]) -> Tensor:
    """The partial results, along a new first dimension that is not sharded.

    Those that are large are dealt out, and each worker gets a band of all of them.
    """
    if partials[0].size * len(partials) <= cuts.UNSHARDED_ELEMENTS or not partials[0].ndim:
        return moving.stacked_on(partials, cuts.home_of(job.inputs[0]))
    stacked = joined(job, 0, [each[None] for each in partials])
    dim = max(range(1, stacked.ndim), key=stacked.shape.__getitem__)
    devices = list(dict.fromkeys(map(cuts.device_of, partials)))
    return joined(job, dim, cuts.recut(stacked, dim, cuts.even_cut(devices, stacked.shape[dim])))
