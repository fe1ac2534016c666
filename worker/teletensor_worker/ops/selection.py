"""Order statistics and sets. They work on integer keys, for as many lines as there is room."""

from collections.abc import Iterable

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import Block, blocks
from teletensor_protocol.ops import selection as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.keys import (
    copy_keys,
    key_dtype,
    keys_of,
    nan_key,
    segments,
    sorted_keys,
    sorting_bytes,
    values_of,
)
from teletensor_worker.ops.reduction import reduced
from teletensor_worker.ops.registry import implements
from teletensor_worker.ops.running import accumulate

_CACHE_LINE = 64
_PIVOT_BITS = 16  # A round of bisection tries 2 to this power of keys, for all ranks together.


def _sortable(backend: Backend, x: Array) -> int:
    """How many elements there is room to sort. The other half is for the blocks."""
    return scratch.room.get() // 2 // sorting_bytes(backend, x.dtype)


def _bundles(backend: Backend, x: Array, results: int = 1) -> Iterable[Block]:
    """Lines to take together: a block of them, or all that share their cache lines."""
    length, block = x.shape[-1], scratch.block_size(backend)
    interleaved = min(abs(x.strides[-1]), _CACHE_LINE) // x.dtype.itemsize
    count = min(max(block // length, interleaved), _sortable(backend, x) // length)
    return blocks(x.shape[:-1], min(count, block // results))


def _count(backend: Backend, mask: Array) -> Array:
    return reduced(backend, "count_nonzero", mask, (mask.ndim - 1,), dtypes.int64)


def _pick(backend: Backend, out: Array, lines: Array, indices: Array) -> None:
    unsigned = f"u{out.dtype.itemsize}"
    out.view(unsigned)[...] = backend.xp.take_along_axis(lines.view(unsigned), indices, -1)


@implements(rows.sort_values)
def sort_values(backend: Backend, outputs: list[Array], x: Array) -> None:
    (out,) = outputs
    if not x.size:
        return
    if backend.gpu is not None:
        for bundle in _bundles(backend, x):
            order = backend.xp.empty(x[bundle].shape, dtypes.int64)
            backend.topk(
                x[bundle], out[bundle], order, k=x.shape[-1], dim=x.ndim - 1, largest=False
            )
    elif x.dtype in dtypes.HALF:
        keys = copy_keys(backend, x, out.view(key_dtype(x.dtype)))
        keys.sort()
        for block in blocks(x.shape, scratch.block_size(backend)):
            out[block] = values_of(backend, keys[block], x.dtype)
    else:
        for segment in segments(backend, x):
            out[..., segment] = x[..., segment]
        out.sort()


@implements(rows.kth)
def kth(backend: Backend, outputs: list[Array], x: Array, ranks: Array, *, indices: bool) -> None:
    xp, length, count = backend.xp, x.shape[-1], ranks.shape[-1]
    for bundle in _bundles(backend, x, count) if ranks.size else ():
        lines, places = x[bundle], ranks[bundle].clip(0, length - 1)
        values, *where = (out[bundle] for out in outputs)
        if length > _sortable(backend, x):
            keys, _ = bisect(backend, lines, places)
        elif backend.gpu is not None:
            ordered, order = xp.empty(lines.shape, x.dtype), xp.empty(lines.shape, dtypes.int64)
            backend.topk(lines, ordered, order, k=length, dim=x.ndim - 1, largest=False)
            for out, source in zip((values, *where), (ordered, order), strict=False):
                _pick(backend, out, source, places)
            continue
        else:
            keys = _select(copy_keys(backend, lines), places)
        if not indices:
            store(backend, values, values_of(backend, keys, x.dtype))
            continue
        for at in range(count):
            one = (..., slice(at, at + 1))
            where[0][one] = _locate(backend, lines, keys[one], places[one])
        _pick(backend, values, lines, where[0])


@implements(rows.median)
def median(backend: Backend, outputs: list[Array], x: Array) -> None:
    xp, middle = backend.xp, (x.shape[-1] - 1) // 2
    ranks = xp.broadcast_to(xp.full((), middle, dtypes.int64), outputs[0].shape)
    kth(backend, outputs, x, ranks, indices=True)
    if x.dtype not in dtypes.FLOATING or x.size == 0:
        return
    for block in blocks(x.shape[:-1], scratch.block_size(backend)):
        peak, first = found = [xp.empty(out[block].shape, out.dtype) for out in outputs]
        backend.arg_reduce(x[block], peak, first, largest=True, dims=(x.ndim - 1,))
        for out, new in zip(outputs, found, strict=True):
            xp.copyto(out[block], new, where=peak != peak)


def _select(keys: Array, places: Array) -> Array:
    """NumPy's partition is vectorised for one place only, and slower than its sort for more."""
    if places.min() == places.max():
        keys.partition(places.flat[0])
    else:
        keys.sort()
    return np.take_along_axis(keys, places, -1)


def bisect(
    backend: Backend, line: Array, places: Array, *, largest: bool = False
) -> tuple[Array, Array]:
    """The keys at `places` of one line that there is no room to copy, and how many are less.

    Each is the greatest key with no more than its place below it. A pass finds some of its bits.
    """
    xp, dtype = backend.xp, key_dtype(line.dtype)
    bits = max(_PIVOT_BITS - (places.size - 1).bit_length(), 4)
    found = xp.full((places.size, 1), np.iinfo(dtype).min, dtype)
    for top in range(8 * dtype.itemsize, 0, -bits):
        shift = max(top - bits, 0)
        steps = xp.arange(1 << (top - shift), dtype=dtypes.int64) << shift
        pivots = found + steps.astype(dtype)
        below = xp.zeros(pivots.shape, dtypes.int64)
        for segment in segments(backend, line):
            keys = keys_of(backend, line[..., segment].ravel(), largest=largest)
            below += xp.searchsorted(sorted_keys(backend, keys), pivots)
        best = _count(backend, below <= places.reshape(-1, 1)) - 1
        found, less = (xp.take_along_axis(each, best, -1) for each in (pivots, below))
    return found.reshape(places.shape), less.reshape(places.shape)


def _locate(backend: Backend, lines: Array, keys: Array, places: Array) -> Array:
    """The index of the element that a stable sort puts in each line's place, given its key."""
    xp, found, nth, ties = backend.xp, backend.xp.zeros_like(places), places, []
    for segment in segments(backend, lines):
        own = keys_of(backend, lines[..., segment])
        nth = nth - _count(backend, own < keys)
        ties.append((segment, _count(backend, own == keys)))
    for segment, count in ties:
        here = (nth >= 0) & (nth < count)
        if backend.gpu is not None or here.any():  # A GPU would have to be waited for.
            seen = (keys_of(backend, lines[..., segment]) == keys).cumsum(-1)
            found = xp.where(here, _count(backend, seen <= nth) + segment.start, found)
        nth = nth - count
    return found


@implements(rows.mode)
def mode(backend: Backend, outputs: list[Array], x: Array) -> None:
    for bundle in _bundles(backend, x) if x.size else ():
        ordered = sorted_keys(backend, x[bundle])
        places = _end_of_longest_run(backend, ordered, x.dtype in dtypes.FLOATING)
        keys = backend.xp.take_along_axis(ordered, places, -1)
        del ordered
        values, indices = (out[bundle] for out in outputs)
        indices[...] = _locate(backend, x[bundle], keys, places)
        _pick(backend, values, x[bundle], indices)


def _end_of_longest_run(backend: Backend, ordered: Array, has_nans: bool) -> Array:
    """The count of equal keys before each first peaks at the end of the first longest run."""
    xp, last, carry = backend.xp, ordered.ndim - 1, None
    longest, end = (xp.zeros((*ordered.shape[:-1], 1), dtypes.int64) for _ in range(2))
    for segment in segments(backend, ordered):
        keys, earlier = ordered[..., 1:][..., segment], ordered[..., :-1][..., segment]
        if not keys.size:
            break
        is_first = keys != earlier
        if has_nans:
            is_first |= keys == nan_key(keys.dtype)
        places = xp.arange(keys.shape[-1], dtype=dtypes.int64) + (segment.start + 1)
        starts = is_first * places
        carry = accumulate(backend, "maximum", starts, last, carry)
        repeats, at = xp.empty_like(longest), xp.empty_like(end)
        backend.arg_reduce(places - starts, repeats, at, largest=True, dims=(last,))
        end = xp.where(repeats > longest, at + (segment.start + 1), end)
        longest = xp.maximum(longest, repeats)
    return end


@implements(rows.isin)
def isin(backend: Backend, outputs: list[Array], x: Array, members: Array) -> None:
    xp, dtype = backend.xp, dtypes.promote(x.dtype, members.dtype)
    out, x = xp.atleast_1d(outputs[0]), xp.atleast_1d(x)
    out.fill(False)
    step = scratch.room.get() // 2 // (sorting_bytes(backend, dtype) + dtype.itemsize)
    for start in range(0, len(members) if x.size else 0, step):
        ordered = sorted_keys(backend, members[start : start + step].astype(dtype, copy=False))
        for block in blocks(x.shape, scratch.block_size(backend)):
            keys = keys_of(backend, x[block].astype(dtype, copy=False))
            found = ordered[xp.searchsorted(ordered, keys).clip(0, len(ordered) - 1)] == keys
            out[block] |= found & (keys != nan_key(dtype)) if dtype in dtypes.FLOATING else found


@implements(rows.histogram)
def histogram(
    backend: Backend, outputs: list[Array], x: Array, edges: Array, weights: Array | None = None
) -> None:
    xp, x, ends = backend.xp, backend.xp.atleast_1d(x), copy_keys(backend, edges)
    ends[-1:] += ends[-1:] != nan_key(x.dtype)  # So that the last edge itself lies below it.
    totals = xp.zeros(len(ends) + 1, dtypes.float64)  # With a bin for what is beyond each end.
    for block in blocks(x.shape, scratch.block_size(backend)) if x.size else ():
        if weights is None:
            totals[1:-1] += xp.diff(xp.searchsorted(sorted_keys(backend, x[block].ravel()), ends))
        else:
            bins = xp.searchsorted(ends, keys_of(backend, x[block].ravel()), "right")
            xp.add.at(totals, bins, xp.atleast_1d(weights)[block].ravel().astype(totals.dtype))
    store(backend, outputs[0], totals[1:-1])
