"""Finding, picking and joining elements."""

from collections.abc import Sequence

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.ops import indexing as rows
from teletensor_worker.backends.base import Array, Backend, Key
from teletensor_worker.backends.cuda import nonzero as marking
from teletensor_worker.errors import BadIndexError
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.reduction import extremes, real_truth
from teletensor_worker.ops.registry import Allocate, implements


def checked_index(backend: Backend, index: Array, size: int, from_end: bool = False) -> Array:
    """`index` as int64 from the front, if it is in range. CuPy would wrap a bad one round."""
    least, greatest = extremes(backend, index) if index.size else (0, -1)
    if greatest >= size or least < (-size if from_end else 0):
        raise BadIndexError.of(greatest if greatest >= size else least, size)
    index = index.astype(dtypes.int64, copy=False)
    return backend.xp.asarray(index % size) if least < 0 else index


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
    if index.size:
        index = checked_index(backend, index, x.shape[dim], from_end)
        _pick(outputs[0], x, coordinates_along(backend, index, dim))


@implements(rows.masked_select)
def masked_select(backend: Backend, allocate: Allocate, x: Array, mask: Array) -> None:
    if backend.gpu is not None:
        marking.masked_select(backend.gpu, x, mask, lambda count: allocate(count)[0])
        return
    shape = np.broadcast_shapes(x.shape, mask.shape)
    x, mask = (backend.xp.broadcast_to(each, shape).reshape(-1) for each in (bits(x), mask))
    (places,) = true_places(backend, mask)
    _pick(allocate(places.size)[0], x, [places])


@implements(rows.cat)
def cat(backend: Backend, outputs: list[Array], *parts: Array, dim: int) -> None:
    start = 0
    for part in parts:
        stop = start + part.shape[dim]
        store(backend, outputs[0][(slice(None),) * dim + (slice(start, stop),)], part)
        start = stop
