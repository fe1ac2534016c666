"""Factorisations and solvers, for float32, float64, complex64 and complex128.

A matrix is the last two dimensions of a tensor; those before them are a batch. No call waits, so a
matrix that a routine cannot take is reported when the result is read, as a `RemoteError` that is
also a `ValueError`. Most of these functions are public as `teletensor.linalg`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from teletensor._base.args import as_bool, as_float, public
from teletensor._core.dispatch import call, deliver
from teletensor._core.tensor import Tensor
from teletensor._ops import linalg as products
from teletensor._ops.creation import eye
from teletensor._ops.indexing import as_tensors
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Op, Spec
from teletensor_protocol.ops import lapack as rows

__all__ = ["cholesky_inverse", "cholesky_solve", "det", "geqrf", "inverse", "ormqr", "slogdet"]


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class GeqrfResult(NamedTuple):
    a: Tensor
    tau: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def transposed(x: Tensor) -> Tensor:
    """Anything less than a matrix is left for the op's rule to refuse."""
    return x.mT if len(x._data.layout.shape) > 1 else x


def holds_vectors(A: Tensor, B: Tensor) -> bool:
    shape = B._data.layout.shape
    return len(shape) == 1 or shape == A._data.layout.shape[:-1]


def _solve(op: Op, A: Tensor, B: Tensor, **attrs: bool) -> Tensor:
    if A.ndim != 2 or B.ndim <= 2:
        return call(op, [A, B], attrs)[0]
    # One matrix serves the whole batch, so factorise it once, for all columns side by side.
    *batch, n, k = B.shape
    columns = B.mT.reshape(math.prod(batch) * k, n).mT
    return call(op, [A, columns], attrs)[0].mT.reshape(*batch, k, n).mT


@public
def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """The X for which `A @ X = B`, or `X @ A = B` if not `left`. A singular `A` is an error.

    `B` is taken as vectors if it has one dimension, or the shape `A.shape[:-1]`.
    """
    A, B = as_tensors([A, B])
    if holds_vectors(A, B):
        A = A if as_bool(left, "left") else transposed(A)
        return deliver([_solve(rows.solve, A, B.unsqueeze(-1)).squeeze(-1)], out)[0]
    if as_bool(left, "left"):
        return deliver([_solve(rows.solve, A, B)], out)[0]
    return deliver([_solve(rows.solve, transposed(A), transposed(B)).mT], out)[0]


