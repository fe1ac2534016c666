"""Finding, picking, placing and joining along the sharded dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._core import dense
from teletensor._core.dispatch import call, wrap
from teletensor._core.tensor import Tensor
from teletensor._sharded import backing, cuts
from teletensor._sharded.cuts import Partition, Pieces, Span
from teletensor._sharded.job import Job, across
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape, contiguous_strides
from teletensor_protocol.ops import Attrs, Op, histogram, indexing
from teletensor_protocol.ops.rules import broadcast


def _together(
    op: Op, calls: Sequence[Sequence[Tensor]], attrs: Attrs | None = None
) -> list[Tensor]:
    """Runs an op whose size depends on the data many times, with one wait for all the sizes."""
    operands = [[x._data for x in inputs] for inputs in calls]
    return [wrap(data) for (data,) in dense.run_together(op, operands, attrs or {})]


def _leading_cut(job: Job, x: Tensor) -> tuple[int, Partition]:
    """A cut that keeps the row-major order: the one that `x` has, if that does."""
    dim = cuts.leading_dim(x.shape)
    if x.sharded_dim == dim:
        return dim, cuts.cut_of(x)
    return dim, cuts.even_cut(cuts.reachable(job.workers), x.shape[dim])


def _shifted(rows: Tensor, starts: dict[int, int]) -> Tensor:
    offsets = np.array([starts.get(dim, 0) for dim in range(rows.shape[1])], np.int64)
    return rows + offsets if offsets.any() and rows.size else rows


@across(indexing.nonzero)
def _nonzero(job: Job) -> list[Pieces]:
    (x,) = job.inputs
    own, spans, (dim, cut) = x.sharded_dim, cuts.cut_of(x), _leading_cut(job, x)
    assert own is not None
    if own <= dim:
        found = _together(indexing.nonzero, [[shard] for shard in x.shards])
        return [Pieces(0, [_shifted(r, {own: s.start}) for r, s in zip(found, spans, strict=True)])]
    # Row-major order interleaves the shards. So each worker collects the coordinates that fall in
    # one band of the leading dimension, and sorts them. The input stays where it is.
    blocks = [[shard.narrow(dim, band.start, band.length)] for band in cut for shard in x.shards]
    each = iter(_together(indexing.nonzero, blocks))
    bands = []
    for band in cut:
        shifted = [_shifted(next(each), {dim: band.start, own: span.start}) for span in spans]
        rows = cuts.cat([cuts.on(part, band.device) for part in shifted])
        flat = (rows * np.array(contiguous_strides(x.shape))).sum(1)
        bands.append(rows.index_select(0, flat.topk(len(flat), largest=False).indices))
    return [Pieces(0, bands)]


@across(indexing.masked_select)
def _masked_select(job: Job) -> list[Pieces]:
    shape = broadcast(*(x.shape for x in job.inputs))
    x, mask = (x.expand(shape) for x in job.inputs)
    dim, cut = _leading_cut(job, mask if x.sharded_dim is None else x)
    shares = zip(cuts.recut(x, dim, cut), cuts.recut(mask, dim, cut), strict=True)
    return [Pieces(0, _together(indexing.masked_select, list(shares)))]


@across(histogram.bincount)
def _bincount(job: Job) -> list[Pieces]:
    lead = next(x for x in job.inputs if x.sharded_dim is not None)
    shares = zip(*(cuts.recut(x, 0, cuts.cut_of(lead)) for x in job.inputs), strict=True)
    counts = [cuts.on(x, cuts.home_of(lead)) for x in _together(job.op, list(shares), job.attrs)]
    bins = max(map(len, counts))
    padded = [cuts.cat([x, x.new_zeros(bins - len(x))])[None] for x in counts]
    return cuts.whole(cuts.cat(padded).sum(0))


@across(indexing.cat)
def _cat(job: Job) -> list[Pieces]:
    """Along the sharded dimension nothing moves: neighbours on one worker become one shard."""
    dim, (spec,) = job.attrs["dim"], job.outputs
    runs: list[list[Tensor]] = []
    for x in job.inputs:
        pieces = x.shards
        if x.sharded_dim not in (dim, None):
            pieces = cuts.recut(x, dim, cuts.even_cut(cuts.reachable(job.workers), x.shape[dim]))
        for piece in pieces:
            if not runs or (piece.device is not runs[-1][0].device and piece.shape[dim]):
                runs.append([])
            if not runs[-1] or piece.shape[dim]:
                runs[-1].append(piece)
    joined = [call(indexing.cat, run, {"dim": dim})[0].to(spec.dtype) for run in runs]
    return [Pieces(dim, joined)]


class _Route(NamedTuple):
    """The entries of one piece of an index that point into one shard."""

    positions: Tensor  # Within the piece, and on its worker.
    indices: list[Tensor]  # Into the shard, and on its worker.


def _routes(job: Job, x: Tensor, indices: list[Tensor], cut: Partition) -> list[list[_Route]]:
    """For each piece of the flattened indices, a route for each shard. It waits once.

    An index out of range is raised by that wait, and so before anything is written.
    """
    dim, own, spans = job.attrs["dim"], x.sharded_dim, cuts.cut_of(x)
    assert own is not None
    sizes = x.shape[dim : dim + len(indices)]
    from_end = job.attrs.get("from_end", job.op is indexing.index)
    pieces, keys = list(zip(*(cuts.recut(each, 0, cut) for each in indices), strict=True)), []
    for piece in pieces:
        key = piece[own - dim].long()
        # Zeros, unless an index is out of range for the whole tensor: then the key is spoiled.
        blank = key.new_zeros(()).expand(sizes)
        if from_end:
            key = (key + call(indexing.index, [blank, *piece], {"dim": 0})[0]) % max(
                x.shape[own], 1
            )
        else:
            key = key + blank.index_select(0, piece[0])
        keys.append(key)
    masks = [[(key >= span.start) & (key < span.stop)] for key in keys for span in spans]
    found = iter(_together(indexing.nonzero, masks))

    def route(piece: Sequence[Tensor], key: Tensor, span: Span) -> _Route:
        positions = next(found)[:, 0]
        local = [key - span.start if dim + at == own else each for at, each in enumerate(piece)]
        picked = (each.index_select(0, positions) for each in local)
        return _Route(positions, [cuts.on(each, span.device) for each in picked])

    return [[route(p, key, span) for span in spans] for p, key in zip(pieces, keys, strict=True)]


def _flattened(
    job: Job, indices: Sequence[Tensor], nbytes: int
) -> tuple[Shape, list[Tensor], Partition]:
    """The indices' common shape, each of them as a vector, and how to share out that vector."""
    shape = broadcast(*(each.shape for each in indices))
    flat = [each.expand(shape).reshape(-1) for each in indices]
    for each in flat:
        if each.sharded_dim is not None:
            return shape, flat, cuts.cut_of(each)
    sharers = cuts.reachable(job.workers) if nbytes > cuts.GATHER_LIMIT else [cuts.home_of(flat[0])]
    return shape, flat, cuts.even_cut(sharers, math.prod(shape))


