"""Sums of powers and of exponentials, scaled so that they overflow only if their result does."""

import math
from functools import partial
from typing import Any

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import reduction, scan
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.reduction import real_truth, reduced, wide_total
from teletensor_worker.ops.registry import implements

# Up to this order, a number below 2 has a power that float32 holds.
_MODEST_ORDER = 64


def _computable(backend: Backend, x: Array, result: DType) -> Array:
    """`x` in at least float32 and the precision of `result`, and of at least rank 1."""
    dtype = dtypes.widen_half(dtypes.promote(x.dtype, result))
    return backend.xp.atleast_1d(x).astype(dtype, copy=False)


def _euclidean(backend: Backend, x: Array, dims: Shape) -> Array:
    """The 2-norm with no copy of `x`: the mean square is the variance plus the squared mean.

    Neither is negative, so nothing cancels, and float64 holds the square of any narrower float.
    """
    xp = backend.xp
    peak = reduced(backend, "amax", x, dims).astype(dtypes.float64)
    var, mean = xp.empty_like(peak), xp.empty_like(peak)
    backend.moments(x, var, mean, dims=dims, correction=0.0, root=False)
    result = xp.sqrt((var + mean * mean) * (x.size // peak.size))
    # An infinite element also makes the variance NaN, but only a NaN makes the maximum so.
    return xp.where(xp.isnan(result) & ~xp.isnan(peak), math.inf, result)


def _power_norm(backend: Backend, magnitudes: Array, dims: Shape, p: float) -> Array:
    xp = backend.xp
    if p == 1:
        return wide_total(backend, "sum", magnitudes, dims)
    if abs(p) < 1:
        return wide_total(backend, "sum", magnitudes**p, dims) ** (1 / p)
    peak = reduced(backend, "amax" if p > 0 else "amin", magnitudes, dims)
    if math.isinf(p):
        return peak
    if abs(p) <= _MODEST_ORDER:  # Dividing by a power of two rounds nothing.
        scale = xp.ldexp(xp.ones_like(peak), xp.frexp(peak)[1] - 1)
    else:
        scale = xp.where(xp.isfinite(peak) & (peak > 0), peak, xp.ones_like(peak))
    magnitudes /= scale
    if p == 2:  # On a GPU, `**` is not exact even for these.
        return xp.sqrt(wide_total(backend, "sum", xp.square(magnitudes), dims)) * scale
    magnitudes **= p
    return wide_total(backend, "sum", magnitudes, dims) ** (1 / p) * scale


@implements(reduction.norm)
def norm(
    backend: Backend, outputs: list[Array], x: Array, *, dims: Shape, p: float, **attrs: Any
) -> None:
    (out,) = outputs
    x = backend.xp.atleast_1d(x)
    if p == 0 or x.size == 0:
        result = reduced(backend, "count_nonzero", real_truth(backend, x), dims, dtypes.int64)
    elif p == 2 and x.dtype in (*dtypes.HALF, dtypes.float32):
        result = _euclidean(backend, x, dims)
    else:
        result = _power_norm(backend, backend.xp.abs(_computable(backend, x, out.dtype)), dims, p)
    store(backend, out, result.reshape(out.shape))


@implements(reduction.logsumexp)
def logsumexp(
    backend: Backend, outputs: list[Array], x: Array, *, dims: Shape, keepdim: bool
) -> None:
    xp, (out,) = backend.xp, outputs
    if x.size == 0:
        store(backend, out, xp.full((), -math.inf))
        return
    x = _computable(backend, x, out.dtype)
    peak = reduced(backend, "amax", x.real, dims)
    peak = xp.where(xp.isinf(peak), xp.zeros_like(peak), peak)  # inf - inf would be NaN.
    shifted = x - peak
    total = wide_total(backend, "sum", xp.exp(shifted, out=shifted), dims)
    store(backend, out, (xp.log(total) + peak).reshape(out.shape))


def _softmax(
    log: bool, backend: Backend, outputs: list[Array], x: Array, *, dim: int, dtype: DType
) -> None:
    if x.size == 0:
        return
    xp, x = backend.xp, _computable(backend, x, dtype)
    shifted = x - reduced(backend, "amax", x, (dim,))
    powers = xp.exp(shifted, out=None if log else shifted)
    total = wide_total(backend, "sum", powers, (dim,))
    if log:
        shifted -= xp.log(total).astype(x.dtype)
    else:
        shifted /= total.astype(x.dtype)
    store(backend, outputs[0], shifted)


implements(scan.softmax)(partial(_softmax, False))
implements(scan.log_softmax)(partial(_softmax, True))