@public
def solve_triangular(
    A: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`solve`, reading one triangle of `A`. A zero on its diagonal is an error.

    With `unitriangular`, the diagonal is taken to be ones.
    """
    A, B = as_tensors([A, B])
    upper, unit = as_bool(upper, "upper"), as_bool(unitriangular, "unitriangular")
    if as_bool(left, "left"):
        X = _solve(rows.solve_triangular, A, B, upper=upper, unitriangular=unit)
    else:
        A, B = transposed(A), transposed(B)
        X = _solve(rows.solve_triangular, A, B, upper=not upper, unitriangular=unit).mT
    return deliver([X], out)[0]


@public
def inv(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse. A singular matrix is an error."""
    return deliver(call(rows.inv, [A]), out)[0]


@public
def inverse(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Another name for `linalg.inv`."""
    return inv(input, out=out)


def default_rtol(A: Tensor) -> float:
    dtype, _, shape, _ = A._data.layout
    precision = np.finfo(dtype if dtype in rows.DTYPES else dtypes.float32)
    return float(precision.eps) * max(shape[-2:], default=0)


@public
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LstsqResult:
    """The X of least norm among those that minimise `|A @ X - B|`. `A` may have any rank.

    It goes by the SVD, whatever `driver` says. Singular values up to `rcond` times the largest, by
    default `eps * max(m, n)`, count as zero. `residuals` has the squared norm of each column of
    `A @ X - B` if `A` has more rows than columns, and else is empty.
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f"driver must be gels, gelsy, gelsd or gelss, not {driver!r}")
    A, B = as_tensors([A, B])
    rcond = default_rtol(A) if rcond is None else as_float(rcond, "rcond")
    if rcond < 0:  # LAPACK's way to ask for the machine's precision
        rcond = default_rtol(A) / max(1, *A.shape[-2:])
    vectors = holds_vectors(A, B)
    solution, *rest = call(rows.lstsq, [A, B.unsqueeze(-1) if vectors else B], {"rcond": rcond})
    return LstsqResult(solution.squeeze(-1) if vectors else solution, *rest)


@public
def pinv(
    A: Tensor,
    rcond: float | Tensor | None = None,
    hermitian: bool = False,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The Moore-Penrose pseudoinverse. With `hermitian`, only the lower triangle is read.

    Singular values up to `max(atol, rtol * the largest)` count as zero. `rtol`, or `rcond`,
    is by default `eps * max(m, n)`, or 0 if `atol` is positive.
    """
    if rcond is not None and rtol is not None:
        raise ValueError("pass rtol or rcond, not both")
    rtol = rtol if rcond is None else rcond
    atol = 0.0 if atol is None else atol
    if rtol is None:
        unset = atol <= 0 if isinstance(atol, Tensor) else as_float(atol, "atol") <= 0
        rtol = unset * default_rtol(A)
    return deliver(
        call(rows.pinv, [A, atol, rtol], {"hermitian": as_bool(hermitian, "hermitian")}), out
    )[0]


@public
def det(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The determinant."""
    return deliver(call(rows.det, [A]), out)[0]


@public
def slogdet(A: Tensor, *, out: Sequence[Tensor] | None = None) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude: 0 and -inf if it is zero."""
    return SlogdetResult(*deliver(call(rows.slogdet, [A]), out))


@public
def cholesky(A: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """The lower triangular L with `L @ L^H = A`, or with `upper` the U with `U^H @ U = A`.

    It reads only that triangle of `A`. A matrix that is not positive-definite is an error.
    """
    if as_bool(upper, "upper"):
        return deliver([call(rows.cholesky, [transposed(A)])[0].mT], out)[0]
    return deliver(call(rows.cholesky, [A]), out)[0]


@public
def cholesky_solve(
    input: Tensor, input2: Tensor, upper: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The X for which `A @ X = input`, where `input2` is the Cholesky factor of A."""
    input, input2 = as_tensors([input, input2])
    adjoint = transposed(input2).conj()
    first, second = (adjoint, input2) if as_bool(upper, "upper") else (input2, adjoint)
    return deliver(
        [solve_triangular(second, solve_triangular(first, input, upper=False), upper=True)], out
    )[0]


@public
def cholesky_inverse(input: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is `input`."""
    (spec,) = rows.inv.infer([Spec.of(input._data.layout)], {})
    identity = eye(spec.shape[-1], dtype=spec.dtype, device=input.device)
    return cholesky_solve(identity, input, upper, out=out)


@public
def qr(A: Tensor, mode: str = "reduced", *, out: Sequence[Tensor] | None = None) -> QRResult:
    """Q with orthonormal columns and upper triangular R, with `Q @ R = A`.

    Q has `min(m, n)` columns if `mode` is "reduced", m if "complete", and is empty if "r".
    """
    return QRResult(*deliver(call(rows.qr, [A], {"mode": str(mode)}), out))


@public
def geqrf(input: Tensor, *, out: Sequence[Tensor] | None = None) -> GeqrfResult:
    """QR as LAPACK packs it: R above Householder reflectors in `a`, and their scales in `tau`."""
    return GeqrfResult(*deliver(call(rows.geqrf, [input]), out))


@public
def householder_product(A: Tensor, tau: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The first n columns of the Q that the results of `geqrf` stand for."""
    return deliver(call(rows.householder_product, [A, tau]), out)[0]


@public
def ormqr(
    input: Tensor,
    tau: Tensor,
    other: Tensor,
    left: bool = True,
    transpose: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`Q @ other`, or `other @ Q` if not `left`, from the results of `geqrf` and without forming Q.

    With `transpose`, the conjugate transpose of Q is used.
    """
    attrs = {"left": as_bool(left, "left"), "adjoint": as_bool(transpose, "transpose")}
    return deliver(call(rows.ormqr, [input, tau, other], attrs), out)[0]


def _check_svd_driver(driver: str | None) -> None:
    if driver not in (None, "gesvd", "gesvdj", "gesvda"):
        raise ValueError(f"driver must be gesvd, gesvdj or gesvda, not {driver!r}")


@public
def svd(
    A: Tensor,
    full_matrices: bool = True,
    *,
    driver: str | None = None,
    out: Sequence[Tensor] | None = None,
) -> SVDResult:
    """U, S and Vh with `U @ diag(S) @ Vh = A`, and S descending. The worker picks the driver.

    U and Vh are square, or without `full_matrices` have only `min(m, n)` columns and rows.
    """
    _check_svd_driver(driver)
    attrs = {"full_matrices": as_bool(full_matrices, "full_matrices")}
    return SVDResult(*deliver(call(rows.svd, [A], attrs), out))


@public
def svdvals(A: Tensor, *, driver: str | None = None, out: Tensor | None = None) -> Tensor:
    """The singular values, descending."""
    _check_svd_driver(driver)
    return deliver(call(rows.svdvals, [A]), out)[0]


def _triangle(UPLO: str) -> dict[str, bool]:
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    return {"upper": UPLO in "Uu"}


@public
def eigh(A: Tensor, UPLO: str = "L", *, out: Sequence[Tensor] | None = None) -> EigResult:
    """A Hermitian matrix's eigenvalues, ascending, and its orthonormal eigenvectors, as columns.

    It reads only the lower triangle, or the upper if `UPLO` is "U".
    """
    return EigResult(*deliver(call(rows.eigh, [A], _triangle(UPLO)), out))


@public
def eigvalsh(A: Tensor, UPLO: str = "L", *, out: Tensor | None = None) -> Tensor:
    """The eigenvalues of `eigh`, without the eigenvectors."""
    return deliver(call(rows.eigvalsh, [A], _triangle(UPLO)), out)[0]


@public
def eig(A: Tensor, *, out: Sequence[Tensor] | None = None) -> EigResult:
    """Eigenvalues in no set order, and eigenvectors of norm 1 as columns. Both are complex."""
    return EigResult(*deliver(call(rows.eig, [A]), out))


@public
def eigvals(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The eigenvalues of `eig`, without the eigenvectors."""
    return deliver(call(rows.eigvals, [A]), out)[0]


@public
def cross(input: Tensor, other: Tensor, *, dim: int = -1, out: Tensor | None = None) -> Tensor:
    """The cross products of the vectors along `dim`."""
    return products.cross(input, other, dim, out=out)


class Methods:
    __slots__ = ()

    cholesky_inverse = cholesky_inverse
    cholesky_solve = cholesky_solve
    det = det
    geqrf = geqrf
    inverse = inverse
    ormqr = ormqr
    slogdet = slogdet