def _is_indexed(x: Tensor, dim: int, count: int) -> bool:
    return x.sharded_dim in range(dim, dim + count) and len(cuts.filled(x)) > 1


@across(indexing.index, indexing.index_select)
def _index(job: Job) -> list[Pieces] | None:
    """Only the elements that are picked travel, to the worker that has that part of the index."""
    (x, *indices), dim, (spec,) = job.inputs, job.attrs["dim"], job.outputs
    if not _is_indexed(x, dim, len(indices)):
        return None
    _, flat, cut = _flattened(job, indices, spec.layout().nbytes)
    attrs = {"dim": dim, "combine": "replace", "from_end": False}
    results = []
    for span, routes in zip(cut, _routes(job, x, flat, cut), strict=True):
        pairs = list(zip(x.shards, routes, strict=True))
        pairs = [pair for pair in pairs if len(pair[1].positions)] or pairs[:1]
        picked = (call(indexing.index, [s, *r.indices], {"dim": dim})[0] for s, r in pairs)
        rows = cuts.cat([cuts.on(each, span.device) for each in picked], dim)
        if len(pairs) > 1:  # Back from the order of the shards to that of the index.
            positions = cuts.cat([route.positions for _, route in pairs])
            (rows,) = call(indexing.index_put, [rows, rows, positions], attrs)
        results.append(rows)
    flat_result = wrap(backing.Sharded.of(job.workers, Pieces(dim, results)))
    return cuts.pieces_of(flat_result.reshape(spec.shape))


@across(indexing.index_put)
def _index_put(job: Job) -> list[Pieces] | None:
    (x, source, *indices), dim = job.inputs, job.attrs["dim"]
    shape = indexing.indexed_shape(x.shape, [each.shape for each in indices], dim)
    nbytes = math.prod(shape) * x.dtype.itemsize
    scattered = any(each.sharded_dim is not None for each in job.inputs[1:] if _is_tensor(each))
    routable = _is_indexed(x, dim, len(indices))
    # Every worker makes a whole table, so one that is spread out must be far the smaller.
    small = x.nbytes * (len(job.workers) if routable else 1) <= nbytes
    sums = job.attrs["combine"] == "add" and scattered and small
    if not sums and not routable:
        return None
    common, flat, cut = _flattened(job, indices, nbytes)
    sources = [source] * len(cut)
    if _is_tensor(source):
        flat_shape = (*shape[:dim], math.prod(common), *shape[dim + len(common) :])
        source = source.expand(shape).reshape(flat_shape)
        if source.sharded_dim == dim:
            cut = cuts.cut_of(source)
        sources = cuts.recut(source, dim, cut)
    if sums:
        return _add_partial_sums(job, sources, flat, cut)
    routes = _routes(job, x, flat, cut)
    inputs = []
    for at, shard in enumerate(x.shards):
        own = [piece[at] for piece in routes]
        values = source
        if _is_tensor(source):
            picked = (s.index_select(dim, r.positions) for s, r in zip(sources, own, strict=True))
            values = cuts.cat([cuts.on(each, cuts.device_of(shard)) for each in picked], dim)
        local = [cuts.cat(each) for each in zip(*(route.indices for route in own), strict=True)]
        inputs.append([shard, values, *local])
    in_place = job.target is not None
    rows = [call(job.op, each, job.attrs, target=each[0] if in_place else None) for each in inputs]
    return [Pieces(x.sharded_dim, shards) for shards in zip(*rows, strict=True)]


def _add_partial_sums(
    job: Job, sources: list[Any], flat: list[Tensor], cut: Partition
) -> list[Pieces]:
    """A large source adds into a small table: each worker fills one, and only the tables travel."""
    x, home = job.inputs[0], cuts.home_of(job.inputs[0])
    dtype = dtypes.widen_half(x.dtype)
    tables = []
    for source, *indices in zip(sources, *(cuts.recut(each, 0, cut) for each in flat), strict=True):
        blank = x.new_zeros((), dtype=dtype, device=indices[0].device).expand(x.shape)
        inputs = [blank, source.to(dtype) if _is_tensor(source) else source, *indices]
        tables.append(cuts.on(call(job.op, inputs, job.attrs)[0], home))
    total = sum(tables[1:], tables[0])
    if job.target is not None:
        job.target.add_(total)
        return []
    return cuts.pieces_of((x + total).to(x.dtype))


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)
