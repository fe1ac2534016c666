"""Discrete Fourier transforms of `n` points along `dim`. Input is cut short, or padded with zeros.

As in a scan, an element depends on the others along `dim` and on no more, so that is their family.
A transform over several dimensions is one of these after another.
"""

from typing import Literal, TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.rules import require, require_dim, resized
from teletensor_protocol.ops.table import Family, Spec, row

# Which direction is divided by n; with "ortho", each is divided by its root.
Norm: TypeAlias = Literal["backward", "ortho", "forward"]


def _spectrum_dtype(x: Spec, dim: int, n: int) -> DType:
    require_dim(dim, x.shape)
    if n < 1:
        raise ValueError(f"a transform needs at least one point, not {n}")
    return dtypes.promote(x.dtype, dtypes.complex64)


@row(Family.SCAN)
def fft(x: Spec, *, dim: int, n: int, norm: Norm, inverse: bool) -> Spec:
    return Spec(resized(x.shape, dim, n), _spectrum_dtype(x, dim, n))


@row(Family.SCAN)
def rfft(x: Spec, *, dim: int, n: int, norm: Norm) -> Spec:
    """A real signal's spectrum is symmetric, so this gives only the frequencies from 0 up."""
    require(x.dtype, dtypes.REAL)
    return Spec(resized(x.shape, dim, n // 2 + 1), _spectrum_dtype(x, dim, n))


@row(Family.SCAN)
def irfft(x: Spec, *, dim: int, n: int, norm: Norm) -> Spec:
    return Spec(resized(x.shape, dim, n), dtypes.real_part(_spectrum_dtype(x, dim, n)))
