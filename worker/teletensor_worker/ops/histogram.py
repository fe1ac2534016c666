"""Counting elements into bins."""

import math

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks
from teletensor_protocol.limits import MAX_BYTES
from teletensor_protocol.ops import histogram as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda import histogram as kernels
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.reduction import extremes
from teletensor_worker.ops.registry import Allocate, implements


def _tally(backend: Backend, totals: Array, bins: Array, weights: Array | None = None) -> None:
    """Adds how often each int64 occurs in the vector `bins`, or its total weight."""
    xp = backend.xp
    if weights is None and totals.size <= bins.size:
        totals += xp.bincount(bins, minlength=totals.size).astype(totals.dtype, copy=False)
    else:
        xp.add.at(totals, bins, 1 if weights is None else weights.astype(totals.dtype, copy=False))


@implements(rows.bincount)
def bincount(
    backend: Backend, allocate: Allocate, x: Array, weights: Array | None = None, *, minlength: int
) -> None:
    def allocate_for(least: int, greatest: int) -> Array:
        size = max(greatest + 1, minlength)
        if least < 0:
            raise BadValueError(f"the input must not be negative, and holds {least}")
        if size * dtypes.int64.itemsize > MAX_BYTES:
            raise BadValueError(f"no tensor holds {size} bins")
        return allocate(size)[0]

    if backend.gpu is not None and x.size:
        out, totals = kernels.bincount(backend.gpu, x, weights, allocate_for)
    else:
        out = allocate_for(*extremes(backend, x) if x.size else (0, -1))
        totals = backend.xp.empty(out.shape) if out.dtype == dtypes.float32 else out
        totals.fill(0)
        for block in blocks(x.shape, scratch.block_size(backend)):
            own = None if weights is None else weights[block]
            _tally(backend, totals, x[block].astype(dtypes.int64, copy=False), own)
    if totals is not out:
        store(backend, out, totals)


@implements(rows.histc)
def histc(
    backend: Backend, outputs: list[Array], x: Array, *, bins: int, low: float, high: float
) -> None:
    xp = backend.xp
    if low == high and x.size:
        low, high = map(float, extremes(backend, x))
    if not math.isfinite(high - low):
        raise BadValueError(f"the range from {low} to {high} is not finite")
    if low == high:
        low, high = low - max(1, math.ulp(low)), high + max(1, math.ulp(high))
    # As in PyTorch, narrow floats are binned in float32, so that 0.7 lies on the edge 0.7 and not
    # just below it. That is, if float32 can tell the ends apart and hold the product below.
    narrow = x.dtype in dtypes.FLOATING and x.dtype != dtypes.float64
    narrow = narrow and 1e-30 < float(np.float32(high) - np.float32(low)) * bins < 1e38
    dtype = dtypes.float32 if narrow else dtypes.float64
    start, stop, totals = dtype.type(low), dtype.type(high), xp.zeros(bins + 1, dtypes.uint64)
    shrink = 1 if math.isfinite((high - low) * bins) else 2.0**-64  # Lest the product overflow.
    count, width = dtype.type(bins * shrink), (stop - start) * shrink
    for block in blocks(x.shape, scratch.block_size(backend)):
        own = xp.asarray(x[block]).reshape(-1).astype(dtype, copy=False)
        places = ((own - start) * count / width).astype(dtypes.int64)
        # The last bin has its upper edge too. One more bin takes NaN and whatever is out of range.
        places = xp.where((own >= start) & (own <= stop), places.clip(0, bins - 1), bins)
        _tally(backend, totals, places)
    store(backend, outputs[0], totals[:bins])
