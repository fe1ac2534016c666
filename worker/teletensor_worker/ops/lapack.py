"""Factorisations and solvers, on `numpy.linalg` or `cupy.linalg`.

Left alone, the two disagree about bad input: NumPy raises, or returns NaN, and CuPy returns
whatever was in its buffers. Here both refuse it, with the same words. That makes the worker wait
for the GPU, but never the master for the worker.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.linalg import LinAlgError

from teletensor_protocol import dtypes
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import lapack as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops import balancing
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.reduction import reduced
from teletensor_worker.ops.registry import implements


class Routine(Protocol):
    """The inputs and attributes are whatever the row's rule takes."""

    def __call__(
        self, backend: Backend, /, *inputs: Any, **attrs: Any
    ) -> Array | tuple[Array, ...]: ...


F = TypeVar("F", bound=Routine)

_SINGULAR = "the matrix is singular to working precision; lstsq and pinv can take such a matrix"
_NO_CONVERGENCE = "the iteration did not converge"

_NO_Q = np.empty(0)

_REFLECTORS_AT_ONCE = 64
# In units of eps, how near to singular is singular. LU's own errors are about this large.
_ROUNDINGS = 4


def _routine(op: Op, failure: str = _NO_CONVERGENCE) -> Callable[[F], F]:
    """Registers `function(backend, *inputs, **attrs)`, which returns its results.

    Its matrices have one dtype. `failure` is what it means if the library reports one.
    """

    def register(function: F) -> F:
        @implements(op)
        def run(backend: Backend, outputs: list[Array], *inputs: Any, **attrs: Any) -> None:
            if not any(out.size for out in outputs):
                return
            count = len(inputs) - len(op.scalars)
            dtype = functools.reduce(dtypes.promote, (x.dtype for x in inputs[:count]))
            matrices = [x.astype(dtype, copy=False) for x in inputs[:count]]
            with _checked(backend, failure):
                got = function(backend, *matrices, *inputs[count:], **attrs)
            for out, result in zip(outputs, got if isinstance(got, tuple) else [got], strict=True):
                if out.size:
                    store(backend, out, backend.xp.asarray(result).reshape(out.shape))

        return function

    return register


@contextlib.contextmanager
def _checked(backend: Backend, failure: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if backend.gpu is not None:
            import cupyx

            stack.enter_context(cupyx.errstate(linalg="raise"))
        try:
            yield
        except LinAlgError:
            raise BadValueError(failure) from None


def _any(backend: Backend, mask: Array) -> bool:
    return bool(mask.size and reduced(backend, "any", mask, tuple(range(mask.ndim))).item())


def _finite(backend: Backend, a: Array) -> Array:
    """Given NaN, a factorisation may return finite nonsense. cuSOLVER's LU takes it for zero."""
    if _any(backend, ~backend.xp.isfinite(a)):
        raise BadValueError("the matrix holds NaN or infinity")
    return a


def _adjoint(a: Array) -> Array:
    return a.swapaxes(-2, -1).conj()


def _scipy_linalg(backend: Backend) -> ModuleType:
    try:
        return importlib.import_module("cupyx.scipy.linalg" if backend.gpu else "scipy.linalg")
    except ImportError:
        raise ImportError("this worker needs SciPy; install teletensor[scipy]") from None


def _same_batch(backend: Backend, *matrices: Array) -> list[Array]:
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in matrices))
    return [backend.xp.broadcast_to(x, batch + x.shape[-2:]) for x in matrices]


@_routine(rows.solve, _SINGULAR)
def solve(backend: Backend, a: Array, b: Array) -> Array:
    xp = backend.xp
    if balancing.is_needed(backend, _finite(backend, a)) and max(a.ndim, b.ndim) > 2:
        balanced, of_rows, of_columns = balancing.balance(backend, a)
        lifted, of_sides = balancing.lift(backend, b, of_rows)
        x = xp.linalg.solve(*_same_batch(backend, balanced, lifted))
        x = balancing.shrunk(backend, x, of_columns.swapaxes(-2, -1) - of_sides)
    else:
        x = xp.linalg.solve(*_same_batch(backend, a, b))
    # LAPACK notices only a pivot that is exactly zero, and rounding often leaves a speck instead.
    # Then x is so large that b vanishes beside the terms of a @ x. If |a @ x| <= e |a| @ |x| in
    # every row, then changing the entries of `a` by e of themselves makes it singular (Oettli
    # and Prager). Unlike a condition number, this does not mistake bad scaling for singularity.
    size = xp.abs(b)
    share = xp.where(size == 0, size, size / xp.matmul(xp.abs(a), xp.abs(x)))
    largest = reduced(backend, "amax", share, (share.ndim - 2,))
    if _any(backend, (largest > 0) & (largest <= _ROUNDINGS * float(np.finfo(a.dtype).eps))):
        raise LinAlgError
    return x


@_routine(rows.inv, _SINGULAR)
def inv(backend: Backend, a: Array) -> Array:
    return solve(backend, a, backend.xp.eye(a.shape[-1], dtype=a.dtype))


