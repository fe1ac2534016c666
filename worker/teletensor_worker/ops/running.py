"""Scans, a tile at a time. Each tile starts from the last slice of the one before it."""

import math
from functools import partial

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import running as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.keys import keys_of, nan_key
from teletensor_worker.ops.registry import implements
from teletensor_worker.ops.scratch import along, block_size

_CACHED_TILE = 1 << 16
_RUN = 16
_TRIANGLE = np.tri(_RUN)
_TRANSPOSED = _TRIANGLE.T.copy()  # BLAS is twice as fast with this as with a view.
_NARROW_FLOATS = (*dtypes.HALF, dtypes.float32)


def _slice(dim: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, slice(start, stop))


def accumulate(backend: Backend, ufunc: str, tile: Array, dim: int, carry: Array | None) -> Array:
    """Scans a contiguous `tile` in place, from `carry`. Returns the carry for the next."""
    xp = backend.xp
    combine, first = getattr(xp, ufunc), tile[_slice(dim, 0, 1)]
    if carry is not None:
        first[...] = combine(carry, first)
    if backend.gpu is None:
        combine.accumulate(tile, dim, out=tile)
    elif ufunc in ("add", "multiply"):
        # With no axis, CuPy uses CUB's scan, which suits a single long row far better.
        scan = xp.cumsum if ufunc == "add" else xp.cumprod
        tile[...] = scan(tile, None if first.size == 1 else dim).reshape(tile.shape)
    else:  # CuPy has no other scans. After each round, an element covers twice as many.
        for power in range((tile.shape[dim] - 1).bit_length()):
            later = tile[_slice(dim, 1 << power, None)]
            later[...] = combine(tile[_slice(dim, 0, -1 << power)], later)
    return tile[_slice(dim, -1, None)].copy()


def _sums_by_products(tile: Array, dim: int, carry: Array | None) -> Array | None:
    """NumPy's scan waits for each addition. BLAS sums short runs, by a triangle of ones, in less.

    The order of additions differs, which rounding to a narrower float hides. It declines infinities
    and NaN, since the triangle's zeros would spread them backwards.
    """
    length, inner = tile.shape[dim], math.prod(tile.shape[dim + 1 :])
    if length % _RUN or 1 < inner < _RUN // 2:
        return None
    runs = tile.reshape(-1, length // _RUN, _RUN, inner)
    totals = runs.reshape(-1, _RUN) @ _TRIANGLE[-1] if inner == 1 else _TRIANGLE[-1] @ runs
    before = np.add.accumulate(totals.reshape(len(runs), -1, inner), 1)
    if not np.isfinite(before[:, -1]).all():
        return None
    if carry is not None:
        if not np.isfinite(carry).all():
            return None
        runs[:, :, 0] += carry.reshape(-1, 1, inner)
    runs[:, 1:, 0] += before[:, :-1]
    sums = runs.reshape(-1, _RUN) @ _TRANSPOSED if inner == 1 else _TRIANGLE @ runs
    return sums.reshape(tile.shape)


def running_totals(
    backend: Backend, ufunc: str, out: Array, x: Array, dim: int, totals: Array | None = None
) -> None:
    """They are kept in 64 bits and rounded once. `totals` gives the start, and gets the end."""
    wide = rows.accumulator(out.dtype)
    is_rounded_sum = backend.gpu is None and ufunc == "add" and out.dtype in _NARROW_FLOATS
    limit = _CACHED_TILE if backend.gpu is None else block_size(backend)
    for tiles in along(x.shape, dim, limit, _RUN) if x.size else ():
        lines = (*tiles[0][:dim], slice(None), *tiles[0][dim + 1 :])
        carry = None if totals is None else totals[lines]
        for key in tiles:
            tile = x[key].astype(out.dtype, copy=False).astype(wide, order="C")
            if is_rounded_sum and (sums := _sums_by_products(tile, dim, carry)) is not None:
                tile, carry = sums, sums[_slice(dim, -1, None)]
            else:
                carry = accumulate(backend, ufunc, tile, dim, carry)
            store(backend, out[key], tile)
        if totals is not None:
            totals[lines] = carry


@implements(rows.scan_from)
def scan_from(
    backend: Backend,
    outputs: list[Array],
    x: Array,
    start: Array,
    *,
    dim: int,
    dtype: DType,
    product: bool,
) -> None:
    out, totals = outputs
    store(backend, totals, start)
    running_totals(backend, "multiply" if product else "add", out, x, dim, totals)


@implements(rows.logcumsumexp)
def logcumsumexp(backend: Backend, outputs: list[Array], x: Array, *, dim: int) -> None:
    running_totals(backend, "logaddexp", outputs[0], x, dim)


def _extremes(largest: bool, backend: Backend, outputs: list[Array], x: Array, *, dim: int) -> None:
    xp, (values, indices), unsigned = backend.xp, outputs, f"u{x.dtype.itemsize}"
    for tiles in along(x.shape, dim, block_size(backend)) if x.size else ():
        lines = x[(*tiles[0][:dim], slice(None), *tiles[0][dim + 1 :])].view(unsigned)
        best = latest = None
        for key in tiles:
            keys = keys_of(backend, x[key])
            if not largest and x.dtype in dtypes.FLOATING:
                keys = xp.where(keys == nan_key(x.dtype), keys, -keys)
            elif not largest:
                keys = ~keys
            peaks = keys.copy(order="C")
            best = accumulate(backend, "maximum", peaks, dim, best)
            places = xp.arange(key[dim].start, key[dim].start + keys.shape[dim], dtype=dtypes.int64)
            winners = (keys == peaks) * places.reshape(-1, *[1] * (x.ndim - dim - 1))
            latest = accumulate(backend, "maximum", winners, dim, latest)
            indices[key] = winners
            values.view(unsigned)[key] = xp.take_along_axis(lines, winners, dim)


implements(rows.cummax)(partial(_extremes, True))
implements(rows.cummin)(partial(_extremes, False))
