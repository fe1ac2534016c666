"""Sparse COO ops. Their scratch memory goes with the number of entries, never with the shape.

On a GPU, those whose sizes are known raise a flag for a bad index, and go on. That is safe, since
CuPy wraps an index round.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import runs
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import sparse as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda.generator.mapping import prepare_map
from teletensor_worker.backends.cuda.scatter import prepare_lone_check
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.indexing import bits, checked_index, true_places
from teletensor_worker.ops.reduction import reduced
from teletensor_worker.ops.registry import Allocate, Launch, implements
from teletensor_worker.ops.scratch import block_size

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_CACHED_LAUNCHES = 256

# What goes with a run of entries, as an array with a row for each.
Terms = Callable[[slice], Array]


def _check(backend: Backend, indices: Array, size: Shape) -> None:
    for coordinates, length in zip(indices, size, strict=True):
        checked_index(backend, coordinates, length)


_prepare_check = functools.lru_cache(_CACHED_LAUNCHES)(prepare_lone_check)


def _check_without_waiting(backend: Backend, indices: Array, size: Shape) -> None:
    if backend.gpu is None or 0 in size:  # Then any index is bad, and has nowhere to wrap round to.
        _check(backend, indices, size)
        return
    for coordinates, length in zip(indices, size, strict=True):
        check = _prepare_check(backend.gpu, backend.gpu.layout(coordinates), length, False)
        check([backend.gpu.address(coordinates)])


@functools.lru_cache(_CACHED_LAUNCHES)
def _prepare_guarded_copy(gpu: "Gpu", out: Layout, source: Layout) -> Launch:
    return prepare_map(gpu, lambda x: x, out, source, is_watched=True)


def _store_unless_failed(backend: Backend, out: Array, source: Array) -> None:
    if gpu := backend.gpu:
        copy = _prepare_guarded_copy(gpu, gpu.layout(out), gpu.layout(source))
        copy(gpu.address(out), gpu.address(source))
    else:
        store(backend, out, source)


def _keys(backend: Backend, indices: Array, size: Shape) -> Array:
    """The row-major position of each entry."""
    keys = backend.xp.zeros(indices.shape[1], dtypes.int64)
    for coordinates, length in zip(indices, size, strict=True):
        keys *= length
        keys += coordinates
    return keys


def _sorted(backend: Backend, keys: Array) -> tuple[Array, Array]:
    """The keys in order, and where each came from. Equal keys keep their order."""
    ordered, origins = backend.xp.empty_like(keys), backend.xp.empty_like(keys)
    backend.topk(keys, ordered, origins, k=keys.size, dim=0, largest=False)
    return ordered, origins


def _accumulator(dtype: DType) -> DType:
    """Wide, so that the order of a GPU's atomic sums hardly shows, and a dtype that has them."""
    return dtypes.uint64 if dtype in dtypes.EXACT else dtypes.promote(dtype, dtypes.float64)


