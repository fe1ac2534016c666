"""Fourier transforms, on `numpy.fft` or `cupy.fft`."""

import contextlib

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import fourier as rows
from teletensor_protocol.ops.fourier import Norm
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements

_PLAN_BYTES_KEPT = 256 << 20


def _signals(backend: Backend, x: Array, dim: int, length: int, dtype: DType) -> Array:
    """A contiguous copy with `dim` last, cut short or padded to `length`."""
    x = x.swapaxes(dim, -1)[..., :length]
    create = backend.xp.empty if x.shape[-1] == length else backend.xp.zeros
    signals = create((*x.shape[:-1], length), dtype)
    store(backend, signals[..., : x.shape[-1]], x)
    return signals


def _transform(
    backend: Backend, function: str, signals: Array, out: Array, dim: int, n: int, norm: Norm
) -> None:
    fft, gpu = backend.xp.fft, backend.gpu
    try:
        with gpu.aside_at_first((function, signals.dtype, n)) if gpu else contextlib.nullcontext():
            transformed = getattr(fft, function)(signals, n, norm=norm)
        store(backend, out.swapaxes(dim, -1), transformed)
    finally:
        # CuPy keeps its latest plans, and each may hold a work area as large as its data.
        if backend.gpu is not None:
            plans = fft.config.get_plan_cache()
            if plans.get_curr_memsize() > _PLAN_BYTES_KEPT:
                plans.clear()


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
