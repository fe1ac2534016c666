"""Factorisations and solvers, as in `torch.linalg`: batched, real and complex.

They take float32, float64, complex64 and complex128, and only `matrix_exp` waits. A matrix that one
cannot take, such as a singular one, is reported when the result is read, as a `RemoteError` that is
also a `ValueError`.
"""

from teletensor._base.missing import refusing_others
from teletensor._ops.contraction import multi_dot, vecdot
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
from teletensor._ops.lu import cholesky_ex, inv_ex, lu, lu_factor, lu_factor_ex, lu_solve, solve_ex
from teletensor._ops.matrices import (
    cond,
    diagonal,
    matrix_exp,
    matrix_norm,
    matrix_power,
    matrix_rank,
    norm,
    tensorinv,
    tensorsolve,
    vander,
    vector_norm,
)

__all__ = [
    "cholesky",
    "cholesky_ex",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "householder_product",
    "inv",
    "inv_ex",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]


refusing_others(globals())
del refusing_others
