"""The LU factorisation, and the routines that report a failure as a number and raise nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from teletensor._base.args import as_bool, public
from teletensor._core.dispatch import call, deliver
from teletensor._core.tensor import Tensor
from teletensor._ops import lapack
from teletensor._ops.composites import delivered
from teletensor._ops.creation import arange, eye
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Spec
from teletensor_protocol.ops import lapack as rows

__all__ = ["lu_unpack"]


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor


class CheckedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


class UnpackedLU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class CheckedSolution(NamedTuple):
    result: Tensor
    info: Tensor


class CheckedInverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class CheckedCholesky(NamedTuple):
    L: Tensor
    info: Tensor


def _factor(A: Tensor, pivot: bool, check: bool) -> list[Tensor]:
    if not as_bool(pivot, "pivot"):
        raise ValueError("LU without pivoting is not offered")
    return call(rows.lu_factor, [A], {"check": as_bool(check, "check_errors")})


@public
def lu_factor(A: Tensor, *, pivot: bool = True, out: Sequence[Tensor] | None = None) -> PackedLU:
    """L and U in one matrix, and the swaps of rows, from 1. A zero pivot is an error."""
    return PackedLU(*deliver(_factor(A, pivot, True), out))


@public
def lu_factor_ex(
    A: Tensor,
    *,
    pivot: bool = True,
    check_errors: bool = False,
    out: Sequence[Tensor] | None = None,
) -> CheckedLU:
    """`lu_factor`, with the place of the first zero pivot, from 1, or 0 if there is none."""
    packed, pivots = _factor(A, pivot, check_errors)
    regular = (packed.diagonal(0, -2, -1) != 0).cumprod(-1).sum(-1)
    info = (regular + 1) % (pivots.shape[-1] + 1)
    return CheckedLU(*deliver([packed, pivots, info.int()], out))


def _order(pivots: Tensor, size: int) -> Tensor:
    return call(rows.pivot_order, [pivots], {"size": size})[0]


@public
def lu_unpack(
    LU_data: Tensor,
    LU_pivots: Tensor,
    unpack_data: bool = True,
    unpack_pivots: bool = True,
    *,
    out: Sequence[Tensor] | None = None,
) -> UnpackedLU:
    """The matrices that the results of `linalg.lu_factor` stand for. Those not wanted are empty."""
    _, pivots = rows.lu_factor.infer([Spec.of(LU_data._data.layout)], {"check": False})
    m, k = LU_data.shape[-2], pivots.shape[-1]
    P, L, U = (LU_data.new_empty(0) for _ in range(3))
    if as_bool(unpack_pivots, "unpack_pivots"):
        if LU_pivots.shape != pivots.shape:
            raise ValueError(f"the pivots must have shape {pivots.shape}")
        places = arange(m, device=LU_data.device).unsqueeze(1)
        P = (places == _order(LU_pivots, m).unsqueeze(-2)).to(LU_data.dtype)
    if as_bool(unpack_data, "unpack_data"):
        L = LU_data[..., :k].tril(-1) + eye(m, k, dtype=LU_data.dtype, device=LU_data.device)
        U = LU_data[..., :k, :].triu()
    return UnpackedLU(*deliver([P, L, U], out))


@public
def lu(A: Tensor, *, pivot: bool = True, out: Sequence[Tensor] | None = None) -> UnpackedLU:
    """A permutation P, a lower triangular L with a unit diagonal, and U, with `P @ L @ U = A`."""
    packed, pivots = _factor(A, pivot, False)
    return lu_unpack(packed, pivots, out=out)


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    index = order.unsqueeze(-1)
    rank = max(x.ndim, index.ndim)
    x, index = (each.reshape((1,) * (rank - each.ndim) + each.shape) for each in (x, index))
    return x.take_along_dim(index, -2)


@public
def lu_solve(
    LU: Tensor,
    pivots: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    adjoint: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`solve`, from the results of `lu_factor`; with `adjoint`, for the conjugate transpose."""
    if not as_bool(left, "left"):
        return delivered(lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH, out)
    rows.solve.infer([Spec.of(x._data.layout) for x in (LU, B)], {})
    if pivots.shape != LU.shape[:-1]:
        raise ValueError(f"the pivots must have shape {LU.shape[:-1]}")
    order, solve = _order(pivots, LU.shape[-1]), lapack.solve_triangular
    if as_bool(adjoint, "adjoint"):
        LU = LU.mH
        X = solve(LU, solve(LU, B, upper=False), upper=True, unitriangular=True)
        return delivered(_reordered(X, order.argsort()), out)
    halfway = solve(LU, _reordered(B, order), upper=False, unitriangular=True)
    return solve(LU, halfway, upper=True, out=out)


@public
def solve_ex(
    A: Tensor,
    B: Tensor,
    *,
    left: bool = True,
    check_errors: bool = False,
    out: Sequence[Tensor] | None = None,
) -> CheckedSolution:
    """`solve`, with the `info` of `lu_factor_ex`. A singular matrix gives NaN."""
    packed, pivots, info = lu_factor_ex(A, check_errors=check_errors)
    packed.masked_fill_((info != 0)[..., None, None], float("nan"))
    if lapack.holds_vectors(A, B):
        side = -1 if left else -2
        X = lu_solve(packed, pivots, B.unsqueeze(side), left=left).squeeze(side)
    else:
        X = lu_solve(packed, pivots, B, left=left)
    return CheckedSolution(*deliver([X, info], out))


@public
def inv_ex(
    A: Tensor, *, check_errors: bool = False, out: Sequence[Tensor] | None = None
) -> CheckedInverse:
    """`inv`, with the `info` of `lu_factor_ex`. A singular matrix gives NaN."""
    (spec,) = rows.inv.infer([Spec.of(A._data.layout)], {})
    identity = eye(spec.shape[-1], dtype=spec.dtype, device=A.device).expand(spec.shape)
    return CheckedInverse(*solve_ex(A, identity, check_errors=check_errors, out=out))


@public
def cholesky_ex(
    A: Tensor,
    *,
    upper: bool = False,
    check_errors: bool = False,
    out: Sequence[Tensor] | None = None,
) -> CheckedCholesky:
    """`cholesky`, with the order of the first minor that is not positive-definite, or 0."""
    if as_bool(check_errors, "check_errors"):
        results = [lapack.cholesky(A, upper=upper), A.new_zeros(A.shape[:-2], dtype=dtypes.int32)]
    else:
        L, info = call(rows.cholesky_ex, [lapack.transposed(A) if as_bool(upper, "upper") else A])
        results = [L.mT if upper else L, info]
    return CheckedCholesky(*deliver(results, out))
