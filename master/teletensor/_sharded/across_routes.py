"""Picking and placing elements along the sharded dimension, by routing each index to its shard."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._sharded import cuts, merging, moving, room
from teletensor._sharded.aligning import keep_failures
from teletensor._sharded.cuts import Partition, Pieces
from teletensor._sharded.job import Job, across
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Spec, creation, indexing
from teletensor_protocol.ops.rules import broadcast

_UNSHARED_BYTES = 4 << 20  # So much can be picked or placed by one worker for all.
_ROUTE_BYTES = 16  # For each entry of an index: its key and its position.


class _Route(NamedTuple):
    """The entries of one piece of an index that point into one shard."""

    positions: Tensor  # Within the piece, and on its worker.
    indices: list[Tensor]  # Into the shard, but still on the piece's worker.


def _routes(job: Job, x: Tensor, indices: list[Tensor], cut: Partition) -> list[list[_Route]]:
    """For each piece of the flattened indices, a route for each shard. It waits once.

    An index out of range is raised by that wait, and so before anything is written.
    """
    dim, own, spans = job.attrs["dim"], x.sharded_dim, cuts.cut_of(x)
    assert own is not None
    sizes = x.shape[dim : dim + len(indices)]
    from_end = job.attrs.get("from_end", job.op is indexing.index)
    pieces = [list(each) for each in zip(*(cuts.recut(i, 0, cut) for i in indices), strict=True)]
    for piece in pieces:
        key = piece[own - dim]
        # Zeros, unless an index is out of range for the whole tensor: then the key is spoiled.
        blank = key.new_zeros((), dtype=dtypes.int8)
        if from_end:
            zeros = call(indexing.index, [blank.expand(sizes), *piece], {"dim": 0})[0]
            piece[own - dim] = (key.long() + zeros).remainder_(max(x.shape[own], 1))
        else:
            piece[own - dim] = key.long() + blank.expand(x.shape[own]).index_select(0, key)
    keys = [piece[own - dim] for piece in pieces]
    masks = [[(key >= span.start) & (key < span.stop)] for key in keys for span in spans]
    found = iter(merging.together(indexing.nonzero, masks))
    del masks

    def route(piece: Sequence[Tensor], start: int) -> _Route:
        positions = next(found)[:, 0]
        picked = [each.index_select(0, positions) for each in piece]
        picked[own - dim].sub_(start)
        return _Route(positions, picked)

    return [[route(piece, span.start) for span in spans] for piece in pieces]


def _flattened(
    job: Job, indices: Sequence[Tensor], nbytes: int
) -> tuple[Shape, list[Tensor], Partition]:
    """The indices' common shape, each of them as a vector, and how to share out that vector."""
    shape = broadcast(*(each.shape for each in indices))
    flat = [each.expand(shape).reshape(-1) for each in indices]
    for each in flat:
        if each.sharded_dim is not None:
            return shape, flat, _few_spans(job, cuts.cut_of(each))
    sharers = job.helpers if nbytes > _UNSHARED_BYTES else [cuts.home_of(flat[0])]
    return shape, flat, cuts.even_cut(sharers, math.prod(shape))


def _few_spans(job: Job, cut: Partition) -> Partition:
    """Each piece of an index has a route to each shard, so there must not be many of both."""
    is_few = len(cut) <= len(job.workers) + 1
    return cut if is_few else cuts.even_cut(job.helpers, cut[-1].stop)


def _is_indexed(x: Tensor, dim: int, count: int) -> bool:
    return x.sharded_dim in range(dim, dim + count) and len(cuts.filled(x)) > 1


