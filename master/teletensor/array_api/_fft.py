"""The `fft` extension."""

from collections.abc import Sequence

from teletensor._base.args import Dims, public
from teletensor._core.backing import Placement
from teletensor._core.tensor import Tensor
from teletensor._ops import fourier
from teletensor.array_api._placing import placed
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.fourier import Norm


@public
def fft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along `axis`, of `x` cut short or padded with zeros to `n` points."""
    return fourier.fft(x, n, axis, norm)


@public
def ifft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return fourier.ifft(x, n, axis, norm)


@public
def rfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The terms of a real signal's `fft` whose frequencies are not negative."""
    return fourier.rfft(x, n, axis, norm)


@public
def irfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`, with `n` points."""
    return fourier.irfft(x, n, axis, norm)


@public
def hfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform of a Hermitian signal of `n` points, given its first half."""
    return fourier.hfft(x, n, axis, norm)


@public
def ihfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return fourier.ihfft(x, n, axis, norm)


@public
def fftn(
    x: Tensor,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """`fft` along each of `axes`, with the sizes `s`."""
    return fourier.fftn(x, s, axes, norm)


@public
def ifftn(
    x: Tensor,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """The inverse of `fftn`."""
    return fourier.ifftn(x, s, axes, norm)


@public
def rfftn(
    x: Tensor,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """`fftn` of real input, with only the terms of `rfft` along the last of `axes`."""
    return fourier.rfftn(x, s, axes, norm)


@public
def irfftn(
    x: Tensor,
    /,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: Norm = "backward",
) -> Tensor:
    """The inverse of `rfftn`. `s` has the sizes of the result."""
    return fourier.irfftn(x, s, axes, norm)


@public
def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: Placement | None = None
) -> Tensor:
    """The frequencies of `fft`, for `n` samples that are `d` apart."""
    return placed(lambda at: fourier.fftfreq(n, d, dtype=dtype, device=at), n, device)


@public
def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: Placement | None = None
) -> Tensor:
    """The frequencies of `rfft`, for `n` samples that are `d` apart."""
    return placed(lambda at: fourier.rfftfreq(n, d, dtype=dtype, device=at), n, device)


@public
def fftshift(x: Tensor, /, *, axes: Dims = None) -> Tensor:
    """Rolls the zero frequency to the middle of each of `axes`."""
    return fourier.fftshift(x, axes)


@public
def ifftshift(x: Tensor, /, *, axes: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    return fourier.ifftshift(x, axes)
