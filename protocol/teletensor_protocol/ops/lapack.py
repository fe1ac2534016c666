"""Factorisations, and the solving of linear systems.

A matrix is the last two dimensions of a tensor. Those before them are a batch, and broadcast.
"""

from typing import NamedTuple

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import broadcast, common_dtype, require
from teletensor_protocol.ops.table import Family, Spec, row

DTYPES = (dtypes.float32, dtypes.float64, *dtypes.COMPLEX)


class _Batch(NamedTuple):
    """What the results of one call have in common."""

    shape: Shape
    dtype: DType

    def of(self, *sizes: int, dtype: DType | None = None) -> Spec:
        return Spec((*self.shape, *sizes), self.dtype if dtype is None else dtype)

    def of_real(self, *sizes: int) -> Spec:
        return self.of(*sizes, dtype=dtypes.real_part(self.dtype))

    def of_complex(self, *sizes: int) -> Spec:
        return self.of(*sizes, dtype=dtypes.promote(self.dtype, dtypes.complex64))


def _matrices(a: Spec, *others: Spec) -> tuple[_Batch, int, int]:
    """The batch, and the rows and columns of `a`."""
    operands = [a, *others]
    dtype = common_dtype(operands)
    require(dtype, DTYPES)
    if any(len(each.shape) < 2 for each in operands):
        raise ValueError("expected a matrix or a batch of them, with at least 2 dimensions")
    batch = _Batch(broadcast(*(each.shape[:-2] for each in operands)), dtype)
    return batch, a.shape[-2], a.shape[-1]


def _square(a: Spec, *others: Spec) -> tuple[_Batch, int]:
    batch, m, n = _matrices(a, *others)
    if m != n:
        raise ValueError(f"the matrix must be square, not {m} by {n}")
    return batch, n


def _columns(b: Spec, rows: int) -> int:
    if b.shape[-2] != rows:
        raise ValueError(f"the sizes {rows} and {b.shape[-2]} of the two operands must agree")
    return b.shape[-1]


def _solution(a: Spec, b: Spec) -> Spec:
    batch, n = _square(a, b)
    return batch.of(n, _columns(b, n))


@row(Family.LINALG)
def solve(a: Spec, b: Spec) -> Spec:
    return _solution(a, b)


@row(Family.LINALG)
def solve_triangular(a: Spec, b: Spec, *, upper: bool, unitriangular: bool) -> Spec:
    return _solution(a, b)


@row(Family.LINALG)
def inv(a: Spec) -> Spec:
    return _solution(a, a)


@row(Family.LINALG)
def lstsq(a: Spec, b: Spec, *, rcond: float) -> tuple[Spec, ...]:
    """The solution, the squared residuals if `a` is tall, the rank and the singular values."""
    batch, m, n = _matrices(a, b)
    k = _columns(b, m)
    residuals = batch.of_real(k) if m > n else Spec((0,), dtypes.real_part(batch.dtype))
    of_a = _Batch(a.shape[:-2], batch.dtype)
    return batch.of(n, k), residuals, of_a.of(dtype=dtypes.int64), of_a.of_real(min(m, n))


@row(Family.LINALG, scalars=range(1, 3))
def pinv(a: Spec, atol: Spec, rtol: Spec, *, hermitian: bool) -> Spec:
    batch, m, n = _matrices(a)
    if hermitian:
        _square(a)
    for tolerance in (atol, rtol):
        require(tolerance.dtype, dtypes.REAL, "a tolerance")
        if broadcast(tolerance.shape, batch.shape) != batch.shape:
            raise ValueError(f"a tolerance must broadcast to the batch, {batch.shape}")
    return batch.of(n, m)


@row(Family.LINALG)
def det(a: Spec) -> Spec:
    return _square(a)[0].of()


@row(Family.LINALG)
def slogdet(a: Spec) -> tuple[Spec, Spec]:
    batch, _ = _square(a)
    return batch.of(), batch.of_real()