@_routine(rows.solve_triangular)
def solve_triangular(
    backend: Backend, a: Array, b: Array, *, upper: bool, unitriangular: bool
) -> Array:
    if not unitriangular and _any(backend, a.diagonal(0, -2, -1) == 0):
        raise BadValueError("the matrix is singular: it has a zero on its diagonal")
    a, b = _same_batch(backend, a, b)
    options = {"lower": not upper, "unit_diagonal": unitriangular, "check_finite": False}
    solver = _scipy_linalg(backend).solve_triangular
    if backend.gpu is not None:
        solution: Array = solver(a, b, **options)
        return solution
    x = np.empty(b.shape, b.dtype)
    for at in np.ndindex(b.shape[:-2]):
        x[at] = solver(a[at], b[at], **options)
    return x


@_routine(rows.det)
def det(backend: Backend, a: Array) -> Array:
    if balancing.is_needed(backend, a):
        sign, size = slogdet(backend, a)
        return sign * backend.xp.exp(size)
    return backend.xp.linalg.det(_finite(backend, a))


@_routine(rows.slogdet)
def slogdet(backend: Backend, a: Array) -> tuple[Array, ...]:
    xp = backend.xp
    if not balancing.is_needed(backend, _finite(backend, a)):
        return xp.linalg.slogdet(a)
    balanced, of_rows, of_columns = balancing.balance(backend, a)
    sign, size = xp.linalg.slogdet(balanced)
    return sign, size + (of_rows.sum((-2, -1)) + of_columns.sum((-2, -1))) * np.log(2)


@_routine(rows.cholesky, "the matrix is not positive-definite")
def cholesky(backend: Backend, a: Array) -> Array:
    return backend.xp.linalg.cholesky(_finite(backend, _lower(backend, a, upper=False)))


def _cholesky_or_minor(backend: Backend, a: Array) -> tuple[Array, int]:
    """Neither library says where it failed, so that is found by bisection."""
    good, bad, size, factor = 0, len(a) + 1, len(a), backend.xp.zeros_like(a)
    while good < size:
        try:
            factor[:size, :size], good = cholesky(backend, a[:size, :size]), size
        except (LinAlgError, BadValueError):
            bad = size
        size = (good + bad) // 2
    return factor, bad % (len(a) + 1)


@_routine(rows.cholesky_ex)
def cholesky_ex(backend: Backend, a: Array) -> tuple[Array, Array]:
    try:
        return cholesky(backend, a) if a.size else a, np.zeros(a.shape[:-2], np.int32)
    except (LinAlgError, BadValueError):
        each = [_cholesky_or_minor(backend, a[at]) for at in np.ndindex(a.shape[:-2])]
    factors, minors = zip(*each, strict=True)
    return backend.xp.stack(factors), np.array(minors)


@_routine(rows.lu_factor, _SINGULAR)
def lu_factor(backend: Backend, a: Array, *, check: bool) -> tuple[Array, Array]:
    xp, library = backend.xp, _scipy_linalg(backend)
    matrices = _finite(backend, a).reshape(-1, *a.shape[-2:])
    with warnings.catch_warnings(action="ignore"):  # Of a zero pivot.
        each = [library.lu_factor(matrix, check_finite=False) for matrix in matrices]
    packed, pivots = (xp.stack(results) for results in zip(*each, strict=True))
    if check and _any(backend, packed.diagonal(0, -2, -1) == 0):
        raise LinAlgError
    return packed, pivots + 1


