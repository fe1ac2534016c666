"""How ops go in parts along the very dimension that they work on, when one line is too long."""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks, runs
from teletensor_protocol.ops import linalg, order, reduction, scan, selection
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.keys import keys_of, sorting_bytes
from teletensor_worker.ops.needs import Work
from teletensor_worker.ops.reduction import reduced
from teletensor_worker.ops.selection import bisect
from teletensor_worker.ops.tiling import Tiler, in_parts


@in_parts(reduction.norm, reduction.logsumexp, reduction.any_, reduction.all_)
@in_parts(reduction.count_nonzero)
def _reduce_twice(tiler: Tiler, work: Work, must: bool) -> bool:
    """The halves are reduced, and then their two results."""
    op, (out, x), attrs = work.op, work.arrays, work.attrs
    if not must or not attrs["dims"]:
        return False
    xp, dim = (
        tiler.backend.xp,
        max(attrs["dims"], key=lambda d: abs(x.strides[d]) * (x.shape[d] > 1)),
    )
    wide = dtypes.promote(out.dtype, dtypes.float64) if out.dtype in dtypes.INEXACT else out.dtype
    both, own = (
        xp.empty((2, *out.shape), wide),
        {**attrs, "dtype": wide} if "dtype" in attrs else attrs,
    )
    for at, half in enumerate(xp.array_split(x, 2, dim)):
        tiler.run(Work(op, [both[at, ...]], [half], own))
    if op is reduction.count_nonzero or attrs.get("p") == 0:
        store(tiler.backend, out, xp.asarray(both[0] + both[1]))
    else:
        tiler.run(Work(op, [out], [both], {**attrs, "dims": (0,), "keepdim": False}))
    return True


@in_parts(scan.softmax, scan.log_softmax)
def _softmax(tiler: Tiler, work: Work, must: bool) -> bool:
    if not must:
        return False
    backend, (out, x), dims = tiler.backend, work.arrays, (work.attrs["dim"],)
    xp, dtype = backend.xp, dtypes.widen_half(dtypes.promote(x.dtype, out.dtype))
    peak = reduced(backend, "amax", x, dims).astype(dtype)
    total = xp.zeros(peak.shape, dtypes.float64)
    tiles = list(blocks(x.shape, scratch.block_size(backend)))
    for tile in tiles:
        total += reduced(backend, "sum", xp.exp(x[tile].astype(dtype) - peak), dims, dtypes.float64)
    for tile in tiles:
        shifted = x[tile].astype(dtype) - peak
        if work.op is scan.softmax:
            store(backend, out[tile], xp.exp(shifted) * (1 / total.astype(dtype)))
        else:
            store(backend, out[tile], shifted - xp.log(total).astype(dtype))
    return True


@in_parts(linalg.matmul)
def _inner_product(tiler: Tiler, work: Work, must: bool) -> bool:
    backend, (out, a, b) = tiler.backend, work.arrays
    if not must or a.shape[-1] < 2:
        return False
    both = backend.xp.empty((2, *out.shape), dtypes.widen_half(out.dtype))
    lefts, rights = (backend.xp.array_split(x, 2, d) for x, d in [(a, -1), (b, max(b.ndim - 2, 0))])
    with scratch.room.shrunk_to(max(scratch.room.get() - both.nbytes, scratch.ALLOWANCE // 2)):
        for at, factors in enumerate(zip(lefts, rights, strict=True)):
            tiler.run(Work(work.op, [both[at, ...]], factors, work.attrs))
    both[0] += both[1]
    store(backend, out, both[0, ...])
    return True


@in_parts(order.topk, selection.sort_values)
def _sort(tiler: Tiler, work: Work, must: bool) -> bool:
    if not must:
        return False
    dim, largest = work.attrs.get("dim", -1), work.attrs.get("largest", False)
    *outputs, x = (tiler.backend.xp.moveaxis(each, dim, -1) for each in work.arrays)
    for line in np.ndindex(x.shape[:-1]):
        _sort_line(tiler.backend, [out[line] for out in outputs], x[line], largest)
    return True


def _sort_line(backend: Backend, outputs: list[Array], x: Array, largest: bool) -> None:
    """Finds the keys at which the results divide into stretches that there is room to sort.

    Each segment of the input is then sorted and dealt out to the stretches, in order, so that ties
    stay in theirs. Last, each stretch is sorted where it lies.
    """
    xp, count, unsigned = backend.xp, len(outputs[0]), f"u{x.dtype.itemsize}"
    step = scratch.room.get() // (sorting_bytes(backend, x.dtype) + 8 * x.dtype.itemsize + 64)
    starts = xp.arange(0, count, step, dtype=dtypes.int64)
    stops = xp.minimum(starts + step, count)
    pivots, below = bisect(backend, x, stops - 1, largest=largest)
    ties_wanted, filled = stops - below, starts.copy()
    for run in runs(len(x), step):
        values, indices = _sorted(backend, x[run], largest)
        keys = keys_of(backend, values, largest=largest)
        first, last = (xp.searchsorted(keys, pivots, side) for side in ("left", "right"))
        ends = first + xp.minimum(ties_wanted, last - first).clip(0, None)
        ties_wanted -= last - first
        begins = xp.concatenate([xp.zeros(1, ends.dtype), ends[:-1]])
        taken = xp.arange(int(ends[-1]), dtype=dtypes.int64)
        places = taken + (filled - begins)[xp.searchsorted(ends, taken, "right")]
        filled += ends - begins
        outputs[0].view(unsigned)[places] = values.view(unsigned)[: len(taken)]
        for out in outputs[1:]:
            out[places] = indices[: len(taken)] + run.start
    for run in runs(count, step):
        own, *where = (out[run] for out in outputs)
        values, among = _sorted(backend, own, largest)
        own.view(unsigned)[...] = values.view(unsigned)
        for out in where:
            out[...] = out[among]


def _sorted(backend: Backend, x: Array, largest: bool) -> tuple[Array, Array]:
    values, indices = backend.xp.empty(x.shape, x.dtype), backend.xp.empty(x.shape, dtypes.int64)
    backend.topk(x, values, indices, k=len(x), dim=0, largest=largest)
    return values, indices