@row(Family.LINALG)
def cholesky(a: Spec) -> Spec:
    """The lower factor, from the lower triangle."""
    return _solution(a, a)


@row(Family.LINALG)
def cholesky_ex(a: Spec) -> tuple[Spec, Spec]:
    """Also the order of the first minor that is not positive-definite, or 0. It refuses nothing."""
    return _solution(a, a), Spec(a.shape[:-2], dtypes.int32)


@row(Family.LINALG)
def lu_factor(a: Spec, *, check: bool) -> tuple[Spec, Spec]:
    """As LAPACK packs it, with pivots from 1. With `check`, a zero pivot is refused."""
    batch, m, n = _matrices(a)
    return batch.of(m, n), batch.of(min(m, n), dtype=dtypes.int32)


@row(Family.LINALG)
def pivot_order(pivots: Spec, *, size: int) -> Spec:
    """The order in which those swaps leave `size` rows."""
    require(pivots.dtype, dtypes.INTEGER, "the pivots")
    if not pivots.shape or pivots.shape[-1] > size:
        raise ValueError(f"the pivots must be vectors of at most {size}")
    return Spec((*pivots.shape[:-1], size), dtypes.int64)


@row(Family.LINALG)
def qr(a: Spec, *, mode: str) -> tuple[Spec, Spec]:
    batch, m, n = _matrices(a)
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    k = m if mode == "complete" else min(m, n)
    return Spec((0,), batch.dtype) if mode == "r" else batch.of(m, k), batch.of(k, n)


@row(Family.LINALG)
def geqrf(a: Spec) -> tuple[Spec, Spec]:
    batch, m, n = _matrices(a)
    return batch.of(m, n), batch.of(min(m, n))


def _reflectors(a: Spec, tau: Spec, *others: Spec) -> tuple[_Batch, int, int]:
    batch, m, n = _matrices(a, Spec((1, 1), tau.dtype), *others)
    if not tau.shape or tau.shape[:-1] != a.shape[:-2] or tau.shape[-1] > min(m, n):
        raise ValueError(f"tau must have a vector of at most {min(m, n)} for each matrix")
    return batch, m, n


@row(Family.LINALG)
def householder_product(a: Spec, tau: Spec) -> Spec:
    batch, m, n = _reflectors(a, tau)
    if m < n:
        raise ValueError("the matrix must have at least as many rows as columns")
    return batch.of(m, n)


@row(Family.LINALG)
def ormqr(a: Spec, tau: Spec, b: Spec, *, left: bool, adjoint: bool) -> Spec:
    batch, m, _ = _reflectors(a, tau, b)
    _columns(b if left else Spec(b.shape[:-3:-1], b.dtype), m)
    return batch.of(*b.shape[-2:])


@row(Family.LINALG)
def svd(a: Spec, *, full_matrices: bool) -> tuple[Spec, Spec, Spec]:
    batch, m, n = _matrices(a)
    k = min(m, n)
    u, vh = (batch.of(m, m), batch.of(n, n)) if full_matrices else (batch.of(m, k), batch.of(k, n))
    return u, batch.of_real(k), vh


@row(Family.LINALG)
def svdvals(a: Spec) -> Spec:
    batch, m, n = _matrices(a)
    return batch.of_real(min(m, n))


@row(Family.LINALG)
def eigh(a: Spec, *, upper: bool) -> tuple[Spec, Spec]:
    batch, n = _square(a)
    return batch.of_real(n), batch.of(n, n)


@row(Family.LINALG)
def eigvalsh(a: Spec, *, upper: bool) -> Spec:
    batch, n = _square(a)
    return batch.of_real(n)


@row(Family.LINALG)
def eig(a: Spec) -> tuple[Spec, Spec]:
    batch, n = _square(a)
    return batch.of_complex(n), batch.of_complex(n, n)


@row(Family.LINALG)
def eigvals(a: Spec) -> Spec:
    batch, n = _square(a)
    return batch.of_complex(n)