@implements(rows.pivot_order)
def pivot_order(backend: Backend, outputs: list[Array], pivots: Array, *, size: int) -> None:
    """Each swap depends on the last, which suits the host."""
    (out,) = outputs
    if not out.size:
        return
    swaps = backend.download(pivots).astype(np.int64).reshape(out.size // size, -1) - 1
    if ((swaps < 0) | (swaps >= size)).any():
        raise BadValueError(f"a pivot must be from 1 to {size}")
    order, each = np.tile(np.arange(size), (len(swaps), 1)), np.arange(len(swaps))
    for row, other in enumerate(swaps.T):
        order[each, row], order[each, other] = order[each, other], order[each, row]
    backend.upload(out, order.reshape(out.shape))


@_routine(rows.qr)
def qr(backend: Backend, a: Array, *, mode: str) -> tuple[Array, Array]:
    if mode == "r":
        return _NO_Q, backend.xp.linalg.qr(_finite(backend, a), "r")
    return backend.xp.linalg.qr(_finite(backend, a), mode)


@_routine(rows.geqrf)
def geqrf(backend: Backend, a: Array) -> tuple[Array, Array]:
    transposed, tau = backend.xp.linalg.qr(_finite(backend, a), "raw")
    return transposed.swapaxes(-2, -1), tau


@_routine(rows.ormqr)
def ormqr(backend: Backend, a: Array, tau: Array, b: Array, *, left: bool, adjoint: bool) -> Array:
    """Neither library has this, so the reflectors are applied a block at a time, by matmul.

    The product of the reflectors I - tau v v^H in a block is I - V T V^H, where T is the solution
    of (I + diag(tau) triu(V^H V, 1)) T = diag(tau).
    """
    if not left:
        return _adjoint(ormqr(backend, a, tau, _adjoint(b), left=True, adjoint=not adjoint))
    xp = backend.xp
    result = _same_batch(backend, a, b)[1].copy()
    starts = range(0, tau.shape[-1], _REFLECTORS_AT_ONCE)
    for start in starts if adjoint else reversed(starts):
        scales = tau[..., start : start + _REFLECTORS_AT_ONCE, None]
        count = scales.shape[-2]
        identity = xp.eye(count, dtype=a.dtype)
        v = xp.tril(a[..., start:, start : start + count], -1)
        v[..., :count, :] += identity
        vh = _adjoint(v)
        t = xp.linalg.solve(identity + scales * xp.triu(vh @ v, 1), scales * identity)
        part = result[..., start:, :]
        part -= v @ ((_adjoint(t) if adjoint else t) @ (vh @ part))
    return result


@_routine(rows.householder_product)
def householder_product(backend: Backend, a: Array, tau: Array) -> Array:
    identity = backend.xp.eye(*a.shape[-2:], dtype=a.dtype)
    return ormqr(backend, a, tau, identity, left=True, adjoint=False)


def _iterate(backend: Backend, name: str, a: Array, **options: object) -> tuple[Array, ...]:
    """Runs one of the iterative routines, and gives its one or more results.

    For a batch CuPy uses Jacobi's method, which can run out of sweeps on an ill-conditioned matrix.
    One matrix at a time, it uses sturdier ones.
    """
    xp, routine = backend.xp, functools.partial(getattr(backend.xp.linalg, name), **options)
    try:
        got = routine(_finite(backend, a))
        return got if isinstance(got, tuple) else (got,)
    except LinAlgError:
        if a.ndim == 2:
            raise
    each = [_iterate(backend, name, part, **options) for part in a]
    return tuple(xp.stack(results) for results in zip(*each, strict=True))


@_routine(rows.svd)
def svd(backend: Backend, a: Array, *, full_matrices: bool) -> tuple[Array, ...]:
    return _iterate(backend, "svd", a, full_matrices=full_matrices)


@_routine(rows.svdvals)
def svdvals(backend: Backend, a: Array) -> Array:
    return _iterate(backend, "svd", a, full_matrices=False, compute_uv=False)[0]


def _lower(backend: Backend, a: Array, upper: bool) -> Array:
    """The lower triangle of the Hermitian matrix that one triangle of `a` stands for."""
    lower = backend.xp.tril(_adjoint(a) if upper else a)
    if a.dtype in dtypes.COMPLEX:  # Its diagonal is real, whatever `a` holds there.
        each = backend.xp.arange(a.shape[-1])
        lower.imag[..., each, each] = 0
    return lower


@_routine(rows.eigh)
def eigh(backend: Backend, a: Array, *, upper: bool) -> tuple[Array, ...]:
    return _iterate(backend, "eigh", _lower(backend, a, upper))


@_routine(rows.eigvalsh)
def eigvalsh(backend: Backend, a: Array, *, upper: bool) -> Array:
    return _iterate(backend, "eigvalsh", _lower(backend, a, upper))[0]


@_routine(rows.eig)
def eig(backend: Backend, a: Array) -> tuple[Array, ...]:
    return _iterate(backend, "eig", a)


@_routine(rows.eigvals)
def eigvals(backend: Backend, a: Array) -> Array:
    return _iterate(backend, "eigvals", a)[0]


def _inverse_factors(
    backend: Backend, a: Array, atol: Array | float, rtol: Array | float
) -> tuple[Array, ...]:
    """Two factors of the pseudoinverse, the singular values, and which of those count."""
    xp = backend.xp
    u, s, vh = svd(backend, a, full_matrices=False)
    atol, rtol = (xp.asarray(tolerance).astype(s.dtype)[..., None] for tolerance in (atol, rtol))
    kept = s > xp.maximum(atol, rtol * s[..., :1])
    return _adjoint(vh) * xp.where(kept, 1 / s, 0 * s)[..., None, :], _adjoint(u), s, kept


@_routine(rows.pinv)
def pinv(
    backend: Backend, a: Array, atol: Array | float, rtol: Array | float, *, hermitian: bool
) -> Array:
    if hermitian:
        a = _lower(backend, a, upper=False) + _adjoint(backend.xp.tril(a, -1))
    first, second, _, _ = _inverse_factors(backend, a, atol, rtol)
    return first @ second


@_routine(rows.lstsq)
def lstsq(backend: Backend, a: Array, b: Array, *, rcond: float) -> tuple[Array, ...]:
    first, second, s, kept = _inverse_factors(backend, a, 0.0, rcond)
    x = first @ (second @ b)
    misses = backend.xp.abs(a @ x - b)
    residuals = reduced(backend, "sum", misses * misses, (misses.ndim - 2,))
    rank = reduced(backend, "count_nonzero", kept, (kept.ndim - 1,), dtypes.int64)
    return x, residuals, rank, s
