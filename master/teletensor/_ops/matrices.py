"""Norms and functions of matrices, from products and factorisations. Most are in `linalg`."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

from numpy.typing import DTypeLike

from teletensor._base.args import (
    Dims,
    Size,
    as_bool,
    as_distinct_dims,
    as_float,
    as_int,
    as_ints,
    public,
)
from teletensor._core.tensor import Tensor
from teletensor._ops import lapack, statistics
from teletensor._ops.composites import delivered
from teletensor._ops.creation import eye
from teletensor._ops.indexing import cat
from teletensor._ops.lu import inv_ex
from teletensor._ops.ranges import shrinkage_along
from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require

__all__ = ["logdet", "matrix_exp", "matrix_power"]

Order: TypeAlias = float | Literal["fro", "nuc"]


def _converted(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    require(x._data.layout.dtype, dtypes.INEXACT)
    if (result := x.to(dtype=dtype)).is_complex() != x.is_complex():
        raise TypeError(f"a norm of {x.dtype} cannot be taken in {result.dtype}")
    return result


@public
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The norm of the elements along `dim`, by default of all. See `tt.norm`."""
    return statistics.norm(_converted(x, dtype), as_float(ord, "ord"), dim, keepdim, out)


@public
def matrix_norm(
    A: Tensor,
    ord: Order = "fro",
    dim: Size = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """ "fro", "nuc", or the greatest column sum (1), singular value (2) or row sum (inf).

    A negative order takes the least instead.
    """
    x, dims = _converted(A, dtype), as_distinct_dims(dim, A.ndim)
    if len(dims) != 2:
        raise ValueError(f"a matrix norm takes 2 dims, not {dim}")
    if ord in ("fro", "nuc"):
        return statistics.norm(x, ord, dims, keepdim, out)
    if isinstance(ord, str) or abs(ord) not in (1, 2, math.inf):
        raise ValueError(f"ord must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    x = x.movedim(dims, (-2, -1))
    sizes = lapack.svdvals(x) if abs(ord) == 2 else x.abs().sum(-2 if abs(ord) == 1 else -1)
    result = sizes.amin(-1) if ord < 0 else sizes.amax(-1) if sizes.shape[-1] else sizes.sum(-1)
    return delivered(result.unsqueeze(min(dims)).unsqueeze(max(dims)) if keepdim else result, out)


@public
def norm(
    A: Tensor,
    ord: Order | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`vector_norm` along one dim, or `matrix_norm` along two. With no `ord`, the 2-norm of all."""
    dims = tuple(range(A.ndim)) if dim is None else as_ints(dim, "dim")
    if (ord is not None or dim is not None) and len(dims) not in (1, 2):
        raise ValueError(f"a norm takes 1 or 2 dims, not {len(dims)}")
    if ord is not None and (len(dims) == 2 or isinstance(ord, str)):
        return matrix_norm(A, ord, dims, keepdim, dtype=dtype, out=out)
    return vector_norm(A, 2 if ord is None else ord, dims, keepdim, dtype=dtype, out=out)


@public
def cond(A: Tensor, p: Order | None = None, *, out: Tensor | None = None) -> Tensor:
    """The condition number in the `matrix_norm` of order `p`, by default 2."""
    if p in (None, 2, -2):
        s = lapack.svdvals(A)
        if not s.shape[-1]:
            return delivered(s.sum(-1), out)
        return delivered(s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1], out)
    assert p is not None
    require(A._data.layout.dtype, dtypes.INEXACT)
    if A.ndim >= 2 and A.dtype not in dtypes.HALF:  # Either norm alone may be out of range.
        A = A * shrinkage_along(A, (-2, -1))
    inverse, info = inv_ex(A)
    singular = info != 0
    product = matrix_norm(A, p) * matrix_norm(inverse.masked_fill_(singular[..., None, None], 0), p)
    return delivered(product.masked_fill_(singular, math.inf), out)


@public
def matrix_rank(
    A: Tensor,
    tol: float | Tensor | None = None,
    hermitian: bool = False,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """How many singular values `pinv` would count. `tol` is `atol`, with no `rtol`."""
    if tol is not None:
        atol, rtol = tol, 0.0
    s = lapack.eigvalsh(A).abs() if as_bool(hermitian, "hermitian") else lapack.svdvals(A)
    atol = 0.0 if atol is None else atol
    rtol = (atol <= 0) * lapack.default_rtol(A) if rtol is None else rtol
    largest = s.amax(-1) if s.shape[-1] else s.sum(-1)
    return (s > (largest * rtol).maximum(atol).unsqueeze(-1)).sum(-1, out=out)


def _identity_like(A: Tensor) -> Tensor:
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ValueError("expected a square matrix, or a batch of them")
    return eye(A.shape[-1], dtype=A.dtype, device=A.device).expand(A.shape)


@public
def matrix_power(input: Tensor, n: int, *, out: Tensor | None = None) -> Tensor:
    """The product of `n` copies of a square matrix, or for a negative `n` of its inverse."""
    identity = _identity_like(input)
    if not (n := as_int(n, "n")):
        return delivered(identity.clone(), out)
    result = base = lapack.inv(input) if n < 0 else input
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return delivered(result.clone() if result is input else result, out)


@public
def matrix_exp(A: Tensor) -> Tensor:
    """The exponential of a square matrix, by scaling and squaring. It waits for its norm."""
    require(A._data.layout.dtype, dtypes.INEXACT)
    x = A.to(dtypes.widen_half(A.dtype))
    identity = _identity_like(x)
    if x.shape[-1] <= 1 or not x.numel():
        return A.exp()
    halvings = (matrix_norm(x * 2.0**-32, 1, keepdim=True).log2().ceil() + 32).clamp_min(0)
    x, result = x * 0.5**halvings, identity
    for degree in range(18 if halvings.dtype == dtypes.float64 else 10, 0, -1):
        result = identity + x @ result / degree
    for done in range(int(halvings.where(halvings.isfinite(), 0).amax())):
        result = (result @ result).where(halvings > done, result)
    return result.to(A.dtype)


@public
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant: NaN if that is real and negative."""
    sign, size = lapack.slogdet(input)
    return sign.log() + size


@public
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """`tt.diagonal`, by default of the last two dimensions."""
    return A.diagonal(offset, dim1, dim2)


@public
def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers of each element, from 0 and below `N`, along a new last dimension."""
    column = (x if x.ndim else x.reshape(1)).unsqueeze(-1)
    if (count := column.shape[-2] if N is None else as_int(N, "N")) < 0:
        raise ValueError(f"N cannot be negative, as {N} is")
    factors = cat([column.new_ones(column.shape), column.expand(*column.shape[:-1], count)], -1)
    return factors[..., :count].cumprod(-1)


def _as_square(A: Tensor, leading: int) -> Tensor:
    if not 0 <= leading <= A.ndim or (size := math.prod(A.shape[:leading])) != math.prod(
        A.shape[leading:]
    ):
        raise ValueError(f"the first {leading} dimensions must hold as many elements as the rest")
    return A.reshape(size, size)


@public
def tensorinv(A: Tensor, ind: int = 2, *, out: Tensor | None = None) -> Tensor:
    """The inverse for `tensordot` over `ind` dimensions."""
    inverse = lapack.inv(_as_square(A, as_int(ind, "ind")))
    return delivered(inverse.reshape(A.shape[ind:] + A.shape[:ind]), out)


@public
def tensorsolve(
    A: Tensor, B: Tensor, dims: Size | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The X for which `tensordot(A, X, X.ndim)` is `B`, once `dims` of `A` have gone to its end."""
    if dims is not None:
        A = A.movedim(dims, range(-len(as_ints(dims, "dim")), 0))
    solution = lapack.solve(_as_square(A, B.ndim), B.reshape(-1))
    return delivered(solution.reshape(A.shape[B.ndim :]), out)


class Methods:
    __slots__ = ()

    logdet = logdet
    matrix_exp = matrix_exp
    matrix_power = matrix_power
