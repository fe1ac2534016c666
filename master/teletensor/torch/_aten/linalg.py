"""Factorisations, solvers and Fourier transforms."""

from __future__ import annotations

import teletensor as tt
from teletensor.torch._layouts import Result
from teletensor.torch._rules import lowers
from teletensor_protocol.ops.fourier import Norm

linalg = tt.linalg

# These take their arguments as teletensor's functions do.
for _name in """
    cholesky_ex eig householder_product inv_ex lstsq lu lu_factor_ex lu_solve matrix_exp qr
    solve_triangular
""".split():  # noqa: SIM905
    lowers(f"linalg_{_name}")(getattr(linalg, _name))
for _name in """
    cholesky cholesky_inverse cholesky_solve geqrf lu_unpack ormqr triangular_solve
""".split():  # noqa: SIM905
    lowers(_name)(getattr(tt, _name))
lowers("_linalg_eigvals")(linalg.eigvals)


def _factors(a: tt.Tensor) -> list[tt.Tensor]:
    """As backward passes expect: PyTorch factorises the transpose where that spares a copy."""
    return list(linalg.lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a))


@lowers("_linalg_det")
def det(a: tt.Tensor) -> list[tt.Tensor]:
    return [linalg.det(a), *_factors(a)[:2]]


@lowers("_linalg_slogdet")
def slogdet(a: tt.Tensor) -> list[tt.Tensor]:
    return [*linalg.slogdet(a), *_factors(a)[:2]]


@lowers("_linalg_solve_ex")
def solve(a: tt.Tensor, b: tt.Tensor, *, left: bool, check_errors: bool) -> list[tt.Tensor]:
    solution, info = linalg.solve_ex(a, b, left=left, check_errors=check_errors)
    return [solution, *linalg.lu_factor_ex(a)[:2], info]


@lowers("_linalg_eigh")
def eigh(a: tt.Tensor, triangle: str, with_vectors: bool) -> list[tt.Tensor]:
    if with_vectors:
        return list(linalg.eigh(a, triangle))
    return [linalg.eigvalsh(a, triangle), a.new_empty(0)]


@lowers("_linalg_svd")
def svd(a: tt.Tensor, full_matrices: bool, with_vectors: bool) -> list[tt.Tensor]:
    if with_vectors:
        return list(linalg.svd(a, full_matrices))
    return [a.new_empty(0), linalg.svdvals(a), a.new_empty(0)]


@lowers("_cdist_forward")
def cdist(a: tt.Tensor, b: tt.Tensor, p: float) -> tt.Tensor:
    return tt.cdist(a, b, p)


lowers("_pdist_forward")(tt.nn.functional.pdist)

# ATen numbers what a transform divides by: nothing, the root of its length, or its length.
_FORWARD_NORMS: tuple[Norm, ...] = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


@lowers("_fft_c2c")
def fft(x: tt.Tensor, dims: list[int], divisor: int, forward: bool) -> tt.Tensor:
    if not dims:
        return x
    if forward:
        return tt.fft.fftn(x, None, dims, _FORWARD_NORMS[divisor])
    return tt.fft.ifftn(x, None, dims, _INVERSE_NORMS[divisor])


@lowers("_fft_r2c")
def rfft(x: tt.Tensor, dims: list[int], divisor: int, onesided: bool) -> tt.Tensor:
    return (tt.fft.rfftn if onesided else tt.fft.fftn)(x, None, dims, _FORWARD_NORMS[divisor])


@lowers("_fft_c2r")
def irfft(x: tt.Tensor, dims: list[int], divisor: int, *, result: Result) -> tt.Tensor:
    return tt.fft.irfftn(x, [result.shape[dim] for dim in dims], dims, _INVERSE_NORMS[divisor])
