"""Fourier transforms, on `numpy.fft` or cuFFT."""

import math

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import fourier as rows
from teletensor_protocol.ops.fourier import Norm
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda import cufft
from teletensor_worker.ops import scratch
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements

_MOST_TABLE_BYTES = 640 << 20  # That plans keep between calls, however much room there is.
_UNCOUNTED_TABLE_BYTES = 4 << 20  # So that short transforms stay fast on a worker that is full.


def _signals(backend: Backend, x: Array, dim: int, length: int, dtype: DType) -> Array:
    """A contiguous copy with `dim` last, cut short or padded to `length`."""
    x = x.swapaxes(dim, -1)[..., :length]
    create = backend.xp.empty if x.shape[-1] == length else backend.xp.zeros
    signals = create((*x.shape[:-1], length), dtype)
    store(backend, signals[..., : x.shape[-1]], x)
    return signals


def _count_tables() -> None:
    budget, held = scratch.room.budget, cufft.held_bytes()
    if held > _MOST_TABLE_BYTES:
        cufft.plan.cache_clear()
        held = 0
    budget.cached = max(held - _UNCOUNTED_TABLE_BYTES, 0)
    budget.clear_cache = cufft.plan.cache_clear if budget.cached else None
    budget.make_way(0)


def _transform(
    backend: Backend, function: str, signals: Array, out: Array, dim: int, n: int, norm: Norm
) -> None:
    gpu, out, inverse = backend.gpu, out.swapaxes(dim, -1), function.startswith("i")
    if gpu is None:
        store(backend, out, getattr(backend.xp.fft, function)(signals, n, norm=norm))
        return
    transformed = backend.xp.empty(out.shape, out.dtype)
    plan = cufft.plan(gpu, signals.dtype, out.dtype, n, math.prod(out.shape[:-1]))
    try:
        plan(signals, transformed, inverse=inverse)
    finally:
        if plan.table_bytes:
            _count_tables()
    if norm == "ortho":
        transformed /= math.sqrt(n)
    elif norm == ("backward" if inverse else "forward"):
        transformed /= n
    store(backend, out, transformed)


@implements(rows.fft)
def fft(
    backend: Backend, outputs: list[Array], x: Array, *, dim: int, n: int, norm: Norm, inverse: bool
) -> None:
    (out,) = outputs
    if out.size:
        signals = _signals(backend, x, dim, n, out.dtype)
        _transform(backend, "ifft" if inverse else "fft", signals, out, dim, n, norm)


@implements(rows.rfft)
def rfft(backend: Backend, outputs: list[Array], x: Array, *, dim: int, n: int, norm: Norm) -> None:
    (out,) = outputs
    if out.size:
        signals = _signals(backend, x, dim, n, dtypes.real_part(out.dtype))
        _transform(backend, "rfft", signals, out, dim, n, norm)


@implements(rows.irfft)
def irfft(
    backend: Backend, outputs: list[Array], x: Array, *, dim: int, n: int, norm: Norm
) -> None:
    (out,) = outputs
    if out.size:
        spectra = _signals(backend, x, dim, n // 2 + 1, dtypes.promote(out.dtype, dtypes.complex64))
        # For a real signal these terms are real. If they are not, cuFFT's result is undefined.
        spectra.imag[..., :1] = 0
        spectra.imag[..., (n + 1) // 2 :] = 0
        _transform(backend, "irfft", spectra, out, dim, n, norm)
