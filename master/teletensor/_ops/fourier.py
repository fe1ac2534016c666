"""Discrete Fourier transforms. They are public as `teletensor.fft`."""

from __future__ import annotations

from typing import TYPE_CHECKING, get_args

from numpy.typing import DTypeLike

from teletensor._base.args import (
    Dims,
    Size,
    as_dim,
    as_distinct_dims,
    as_float,
    as_int,
    as_ints,
    public,
)
from teletensor._core.backing import Placement
from teletensor._core.dispatch import call, deliver
from teletensor._ops.creation import arange, new
from teletensor._ops.unary import conj
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import fourier as rows
from teletensor_protocol.ops.fourier import Norm
from teletensor_protocol.ops.rules import require

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_OPPOSITE: dict[Norm, Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _as_norm(norm: Norm | None) -> Norm:
    if norm is not None and norm not in get_args(Norm):
        raise ValueError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return norm or "backward"


def _along(
    op: Op, input: Tensor, n: int | None, dim: int, norm: Norm | None, **attrs: bool
) -> Tensor:
    shape = input._data.layout.shape
    if not shape:
        raise IndexError("a tensor of rank 0 has no dimensions")
    dim = as_dim(dim, len(shape))
    if n is None:
        n = 2 * (shape[dim] - 1) if op is rows.irfft else shape[dim]
    return call(op, [input], {"dim": dim, "n": as_int(n, "n"), "norm": _as_norm(norm), **attrs})[0]


def _steps(input: Tensor, s: Size | None, dim: Dims) -> list[tuple[int | None, int]]:
    """The `n` and the `dim` of each transform along one dimension."""
    rank = len(input._data.layout.shape)
    sizes = None if s is None else as_ints(s, "a size")
    last = range(-(rank if sizes is None else len(sizes)), 0)
    dims = as_distinct_dims(last if dim is None else dim, rank)
    if not dims:
        raise ValueError("there must be a dimension to transform")
    if sizes is None:
        return [(None, each) for each in dims]
    if len(sizes) != len(dims):
        raise ValueError(f"sizes {s} and dims {dim} do not pair up")
    return [(None if n == -1 else n, each) for n, each in zip(sizes, dims, strict=True)]


def _along_each(
    input: Tensor, steps: list[tuple[int | None, int]], norm: Norm | None, *, inverse: bool
) -> Tensor:
    for n, dim in steps:
        input = _along(rows.fft, input, n, dim, norm, inverse=inverse)
    return input


@public
def fft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The transform along `dim`, of the input cut short or padded with zeros to `n` points.

    `norm` says which direction is divided by `n`: "backward", the default, or "forward". With
    "ortho" each is divided by its root.
    """
    return deliver([_along(rows.fft, input, n, dim, norm, inverse=False)], out)[0]


@public
def ifft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `fft`."""
    return deliver([_along(rows.fft, input, n, dim, norm, inverse=True)], out)[0]


@public
def rfft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The first `n // 2 + 1` terms of a real signal's `fft`. The rest are their conjugates."""
    return deliver([_along(rows.rfft, input, n, dim, norm)], out)[0]


@public
def irfft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `rfft`. `n` is the length of the result, and by default is even."""
    return deliver([_along(rows.irfft, input, n, dim, norm)], out)[0]


@public
def hfft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The transform, which is real, of a Hermitian signal of `n` points, given its first half."""
    return irfft(conj(input), n, dim, _OPPOSITE[_as_norm(norm)], out=out)


@public
def ihfft(
    input: Tensor,
    n: int | None = None,
    dim: int = -1,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `hfft`."""
    return deliver([conj(rfft(input, n, dim, _OPPOSITE[_as_norm(norm)]))], out)[0]


@public
def fftn(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = None,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`fft` along each `dim`, by default the last `len(s)` or all. -1 in `s` keeps a size."""
    return deliver([_along_each(input, _steps(input, s, dim), norm, inverse=False)], out)[0]


@public
def ifftn(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = None,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `fftn`."""
    return deliver([_along_each(input, _steps(input, s, dim), norm, inverse=True)], out)[0]


@public
def rfftn(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = None,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`fftn` of real input, with only the terms of `rfft` along the last `dim`."""
    *steps, last = _steps(input, s, dim)
    return deliver([_along_each(rfft(input, *last, norm), steps, norm, inverse=False)], out)[0]


@public
def irfftn(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = None,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `rfftn`. `s` has the sizes of the result."""
    *steps, (n, last) = _steps(input, s, dim)
    return irfft(_along_each(input, steps, norm, inverse=True), n, last, norm, out=out)


@public
def hfftn(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = None,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`fftn` of a Hermitian signal, given its first half along the last `dim`."""
    return irfftn(conj(input), s, dim, _OPPOSITE[_as_norm(norm)], out=out)


@public
def ihfftn(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = None,
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The inverse of `hfftn`."""
    return deliver([conj(rfftn(input, s, dim, _OPPOSITE[_as_norm(norm)]))], out)[0]


@public
def fft2(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = (-2, -1),
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`fftn`, by default of the last two dimensions."""
    return fftn(input, s, dim, norm, out=out)


@public
def ifft2(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = (-2, -1),
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`ifftn`, by default of the last two dimensions."""
    return ifftn(input, s, dim, norm, out=out)


@public
def rfft2(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = (-2, -1),
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`rfftn`, by default of the last two dimensions."""
    return rfftn(input, s, dim, norm, out=out)


@public
def irfft2(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = (-2, -1),
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`irfftn`, by default of the last two dimensions."""
    return irfftn(input, s, dim, norm, out=out)


@public
def hfft2(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = (-2, -1),
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`hfftn`, by default of the last two dimensions."""
    return hfftn(input, s, dim, norm, out=out)


@public
def ihfft2(
    input: Tensor,
    s: Size | None = None,
    dim: Dims = (-2, -1),
    norm: Norm | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`ihfftn`, by default of the last two dimensions."""
    return ihfftn(input, s, dim, norm, out=out)


def _frequencies(cycles: Tensor, n: int, d: float, dtype: DTypeLike | None) -> Tensor:
    chosen = new(n, dtype)["dtype"]
    require(chosen, dtypes.INEXACT)
    return (cycles.double() / (n * as_float(d, "d"))).to(chosen)


@public
def fftfreq(
    n: int, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart."""
    cycles = arange(as_int(n, "n"), device=device)
    return _frequencies(cycles.where(2 * cycles < n, cycles - n), n, d, dtype)


@public
def rfftfreq(
    n: int, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """The frequency of each term of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(arange(as_int(n, "n") // 2 + 1, device=device), n, d, dtype)


def _shifted(input: Tensor, dim: Dims, direction: int) -> Tensor:
    shape = input._data.layout.shape
    dims = as_distinct_dims(range(len(shape)) if dim is None else dim, len(shape))
    if not dims or not shape:
        return input.clone()
    return input.roll([direction * (shape[each] // 2) for each in dims], dims)


@public
def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Rolls the zero frequency to the middle of each `dim`, by default of all."""
    return _shifted(input, dim, 1)


@public
def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(input, dim, -1)
