"""Spares CPU workers the sort of a whole shard, when only a few ranks are wanted.

A sample tells two values between which each rank almost surely lies, and each shard sorts only what
it has between them. The master waits to hear whether that held. If not, as under heavy ties or in
data that is already in order, the shards are sorted whole after all.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from teletensor._core.dispatch import call, is_offered
from teletensor._sharded import cuts, moving
from teletensor._sharded.runs import SortedRuns
from teletensor_protocol import dtypes
from teletensor_protocol.ops import selection

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_SHORTEST = 1 << 15  # A shard's part of a line, on average.
_MARGIN = 2.5  # In roots of the sample's size, which makes it five standard deviations.
_SPARE = 1.5  # Room for a shard that has more than its share of a bracket.


class Shortlists(NamedTuple):
    runs: SortedRuns  # With a line for each rank.
    ranks: Tensor  # Within those.
    below: Tensor  # For each shard, how many of its elements come before its run.


def shortlists(x: Tensor, ranks: Tensor) -> Shortlists | None:
    """`x` is sharded along its last dimension, and `ranks` is dense."""
    shards, length, home = [own for _, own in cuts.filled(x)], x.shape[-1], cuts.device_of(ranks)
    is_long = length >= _SHORTEST * len(shards) and ranks.shape[-1] <= selection.MAX_BRACKETS
    on_cpus = all(cuts.device_of(shard).backend == "numpy" for shard in shards)
    if not (is_long and on_cpus and is_offered(selection.bracket, x)) or x.dtype == dtypes.bool_:
        return None
    # A larger sample costs one worker what it saves each of the others.
    step = int(length / (4 * length / len(shards)) ** (2 / 3)) | 1
    sample = call(selection.sort_values, [moving.on(x[..., step // 2 :: step], home)])[0]
    size = sample.shape[-1]
    margin = math.ceil(_MARGIN * math.sqrt(size))
    share = _SPARE * 2 * margin / size
    if share * ranks.shape[-1] > 1:
        return None
    places = ranks // step
    is_exact = x.dtype in dtypes.INTEGER
    least, most = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if is_exact else (-np.inf, np.inf)
    ends = [
        sample.gather(-1, at.clamp(0, size - 1)).masked_fill((at < 0) | (at >= size), beyond)
        for at, beyond in [(places - margin, least), (places + margin, most)]
    ]
    copies = [moving.on_each(end, [cuts.device_of(shard) for shard in shards]) for end in ends]
    found = [
        call(selection.bracket, inputs, {"capacity": math.ceil(share * inputs[0].shape[-1])})
        for inputs in zip(shards, *copies, strict=True)
    ]
    runs = [own[0] for own in found]
    fits = moving.stacked_on([(own[2] <= own[0].shape[-1]).all() for own in found], home)
    below, counts = (moving.stacked_on([own[at] for own in found], home) for at in (1, 2))
    within = ranks - below.sum(0)
    if not (fits.all() & ((within >= 0) & (within < counts.sum(0))).all()):
        return None
    return Shortlists(SortedRuns(runs, counts.unsqueeze(-1)), within.unsqueeze(-1), below)
