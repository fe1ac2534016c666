"""Transforms of a signal's short frames, and the windows that taper those."""

from __future__ import annotations

import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from teletensor._base.args import as_bool, as_float, as_int, public
from teletensor._core.backing import Placement
from teletensor._core.tensor import Tensor
from teletensor._ops import fourier
from teletensor._ops.creation import arange, linspace, new, ones
from teletensor._ops.padding import constant_pad_nd, pad
from teletensor._ops.rearranging import view_as_real
from teletensor._ops.special import i0e
from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require

__all__ = [
    "bartlett_window",
    "blackman_window",
    "hamming_window",
    "hann_window",
    "istft",
    "kaiser_window",
    "stft",
]


def _window(
    shape: Callable[[Tensor], Tensor],
    length: int,
    periodic: bool,
    dtype: DTypeLike | None,
    device: Placement | None,
) -> Tensor:
    """`shape` is given places from -1 to 1. A periodic window stops one step short of 1."""
    attrs = new(as_int(length, "window_length"), dtype)
    require(attrs["dtype"], dtypes.FLOATING)
    if length <= 1:
        return ones(length, dtype=attrs["dtype"], device=device)
    places = linspace(
        -1, 1, length + as_bool(periodic, "periodic"), dtype=dtypes.float64, device=device
    )
    return shape(places[:length]).to(attrs["dtype"])


@public
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`alpha - beta * cos(2 pi n / N)`."""
    return _window(
        lambda t: alpha + beta * (math.pi * t).cos(), window_length, periodic, dtype, device
    )


@public
def hann_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`sin(pi n / N) ** 2`."""
    return hamming_window(window_length, periodic, 0.5, 0.5, dtype=dtype, device=device)


@public
def blackman_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`0.42 - 0.5 cos(2 pi n / N) + 0.08 cos(4 pi n / N)`."""

    def shape(t: Tensor) -> Tensor:
        return 0.42 + 0.5 * (math.pi * t).cos() + 0.08 * (2 * math.pi * t).cos()

    return _window(shape, window_length, periodic, dtype, device)


@public
def bartlett_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """A triangle."""
    return _window(lambda t: 1 - t.abs(), window_length, periodic, dtype, device)


@public
def kaiser_window(
    window_length: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`i0(beta * sqrt(1 - t ** 2)) / i0(beta)`, for t from -1 to 1."""

    def shape(t: Tensor) -> Tensor:
        peak = t.new_full((), abs(as_float(beta, "beta")))
        own = peak * (1 - t * t).sqrt()
        return i0e(own) / i0e(peak) * (own - peak).exp()

    return _window(shape, window_length, periodic, dtype, device)


def _framing(
    signal: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
) -> tuple[int, Tensor]:
    """The step between frames, and the window, padded to `n_fft`."""
    hop = as_int(n_fft, "n_fft") // 4 if hop_length is None else as_int(hop_length, "hop_length")
    length = n_fft if win_length is None else as_int(win_length, "win_length")
    if hop < 1 or not 0 < length <= n_fft:
        raise ValueError(f"expected a positive hop_length, and a win_length from 1 to {n_fft}")
    if window is None:
        window = signal.new_ones(length, dtype=dtypes.real_part(signal.dtype))
    if window.shape != (length,):
        raise ValueError(f"the window must be a vector of {length}")
    before = (n_fft - length) // 2
    return hop, constant_pad_nd(window, (before, n_fft - length - before))


def _frame_cells(signal: Tensor, count: int, n_fft: int, hop: int) -> Tensor:
    starts = arange(0, count * hop, hop, device=signal.device)
    return starts.unsqueeze(1) + arange(n_fft, device=signal.device)


@public
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Tensor:
    """The transform of each frame of a signal or a batch of them, as (..., frequencies, frames)."""
    require(input._data.layout.dtype, dtypes.INEXACT)
    hop, taper = _framing(input, n_fft, hop_length, win_length, window)
    signal = pad(input, (n_fft // 2,) * 2, pad_mode) if as_bool(center, "center") else input
    if signal.ndim not in (1, 2) or signal.shape[-1] < n_fft:
        raise ValueError(f"expected a vector or a batch of them, of at least {n_fft} samples")
    if signal.sharded_dim == signal.ndim - 1:
        frames = signal[
            ..., _frame_cells(signal, (signal.shape[-1] - n_fft) // hop + 1, n_fft, hop)
        ]
    else:
        frames = signal.unfold(-1, n_fft, hop)
    frames = frames * taper
    halved = not frames.is_complex() if onesided is None else onesided
    spectra = (fourier.rfft if halved else fourier.fft)(
        frames, norm="ortho" if normalized else None
    ).mT
    return view_as_real(spectra) if return_complex is False else spectra


@public
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to `input`. It waits, to check that no sample is lost."""
    require(input._data.layout.dtype, dtypes.COMPLEX)
    hop, taper = _framing(input, n_fft, hop_length, win_length, window)
    if input.ndim not in (2, 3) or not input.shape[-1]:
        raise ValueError("expected (frequencies, frames), or a batch of those")
    halved = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (n_fft // 2 + 1 if halved else n_fft) or (halved and return_complex):
        raise ValueError(f"{input.shape[-2]} frequencies do not give this result of n_fft={n_fft}")
    spectra = input.mT if return_complex else input.mT[..., : n_fft // 2 + 1]
    inverse = fourier.ifft if return_complex else fourier.irfft
    frames = inverse(spectra, n_fft, norm="ortho" if normalized else None) * taper
    count = input.shape[-1]
    cells, total = _frame_cells(input, count, n_fft, hop).reshape(-1), n_fft + hop * (count - 1)
    start = n_fft // 2 if as_bool(center, "center") else 0
    kept = slice(start, total - start if length is None else start + as_int(length, "length"))

    def overlapped(x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-2], total).index_add_(-1, cells, x.flatten(-2))[..., kept]

    envelope = overlapped(taper.square().expand(count, n_fft))
    if (envelope.abs() < 1e-11).any():
        raise ValueError("the windows leave some samples out; use a shorter hop_length")
    signal = overlapped(frames) / envelope
    return signal if length is None else constant_pad_nd(signal, (0, length - signal.shape[-1]))


class Methods:
    __slots__ = ()

    istft = istft
    stft = stft
