"""Finding, picking and joining elements."""

from collections.abc import Iterable, Sequence

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import Block, blocks
from teletensor_protocol.ops import indexing as rows
from teletensor_worker.backends.base import Array, Backend, Key
from teletensor_worker.backends.cuda import nonzero as marking
from teletensor_worker.errors import BadIndexError
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.reduction import extremes, real_truth
from teletensor_worker.ops.registry import Allocate, implements

SCATTER_BYTES = 160  # The most scratch memory that a write takes, with its coordinates and a sort.


def check_index(backend: Backend, index: Array, size: int, from_end: bool) -> bool:
    """Raises unless it is in range, since CuPy would wrap it round. Says if any is negative."""
    least, greatest = extremes(backend, index) if index.size else (0, -1)
    if greatest >= size or least < (-size if from_end else 0):
        raise BadIndexError.of(int(greatest if greatest >= size else least), size)
    return bool(least < 0)


def from_front(backend: Backend, index: Array, size: int, has_negatives: bool) -> Array:
    index = index.astype(dtypes.int64, copy=False)
    return backend.xp.asarray(index % size) if has_negatives else index


def checked_index(backend: Backend, index: Array, size: int, from_end: bool = False) -> Array:
    """`index` as int64 from the front, if it is in range."""
    return from_front(backend, index, size, check_index(backend, index, size, from_end))


def blocks_along(index: Array, dim: int) -> Iterable[tuple[Block, Block]]:
    """Each block of `index` that there is room for, and the lines along `dim` that it reaches."""
    for block in blocks(index.shape, scratch.fitting(SCATTER_BYTES)):
        yield block, (*block[:dim], slice(None), *block[dim + 1 :])


def checked_indices(
    backend: Backend, x: Array, indices: Sequence[Array], dim: int, from_end: bool
) -> list[Array]:
    """`checked_index` for each dimension of `x` from `dim` on."""
    sized = zip(indices, x.shape[dim:], strict=False)
    return [checked_index(backend, index, size, from_end) for index, size in sized]


def coordinates_along(backend: Backend, index: Array, dim: int) -> list[Array]:
    """One index for each dimension: `index` for `dim`, and an element's own place for the rest."""
    return [
        index if at == dim else backend.xp.arange(size).reshape(-1, *[1] * (index.ndim - at - 1))
        for at, size in enumerate(index.shape)
    ]


def true_places(backend: Backend, mask: Array) -> Array:
    """The int64 coordinates at which `mask` is set, as one row for each dimension."""
    found: list[Array] = []

    def allocate(count: int) -> Array:
        found.append(backend.xp.empty((count, mask.ndim), dtypes.int64))
        return found[0]

    backend.nonzero(mask, allocate)
    return found[0].T


def bits(x: Array) -> Array:
    """`x` as integers of its size. Moving those takes one CuPy kernel for several dtypes."""
    return x if x.dtype.kind == "c" else x.view(f"u{x.dtype.itemsize}")


def _pick(out: Array, x: Array, indices: Sequence[Array], dim: int = 0) -> None:
    if out.size:
        key: Key = (*[slice(None)] * dim, *indices)
        bits(out)[...] = bits(x)[key]


@implements(rows.nonzero)
def nonzero(backend: Backend, allocate: Allocate, x: Array) -> None:
    backend.nonzero(real_truth(backend, x), lambda count: allocate(count)[0])


@implements(rows.index_select)
def index_select(
    backend: Backend, outputs: list[Array], x: Array, index: Array, *, dim: int
) -> None:
    _pick(outputs[0], x, [checked_index(backend, index.reshape(-1), x.shape[dim])], dim)


@implements(rows.index)
def index(backend: Backend, outputs: list[Array], x: Array, *indices: Array, dim: int) -> None:
    _pick(outputs[0], x, checked_indices(backend, x, indices, dim, from_end=True), dim)


@implements(rows.gather)
def gather(
    backend: Backend, outputs: list[Array], x: Array, index: Array, *, dim: int, from_end: bool
) -> None:
    for block, lines in blocks_along(index, dim):
        own = checked_index(backend, index[block], x.shape[dim], from_end)
        _pick(outputs[0][block], x[lines], coordinates_along(backend, own, dim))


@implements(rows.masked_select)
def masked_select(backend: Backend, allocate: Allocate, x: Array, mask: Array) -> None:
    if backend.gpu is not None:
        marking.masked_select(backend.gpu, x, mask, lambda count: allocate(count)[0])
        return
    shape = np.broadcast_shapes(x.shape, mask.shape)
    x, mask = (np.broadcast_to(each, shape or 1) for each in (bits(x), mask))
    out, start = bits(allocate(int(np.count_nonzero(mask)))[0]), 0
    for block in blocks(x.shape, scratch.block_size(backend)):
        (places,) = true_places(backend, mask[block].reshape(-1))
        out[start : start + places.size] = x[block].reshape(-1)[places]
        start += places.size


@implements(rows.cat)
def cat(backend: Backend, outputs: list[Array], *parts: Array, dim: int) -> None:
    start = 0
    for part in parts:
        stop = start + part.shape[dim]
        store(backend, outputs[0][(slice(None),) * dim + (slice(start, stop),)], part)
        start = stop
