"""Looking values up in a sharded sequence. Each shard answers, and the answers combine."""

from __future__ import annotations

from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._sharded import cuts, moving
from teletensor._sharded.cuts import Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol.ops import order, selection

_ANSWER_BYTES = 8


@across(order.searchsorted, selection.isin)
def _look_up(job: Job) -> list[Pieces] | None:
    """Of each piece of the values and each shard, the smaller travels, one pair at a time."""
    is_search = job.op is order.searchsorted
    sequence, values = job.inputs if is_search else job.inputs[::-1]
    last = sequence.ndim - 1
    if sequence.sharded_dim != last or len(shards := [x for _, x in cuts.filled(sequence)]) < 2:
        return None
    has_many_lines = max(sequence.shape[:-1], default=1) >= cuts.SLICES_FOR_EACH * len(shards)
    if has_many_lines and cuts.are_bulky(values.size * len(shards), _ANSWER_BYTES, sequence):
        return None
    if values.size <= cuts.UNSHARDED_ELEMENTS // len(shards):
        values = moving.on(values, cuts.home_of(values))
    elif last and values.sharded_dim not in (None, last):
        return None

    def answer(piece: Tensor, shard: Tensor) -> Tensor:
        there_and_back = piece.nbytes + piece.size * job.outputs[0].dtype.itemsize
        device = cuts.device_of(shard if there_and_back < shard.nbytes else piece)
        inputs = [moving.on(x, device) for x in ((shard, piece) if is_search else (piece, shard))]
        return moving.on(call(job.op, inputs, job.attrs)[0], cuts.device_of(piece))

    # Each piece starts at another shard, so that all workers have something to do.
    pieces, combine = values.shards, Tensor.add if is_search else Tensor.logical_or
    totals = [answer(piece, shards[at % len(shards)]) for at, piece in enumerate(pieces)]
    for turn in range(1, len(shards)):
        for at, piece in enumerate(pieces):
            totals[at] = combine(totals[at], answer(piece, shards[(at + turn) % len(shards)]))
    return [Pieces(values.sharded_dim, totals)]