@across(indexing.index, indexing.index_select)
def _index(job: Job) -> list[Pieces] | None:
    """Only the elements that are picked travel, to the worker that has that part of the index."""
    (x, *indices), dim, (spec,) = job.inputs, job.attrs["dim"], job.outputs
    if not _is_indexed(x, dim, len(indices)):
        return None
    nbytes = spec.layout().nbytes
    _, flat, cut = _flattened(job, indices, nbytes)
    count, longest = cut[-1].stop, max(span.length for span in cut)
    row = nbytes // max(count, 1)
    temporaries = routing_bytes(x, longest, count, len(flat), row)
    devices = [span.device for span in (*cut, *cuts.cut_of(x))]
    if (turns := min(room.turns(devices, temporaries, longest * row), longest)) <= 1:
        return cuts.pieces_of(merging.joined(job, dim, _picked(job, flat, cut)).reshape(spec.shape))
    shape = (*x.shape[:dim], count, *x.shape[dim + len(flat) :])
    shards = cuts.blanks(shape, x.dtype, dim, cut)
    for parts in zip(*(span.split(turns) for span in cut), strict=True):
        found = _picked(job, flat, parts)
        for shard, span, part in zip(shards, cut, parts, strict=True):
            shard.narrow(dim, part.start - span.start, part.length).copy_(found.pop(0))
    for shard in shards:
        keep_failures(shard)
    return cuts.pieces_of(merging.joined(job, dim, shards).reshape(spec.shape))


def routing_bytes(x: Tensor, share: int, count: int, indices: int, row: int) -> int:
    """What a worker takes to route its `share` of `count` entries, if they all point to it.

    An entry has so many `indices`, and stands for `row` bytes of `x`.
    """
    entry = dtypes.int64.itemsize * indices + row
    return share * (len(x.shards) + _ROUTE_BYTES + 2 * entry) + count * entry


def _picked(job: Job, flat: list[Tensor], cut: Partition) -> list[Tensor]:
    """For each span of the flattened indices, what it picks."""
    x, dim = job.inputs[0], job.attrs["dim"]
    attrs = {"dim": dim, "combine": "replace", "from_end": False}
    routes, shards = _routes(job, x, flat, cut), x.shards
    wanted = [[p for p in zip(shards, own, strict=True) if len(p[1].positions)] for own in routes]
    wanted = [pairs or [(shards[0], own[0])] for pairs, own in zip(wanted, routes, strict=True)]
    positions = [[route.positions for _, route in pairs] for pairs in wanted]
    with moving.Shipment() as shipment:
        calls = [
            [[x, *(shipment.bring(i, cuts.device_of(x)) for i in r.indices)] for x, r in pairs]
            for pairs in wanted
        ]
    del routes, wanted
    picked = [[call(indexing.index, each, {"dim": dim})[0] for each in own] for own in calls]
    del calls
    with moving.Shipment() as shipment:
        results = [shipment.join(own, dim, s.device) for own, s in zip(picked, cut, strict=True)]
    del picked
    for at, own in enumerate(positions):
        if len(own) > 1:  # Back from the order of the shards to that of the index.
            rows = results[at]
            (results[at],) = call(indexing.index_put, [rows, rows, moving.cat(own)], attrs)
    return results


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
            cut = _few_spans(job, cuts.cut_of(source))
        sources = cuts.recut(source, dim, cut)
    if sums:
        return _add_partial_sums(job, sources, flat, cut)
    routes = _routes(job, x, flat, cut)
    inputs = []
    with moving.Shipment() as shipment:
        for at, shard in enumerate(x.shards):
            own, device, values = [piece[at] for piece in routes], cuts.device_of(shard), source
            if _is_tensor(source):
                pairs = zip(sources, own, strict=True)
                picked = [piece.index_select(dim, route.positions) for piece, route in pairs]
                values = shipment.join(picked, dim, device)
            local = zip(*(route.indices for route in own), strict=True)
            inputs.append([shard, values, *(shipment.join(each, 0, device) for each in local)])
    del routes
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
        tables.append(moving.on(call(job.op, inputs, job.attrs)[0], home))
    total = sum(tables[1:], tables[0])
    if job.target is not None:
        job.target.add_(total)
        return []
    return cuts.pieces_of((x + total).to(x.dtype))


