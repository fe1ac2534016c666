"""Writing to elements that indices name, perhaps more than once.

Among writes to one element CuPy picks any, and it can add atomically in only a few dtypes. For
everything else, a stable sort brings such writes together, and each element is written once.
"""

import math
from collections.abc import Sequence

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import indexing as rows
from teletensor_protocol.ops.indexing import Combine
from teletensor_worker.backends.base import Array, Backend, Key
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import array_as, store
from teletensor_worker.ops.indexing import (
    SCATTER_BYTES,
    bits,
    blocks_along,
    check_index,
    coordinates_along,
    from_front,
    true_places,
)
from teletensor_worker.ops.reduction import reduced
from teletensor_worker.ops.registry import implements


@implements(rows.index_put)
def index_put(
    backend: Backend,
    outputs: list[Array],
    x: Array,
    source: Array | Number,
    *indices: Array,
    dim: int,
    combine: Combine,
    from_end: bool,
) -> None:
    xp, stop, sizes = backend.xp, dim + len(indices), x.shape[dim:]
    sized = list(zip(indices, sizes, strict=False))
    negatives = [check_index(backend, index, size, from_end) for index, size in sized]
    out = _start_from(backend, outputs[0], x)
    common = np.broadcast_shapes(*(index.shape for index in indices))
    shape, after = (*x.shape[:dim], *common, *x.shape[stop:]), dim + len(common)
    for block in blocks(shape, scratch.fitting(SCATTER_BYTES)):
        of_indices: Key = (*block[dim:after], ...)
        of_source: Key = (*block, ...)
        own = [
            from_front(backend, xp.broadcast_to(index, common)[of_indices], size, sign)
            for (index, size), sign in zip(sized, negatives, strict=True)
        ]
        values = source if isinstance(source, Number) else xp.broadcast_to(source, shape)[of_source]
        lines = (*block[:dim], *[slice(None)] * len(indices), *block[after:])
        _write(backend, out[lines], own, values, dim, combine)


@implements(rows.scatter)
def scatter(
    backend: Backend,
    outputs: list[Array],
    x: Array,
    source: Array | Number,
    index: Array,
    *,
    dim: int,
    combine: Combine,
) -> None:
    check_index(backend, index, x.shape[dim], from_end=False)
    out = _start_from(backend, outputs[0], x)
    for block, lines in blocks_along(index, dim):
        places = coordinates_along(backend, index[block].astype(dtypes.int64, copy=False), dim)
        values = source if isinstance(source, Number) else source[block]
        _write(backend, out[lines], places, values, 0, combine)


@implements(rows.masked_scatter)
def masked_scatter(
    backend: Backend, outputs: list[Array], x: Array, source: Array, mask: Array
) -> None:
    xp, out = backend.xp, backend.xp.atleast_1d(outputs[0])
    mask, start = xp.broadcast_to(mask, out.shape), 0
    count = int(reduced(backend, "count_nonzero", mask, (*range(mask.ndim),), dtypes.int64).item())
    if count > source.size:
        raise BadValueError(f"the mask picks {count} elements, and the source has {source.size}")
    _start_from(backend, out, x)
    elements = source.reshape(-1) if source.flags.c_contiguous else source.flat
    for block in blocks(out.shape, scratch.fitting(SCATTER_BYTES)):
        places = true_places(backend, mask[block])
        if (stop := start + places.shape[1]) > start:
            bits(out)[block][tuple(places)] = bits(
                elements[start:stop].astype(out.dtype, copy=False)
            )
            start = stop


def _start_from(backend: Backend, out: Array, x: Array) -> Array:
    """Fills `out` with `x`, unless the op is in place and it is `x` already."""
    if out.size and not backend.xp.may_share_memory(out, x):
        store(backend, out, x)
    return out


def _write(
    backend: Backend,
    out: Array,
    indices: Sequence[Array],
    source: Array | Number,
    dim: int,
    combine: Combine,
) -> None:
    """Combines `source` into `out[:, ..., :, *indices]`, which has `dim` slices in front."""
    xp, stop = backend.xp, dim + len(indices)
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    before, after, count = out.shape[:dim], out.shape[stop:], math.prod(shape)
    if count == 0 or out.size == 0:
        return
    # From here on, write number i combines values[i] into out[places[0][i], places[1][i], ...].
    places = tuple(xp.broadcast_to(index, shape).reshape(-1) for index in indices)
    values = xp.broadcast_to(array_as(backend, source, out.dtype), before + shape + after)
    values = xp.moveaxis(values.reshape(*before, count, *after), dim, 0)
    out = out.transpose(*range(dim, stop), *range(dim), *range(stop, out.ndim))

    all_alike = count == 1 or values.strides[0] == 0
    if combine == "replace" and (all_alike or backend.gpu is None):  # NumPy writes in order.
        bits(out)[places] = bits(values)
    elif combine == "add" and out.dtype.itemsize >= 4:
        _add_atomically(backend, out, places, values)
    elif combine == "add" and out.size <= values.size:  # A wide copy costs less than a sort.
        wide = out.astype(dtypes.float32 if out.dtype in dtypes.HALF else dtypes.int64)
        _add_atomically(backend, wide, places, values.astype(wide.dtype))
        store(backend, out, wide)
    else:
        _write_once_each(backend, out, places, values, combine)


def _add_atomically(backend: Backend, out: Array, places: tuple[Array, ...], values: Array) -> None:
    if out.dtype.kind == "c":
        backend.xp.add.at(out.real, places, values.real)
        backend.xp.add.at(out.imag, places, values.imag)
    elif out.dtype.kind == "f":
        backend.xp.add.at(out, places, values)
    else:  # CUDA adds 64-bit integers only as unsigned ones, which gives the same bits.
        backend.xp.add.at(bits(out), places, bits(values))


def _write_once_each(
    backend: Backend, out: Array, places: tuple[Array, ...], values: Array, combine: Combine
) -> None:
    xp, count = backend.xp, len(values)
    addresses = places[0]
    for place, size in zip(places[1:], out.shape[1:], strict=False):
        addresses = addresses * size + place
    ranked, order = xp.empty(count, dtypes.int64), xp.empty(count, dtypes.int64)
    backend.topk(addresses, ranked, order, k=count, dim=0, largest=False)
    ends_run = xp.ones(count, dtypes.bool_)
    ends_run[:-1] = ranked[:-1] != ranked[1:]
    (ends,) = true_places(backend, ends_run)
    last = order[ends]
    places = tuple(place[last] for place in places)
    if combine == "replace":
        bits(out)[places] = bits(values)[last]
        return

    def widened(array: Array, index: Array | tuple[Array, ...]) -> Array:
        return bits(array)[index].view(out.dtype).astype(dtypes.widen_half(out.dtype), copy=False)

    # A scan by doubling: after a round, each write holds the total of up to 2 * step writes of its
    # run, ending with itself. So the last of a run gets the total of all.
    ufunc = getattr(xp, {"amin": "minimum", "amax": "maximum"}.get(combine, combine))
    totals, step = widened(values, order), 1
    while step < count and (earlier := true_places(backend, ranked[step:] == ranked[:-step])).size:
        later = earlier[0] + step
        totals[later] = ufunc(totals[earlier[0]], totals[later])
        step *= 2
    bits(out)[places] = bits(ufunc(widened(out, places), totals[ends]).astype(out.dtype))