def _sum_into(backend: Backend, out: Array, slots: Array, terms: Terms) -> None:
    """Sets each row of `out` to the sum of the terms of the entries that have it as their slot."""
    if out.size == 0:
        return
    xp, dtype = backend.xp, _accumulator(out.dtype)
    sums = xp.zeros(out.shape, dtype)
    reals = sums.reshape(-1).view(dtypes.real_part(dtype))
    width = reals.size // len(out)
    step = max(1, block_size(backend) // width)
    for part in runs(slots.size, step):
        at = slots[part] if width == 1 else slots[part, None] * width + xp.arange(width)
        addends = xp.ascontiguousarray(terms(part).astype(dtype, copy=False))
        xp.add.at(reals, at.reshape(-1), addends.reshape(-1).view(reals.dtype))
    store(backend, out, sums)


def _coalesced(backend: Backend, indices: Array, values: Array, size: Shape) -> tuple[Array, Array]:
    _check(backend, indices, size)
    xp, keys = backend.xp, _keys(backend, indices, size)
    if keys.size < 2 or reduced(backend, "all", keys[1:] > keys[:-1], (0,)).item():
        return indices, values
    keys, origins = _sorted(backend, keys)
    is_first = xp.ones(keys.size, dtypes.bool_)
    is_first[1:] = keys[1:] != keys[:-1]
    del keys
    firsts = origins[true_places(backend, is_first)[0]]
    slots = xp.cumsum(is_first, dtype=dtypes.int64)
    slots -= 1
    sums = xp.empty((firsts.size, *values.shape[1:]), values.dtype)
    _sum_into(backend, sums, slots, lambda part: bits(values)[origins[part]].view(values.dtype))
    del slots
    return indices[:, firsts], sums


def _totals_for_each(backend: Backend, indices: Array, values: Array, size: Shape) -> Array:
    """For each entry, the sum of all with its index. Unlike coalescing, this needs no size."""
    keys = _keys(backend, indices, size)
    slots = backend.xp.searchsorted(_sorted(backend, keys)[0], keys)
    del keys
    sums = backend.xp.empty(values.shape, values.dtype)
    _sum_into(backend, sums, slots, lambda part: values[part])
    return bits(sums)[slots].view(values.dtype)


@implements(rows.sparse_coo, can_fail=True)
def sparse_coo(
    backend: Backend, outputs: list[Array], *parts: Array, size: Shape, dtype: DType
) -> None:
    _check_without_waiting(backend, parts[0], size)
    for out, part in zip(outputs, parts, strict=True):
        store(backend, out, part)


@implements(rows.coalesce)
def coalesce(
    backend: Backend, allocate: Allocate, indices: Array, values: Array, *, size: Shape
) -> None:
    parts = _coalesced(backend, indices, values, size)
    for out, part in zip(allocate(len(parts[1])), parts, strict=True):
        store(backend, out, part)


@implements(rows.sparse_intersect)
def sparse_intersect(
    backend: Backend, allocate: Allocate, first: Array, second: Array, *, size: Shape
) -> None:
    for indices in (first, second):
        _check(backend, indices, size)
    both = backend.xp.concatenate([_keys(backend, indices, size) for indices in (first, second)])
    keys, origins = _sorted(backend, both)
    (pairs,) = true_places(backend, keys[1:] == keys[:-1])
    in_first, in_second = allocate(pairs.size)
    in_first[...] = origins[pairs]
    in_second[...] = origins[pairs + 1] - first.shape[1]


@implements(rows.sparse_take, can_fail=True)
def sparse_take(
    backend: Backend, outputs: list[Array], dense: Array, indices: Array, *, shape: Shape
) -> None:
    _check_without_waiting(backend, indices, shape[: len(indices)])
    if outputs[0].size:
        dense = dense[(*[None] * (len(shape) - dense.ndim), ...)]
        # Dimensions that only repeat are dropped, since indexing might copy them out in full.
        dims = zip(indices, dense.shape, dense.strides, strict=False)
        key = [coordinates if size > 1 and stride else 0 for coordinates, size, stride in dims]
        bits(outputs[0])[...] = bits(dense)[(*key, ...)]


@implements(rows.sparse_add, can_fail=True, guarded=True)
def sparse_add(
    backend: Backend, outputs: list[Array], dense: Array, indices: Array, values: Array
) -> None:
    (out,) = outputs
    xp, dtype = backend.xp, dtypes.widen_half(dtypes.promote(dense.dtype, values.dtype))
    size = dense.shape[: len(indices)]
    if backend.gpu is None:
        indices, values = _coalesced(backend, indices, values, size)
    else:
        _check_without_waiting(backend, indices, size)
        values = _totals_for_each(backend, indices, values, size) if values.size else values
    if out.size and not xp.may_share_memory(out, dense):
        _store_unless_failed(backend, out, dense)
    if values.size == 0:
        return
    # Writes that collide have the same value. After a failure it is the one that was there.
    cells, key = bits(out), (*indices, ...) if len(indices) else (None, ...)
    picked = cells[key].view(out.dtype)
    sums = picked.astype(dtype) + (values if len(indices) else values[:1]).astype(dtype)
    _store_unless_failed(backend, picked, sums)
    cells[key] = bits(picked)


@implements(rows.sparse_matmul, can_fail=True)
def sparse_matmul(
    backend: Backend,
    outputs: list[Array],
    indices: Array,
    values: Array,
    dense: Array,
    **attrs: object,
) -> None:
    (out,) = outputs
    _check_without_waiting(backend, indices, (len(out), len(dense)))
    dtype = dtypes.widen_half(out.dtype)
    matrix = dense.astype(dtype, copy=False).reshape(len(dense), math.prod(dense.shape[1:]))
    if backend.gpu is None:
        matrix = backend.xp.ascontiguousarray(matrix)  # Else `take` would copy it for each block.

    def products(part: slice) -> Array:
        factors = values[part, None].astype(dtype, copy=False)
        return backend.xp.multiply(matrix.take(indices[1, part], 0), factors)

    _sum_into(backend, out, indices[0], products)
