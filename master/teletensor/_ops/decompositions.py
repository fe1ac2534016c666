"""Factorisations as PyTorch's top level has them: those of low rank, and the older spellings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from teletensor._base.args import as_bool, as_int, public
from teletensor._core.dispatch import deliver
from teletensor._core.tensor import Tensor
from teletensor._ops import lapack, matrices
from teletensor._ops import lu as pivoted
from teletensor._ops.random import randn

__all__ = [
    "cholesky",
    "lu",
    "lu_solve",
    "orgqr",
    "pca_lowrank",
    "pinverse",
    "qr",
    "svd",
    "svd_lowrank",
    "triangular_solve",
    "vander",
]


class Factors(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class TriangularSolution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@public
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> Factors:
    """About the `q` leading terms of the SVD of `A - M`, by `niter` rounds of random projection.

    Only products touch `A`, so it may be sparse or sharded.
    """
    if len(A._data.layout.shape) < 2:
        raise ValueError("expected a matrix, or a batch of them")
    M = None if M is None else M.expand(A.shape)

    def times(x: Tensor) -> Tensor:
        return A @ x if M is None else A @ x - M @ x

    def adjoint_times(x: Tensor) -> Tensor:
        return (x.mH @ A if M is None else x.mH @ A - x.mH @ M).mH

    rank = 6 if q is None else as_int(q, "q")
    basis = _orthonormal(times(randn(A.shape[-1], rank, dtype=A.dtype, device=A.device)))
    for _ in range(2 if niter is None else as_int(niter, "niter")):
        basis = _orthonormal(times(_orthonormal(adjoint_times(basis))))
    V, S, Uh = lapack.svd(adjoint_times(basis), full_matrices=False)
    return Factors(basis @ Uh.mH, S, V)


def _orthonormal(x: Tensor) -> Tensor:
    return lapack.qr(x).Q


@public
def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> Factors:
    """`svd_lowrank` of samples in rows, less their mean. The columns of V are the components."""
    most = min(A.shape[-2:], default=0)
    if not 0 <= (rank := min(6, most) if q is None else as_int(q, "q")) <= most:
        raise ValueError(f"q must be from 0 to {most}, not {rank}")
    if not as_bool(center, "center"):
        return svd_lowrank(A, rank, niter)
    if not A.is_sparse:  # Subtracting first loses no digits to a large mean.
        return svd_lowrank(A - A.mean(-2, keepdim=True), rank, niter)
    return svd_lowrank(A, rank, niter, A.new_ones(1, len(A)) @ A / len(A))


@public
def svd(
    input: Tensor,
    some: bool = True,
    compute_uv: bool = True,
    *,
    out: Sequence[Tensor] | None = None,
) -> Factors:
    """`linalg.svd`, reduced by default, and with V for Vh. Without `compute_uv` both are zeros."""
    if as_bool(compute_uv, "compute_uv"):
        U, S, Vh = lapack.svd(input, not as_bool(some, "some"))
        return Factors(*deliver([U, S, Vh.mH], out))
    S = lapack.svdvals(input)
    U, V = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return Factors(*deliver([U, S, V], out))


@public
def qr(input: Tensor, some: bool = True, *, out: Sequence[Tensor] | None = None) -> lapack.QRResult:
    """`linalg.qr`: reduced, or without `some` complete."""
    return lapack.qr(input, "reduced" if as_bool(some, "some") else "complete", out=out)


@public
def cholesky(input: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`linalg.cholesky`."""
    return lapack.cholesky(input, upper=upper, out=out)


@public
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`."""
    return lapack.pinv(input, rcond)


@public
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """`linalg.lu_factor_ex`, without the last result unless `get_infos`."""
    return tuple(pivoted.lu_factor_ex(A, pivot=pivot))[: 2 + as_bool(get_infos, "get_infos")]


@public
def lu_solve(
    input: Tensor, LU_data: Tensor, LU_pivots: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`linalg.lu_solve`, with the right side first."""
    return pivoted.lu_solve(LU_data, LU_pivots, input, out=out)


@public
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
    *,
    out: Sequence[Tensor] | None = None,
) -> TriangularSolution:
    """`linalg.solve_triangular`, with the right side first, and a copy of `A`."""
    matrix = A.mT if as_bool(transpose, "transpose") else A
    X = lapack.solve_triangular(
        matrix, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return TriangularSolution(*deliver([X, A.expand(*X.shape[:-2], -1, -1).clone()], out))


@public
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """`linalg.vander` of a vector, by default with the highest power first."""
    if x.ndim != 1:
        raise ValueError("expected a vector")
    powers = matrices.vander(x, N=N)
    return powers if as_bool(increasing, "increasing") else powers.flip(1)


orgqr = lapack.householder_product


class Methods:
    __slots__ = ()

    cholesky = cholesky
    lu = lu
    lu_solve = lu_solve
    orgqr = orgqr
    pinverse = pinverse
    qr = qr
    svd = svd
    triangular_solve = triangular_solve
