"""Factorisations and solvers, as in `torch.linalg`: batched, real and complex.

They take float32, float64, complex64 and complex128, and none of them waits. A matrix that one
cannot take, such as a singular one, is reported when the result is read, as a `RemoteError` that is
also a `ValueError`.
"""

from teletensor._ops.lapack import (
    cholesky,
    cross,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    householder_product,
    inv,
    lstsq,
    pinv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svd,
    svdvals,
)
from teletensor._ops.linalg import matmul

__all__ = [
    "cholesky",
    "cross",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "householder_product",
    "inv",
    "lstsq",
    "matmul",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
]
