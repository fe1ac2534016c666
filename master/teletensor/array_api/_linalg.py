"""The `linalg` extension."""

import math
from typing import Literal

import teletensor.linalg as linalg  # With `from`, the package would take its lock for imports.
from teletensor._base.args import Dims, as_float, as_int, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor._ops.lapack import EigResult, QRResult, SlogdetResult, SVDResult
from teletensor.array_api import _statistical
from teletensor.array_api._axes import as_axis, rank_of, reduce
from teletensor.array_api._data_types import finfo
from teletensor.array_api._linear_algebra import require_matrices
from teletensor_protocol.dtypes import DType


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.ndim)]


@public
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L^H = x`, or with `upper` its conjugate transpose."""
    return linalg.cholesky(x, upper=upper)


@public
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors along `axis`. The other axes broadcast."""
    rank = max(rank_of(x1), rank_of(x2))
    return linalg.cross(_with_rank(x1, rank), _with_rank(x2, rank), dim=as_axis(axis, rank))


@public
def det(x: Tensor, /) -> Tensor:
    """The determinant."""
    return linalg.det(x)


@public
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A view of each matrix's diagonal. A positive `offset` picks one above the main diagonal."""
    require_matrices(x)
    return x.diagonal(offset, -2, -1)


@public
def eig(x: Tensor, /) -> EigResult:
    """Eigenvalues in no set order, and eigenvectors as columns. Both are complex."""
    return linalg.eig(x)


@public
def eigh(x: Tensor, /) -> EigResult:
    """A Hermitian matrix's eigenvalues, ascending, and its eigenvectors as columns."""
    return linalg.eigh(x)


@public
def eigvals(x: Tensor, /) -> Tensor:
    """The eigenvalues of `eig`."""
    return linalg.eigvals(x)


@public
def eigvalsh(x: Tensor, /) -> Tensor:
    """The eigenvalues of `eigh`."""
    return linalg.eigvalsh(x)


@public
def inv(x: Tensor, /) -> Tensor:
    """The inverse."""
    return linalg.inv(x)


@public
def matrix_norm(
    x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Tensor:
    """Each matrix's Frobenius or nuclear norm, or the norm that `ord` 1, 2 or inf induces.

    Those are the greatest column sum, singular value and row sum. Negated, they are the least.
    """
    require_matrices(x)
    if ord is None or ord in ("fro", "nuc"):
        return tt.norm(x, ord, (-2, -1), keepdims)
    order = as_float(ord, "ord")
    if abs(order) not in (1, 2, math.inf):
        raise ValueError(f"ord must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord}")
    sizes = svdvals(x) if abs(order) == 2 else tt.norm(x, 1, -2 if abs(order) == 1 else -1)
    norms = tt.norm(sizes, math.inf, -1) if order > 0 else sizes.amin(-1)
    return norms[..., None, None] if keepdims else norms


@public
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Each square matrix to an integer power, by repeated squaring."""
    require_matrices(x)
    if x.shape[-2] != x.shape[-1]:
        raise ValueError("the matrices must be square")
    if (n := as_int(n, "n")) == 0:
        return tt.eye(x.shape[-1], dtype=x.dtype, device=x.device).expand(x.shape).clone()
    power = base = x if n > 0 else inv(x)
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if bit == "1" else power @ power
    return x.clone() if power is x else power


@public
def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest, by default `eps * max(m, n)`."""
    values = svdvals(x)
    if rtol is None:
        rtol = finfo(x).eps * max(x.shape[-2:])
    cutoff = values[..., :1] * (rtol[..., None] if isinstance(rtol, Tensor) else rtol)
    return (values > cutoff).count_nonzero(-1)


@public
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The products of each element of one vector with each of another."""
    return tt.outer(x1, x2)


@public
def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """The Moore-Penrose pseudoinverse, with `rtol` as for `matrix_rank`."""
    return linalg.pinv(x, rtol=rtol)


@public
def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Q with orthonormal columns and upper triangular R, with `Q @ R = x`."""
    return linalg.qr(x, mode)


@public
def slogdet(x: Tensor, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    return linalg.slogdet(x)


@public
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The X for which `x1 @ X = x2`. `x2` is a vector only if it has one dimension."""
    # With one dimension fewer than `x1`, `tt.linalg.solve` might take it for a batch of vectors.
    return linalg.solve(x1, _with_rank(x2, rank_of(x1)) if rank_of(x2) > 1 else x2)


@public
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDResult:
    """U, S and Vh with `U @ diag(S) @ Vh = x`, and S descending."""
    return linalg.svd(x, full_matrices)


@public
def svdvals(x: Tensor, /) -> Tensor:
    """The singular values, descending."""
    return linalg.svdvals(x)


@public
def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The sum of each matrix's `diagonal`, with the dtypes of `sum`."""
    return _statistical.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


@public
def vector_norm(
    x: Tensor, /, *, axis: Dims = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The `ord`-norm of the elements along `axis`. With 0, how many are not zero."""
    return reduce(tt.norm, x, axis, keepdims, p=as_float(ord, "ord"))