def _along_lines(job: Job, x: Tensor, index: Tensor) -> bool:
    """Whether a gather or a scatter is to be routed, and not given whole lines."""
    dim = job.attrs["dim"]
    if not _is_indexed(x, dim, 1) or x.size <= cuts.GATHERED_ELEMENTS or not index.size:
        return False
    sizes = [n for at, n in enumerate(index.shape) if at != dim and n == x.shape[at]]
    count, longest = len(job.workers), max(sizes, default=1)
    is_few = index.size < cuts.SLICES_FOR_EACH * count * index.shape[dim]
    is_uneven = longest < count or (is_few and not cuts.divides_evenly(longest, count))
    return is_uneven or index.size * count <= x.size


def _coordinates(index: Tensor, dim: int) -> list[Tensor]:
    """One index for each dimension: `index` for `dim`, and an element's own place for the rest."""
    coordinates = []
    for at, size in enumerate(index.shape):
        attrs = {"count": size, "dtype": dtypes.int64}
        (own,) = call(creation.arange, [0, 1], attrs, device=cuts.home_of(index))
        coordinates.append(index if at == dim else own.view(-1, *[1] * (index.ndim - at - 1)))
    return coordinates


def _lines(index: Tensor, dim: int) -> list[tuple[int | slice, ...]]:
    """A key for each of its lines along `dim`."""
    others = np.ndindex(index.shape[:dim] + index.shape[dim + 1 :])
    return [(*at[:dim], slice(None), *at[dim:]) for at in others]


@across(indexing.gather)
def _gather(job: Job) -> list[Pieces] | None:
    """A long index goes line by line, which spares it a coordinate for each other dimension."""
    (x, index), dim = job.inputs, job.attrs["dim"]
    if not _along_lines(job, x, index):
        return None

    def pick(*inputs: Tensor) -> Tensor:
        spec = Spec(broadcast(*(each.shape for each in inputs[1:])), x.dtype)
        attrs = {"dim": 0, "from_end": job.attrs["from_end"]}
        results = _index(Job(job.workers, indexing.index, [*inputs], attrs, (spec,), None))
        assert results is not None
        return merging.joined(job, *results[0])

    if index.shape[dim] <= cuts.GATHERED_ELEMENTS:
        return cuts.pieces_of(pick(x, *_coordinates(index, dim)))
    if index.ndim == 1:
        return cuts.pieces_of(pick(x, index))
    is_alike = index.sharded_dim == dim
    cut = cuts.cut_of(index) if is_alike else cuts.even_cut(job.helpers, index.shape[dim])
    shards = cuts.blanks(index.shape, x.dtype, dim, cut)
    for key in _lines(index, dim):
        merging.joined(job, dim, shards)[key] = pick(x[key], index[key])
    for shard in shards:
        keep_failures(shard)
    return [Pieces(dim, shards)]


@across(indexing.scatter)
def _scatter(job: Job) -> list[Pieces] | None:
    (x, source, index), dim = job.inputs, job.attrs["dim"]
    if not _along_lines(job, x, index):
        return None
    if _is_tensor(source):
        source = source[tuple(map(slice, index.shape))]
    result = x.clone()  # A bad index in a later line must find the target untouched.
    if index.shape[dim] <= cuts.GATHERED_ELEMENTS:
        calls = [[result, source, *_coordinates(index, dim)]]
    else:
        calls = [
            [result[key], source[key] if _is_tensor(source) else source, index[key]]
            for key in _lines(index, dim)
        ]
    for inputs in calls:
        attrs = {"dim": 0, "combine": job.attrs["combine"], "from_end": False}
        call(indexing.index_put, inputs, attrs, target=inputs[0])
    if job.target is None:
        return cuts.pieces_of(result)
    job.target.copy_(result)
    return []


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)
