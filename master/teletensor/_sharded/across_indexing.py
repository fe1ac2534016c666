"""Finding and joining along the sharded dimension."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from teletensor._base import sites
from teletensor._core.dispatch import call, wrap
from teletensor._core.tensor import Tensor
from teletensor._sharded import cuts, merging, moving
from teletensor._sharded.aligning import keep_failures
from teletensor._sharded.cuts import Partition, Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol.layout import contiguous_strides
from teletensor_protocol.ops import elementwise, indexing
from teletensor_protocol.ops.rules import broadcast

if TYPE_CHECKING:
    from teletensor._core.device import Device

_SLIVERS_IN_SHARE = 32


def _leading_cut(job: Job, x: Tensor) -> tuple[int, Partition]:
    """A cut that keeps the row-major order: the one that `x` has, if that does."""
    dim = cuts.leading_dim(x.shape)
    if x.sharded_dim == dim:
        return dim, cuts.cut_of(x)
    return dim, cuts.even_cut(job.helpers, x.shape[dim])


def _shifted(rows: Tensor, starts: dict[int, int], site: int) -> Tensor:
    """A column at a time, since a number needs no upload."""
    for dim, start in starts.items():
        if start and rows.shape[0]:
            column = wrap(rows._data.index((slice(None), dim)))
            call(elementwise.add, [column, start], target=column, site=site)
            keep_failures(rows)
    return rows


@across(indexing.nonzero)
def _nonzero(job: Job) -> list[Pieces]:
    (x,) = job.inputs
    own, spans, (dim, cut) = x.sharded_dim, cuts.cut_of(x), _leading_cut(job, x)
    assert own is not None
    site = sites.current(1)
    if own <= dim:
        found = merging.together(indexing.nonzero, [[shard] for shard in x.shards])
        pairs = zip(found, spans, strict=True)
        return [Pieces(0, [_shifted(rows, {own: span.start}, site) for rows, span in pairs])]
    # Row-major order interleaves the shards. So each worker collects the coordinates that fall in
    # one band of the leading dimension, and sorts them. The input stays where it is.
    blocks = [[shard.narrow(dim, band.start, band.length)] for band in cut for shard in x.shards]
    each = iter(merging.together(indexing.nonzero, blocks))
    bands = []
    for band in cut:
        shifted = [_shifted(next(each), {dim: band.start, own: span.start}, site) for span in spans]
        rows = moving.cat([moving.on(part, band.device) for part in shifted])
        flat = (rows * np.array(contiguous_strides(x.shape))).sum(1)
        bands.append(rows.index_select(0, flat.topk(len(flat), largest=False).indices))
    return [Pieces(0, bands)]


@across(indexing.masked_select)
def _masked_select(job: Job) -> list[Pieces]:
    shape = broadcast(*(x.shape for x in job.inputs))
    x, mask = (x.expand(shape) for x in job.inputs)
    lead = mask if x.sharded_dim is None else x
    if (own := lead.sharded_dim) and cuts.is_stubby(shape, own, len(job.helpers)):
        alike = (merging.joined(job, own, cuts.recut(t, own, cuts.cut_of(lead))) for t in (x, mask))
        x, mask = (each.reshape(-1) for each in alike)
        lead = x
    dim, cut = _leading_cut(job, lead)
    shares = zip(cuts.recut(x, dim, cut), cuts.recut(mask, dim, cut), strict=True)
    return [Pieces(0, merging.together(indexing.masked_select, list(shares)))]


@across(indexing.cat)
def _cat(job: Job) -> list[Pieces]:
    """Along the sharded dimension, neighbours on one worker become one shard. Only slivers move."""
    dim, (spec,) = job.attrs["dim"], job.outputs
    pieces = []
    for x in job.inputs:
        if x.sharded_dim in (dim, None):
            pieces += x.shards
        else:
            pieces += cuts.recut(x, dim, cuts.even_cut(job.helpers, x.shape[dim]))
    pieces = [piece for piece in pieces if piece.shape[dim]] or pieces[:1]
    homes = _homes(pieces, dim, spec.shape[dim] // len(job.workers) // _SLIVERS_IN_SHARE)
    with moving.Shipment() as shipment:
        pieces = [shipment.bring(x, home) for x, home in zip(pieces, homes, strict=True)]
    shards = []
    for _, group in itertools.groupby(pieces, cuts.device_of):
        run = list(group)
        shards.append(moving.cat(run, dim).to(spec.dtype, copy=len(run) == 1))
    return [Pieces(dim, shards)]


def _homes(pieces: list[Tensor], dim: int, sliver: int) -> list[Device]:
    """Runs of pieces that add up to no more than `sliver` go to their neighbour's worker.

    Else each `pad` or `roll` would leave more shards than it found.
    """
    homes = [cuts.device_of(piece) for piece in pieces]
    is_thin = [piece.shape[dim] <= sliver for piece in pieces]
    for thin, group in itertools.groupby(range(len(pieces)), is_thin.__getitem__):
        run = list(group)
        if thin and sum(pieces[at].shape[dim] for at in run) <= sliver and len(run) < len(pieces):
            homes[run[0] : run[-1] + 1] = [homes[run[0] - 1 if run[0] else run[-1] + 1]] * len(run)
    return homes
