"""Matrices here are well conditioned, so that every routine can be held to one tight tolerance."""

import numpy as np

from teletensor_protocol.ops.lapack import DTYPES
from tests.ops.harness import Case, others, sample

SQUARE = [(4, 4), (2, 3, 3, 3), (1, 1), (0, 0), (0, 3, 3)]
ANY = [(5, 3), (3, 5), (2, 4, 4), (2, 1, 4, 2), (0, 3), (3, 0), (0, 4, 2)]


def adjoint(a):
    return a.mT.conj()


def matrix(make, *shape):
    """Its diagonal dominates, and its eigenvalues and singular values are well apart."""
    m, n = shape[-2:]
    diagonal = np.eye(m, n) * np.linspace(1, 3, n)
    return (make(*shape, low=-1, high=1) / (2 * max(m, n, 1)) + diagonal).astype(make.dtype)


def one_triangle(make, *shape):
    """Either triangle stands for a positive-definite matrix, but not for the same one."""
    a = matrix(make, *shape)
    return np.where(np.eye(shape[-1], dtype=bool), a.real, a)


def hermitian(a, upper=False):
    lower = adjoint(a) if upper else a
    return np.tril(lower) + adjoint(np.tril(lower, -1))


def each(shapes, *options, of=matrix):
    return lambda make: (
        sample(of(make, *shape), **kwargs) for kwargs in options or [{}] for shape in shapes
    )


def not_matrices(make):
    yield ValueError, sample(make(3))
    yield ValueError, sample(make())


def not_square(make):
    yield from not_matrices(make)
    yield ValueError, sample(make(2, 3, 4))


def systems(make, **kwargs):
    for a, b in [
        ((4, 4), (4, 2)),
        ((2, 1, 3, 3), (4, 3, 2)),
        ((3, 3), (2, 2, 3, 4)),
        ((2, 3, 3), (3, 1)),
        ((3, 3), (3, 0)),
        ((0, 0), (0, 2)),
    ]:
        right = make(*b, low=-1, high=1)
        yield sample(matrix(make, *a), right if kwargs.get("left", True) else right.mT, **kwargs)


def bad_systems(make, **kwargs):
    for a, b in [((3, 4), (3, 2)), ((3, 3), (4, 2)), ((2, 3, 3), (4, 3, 1)), ((3,), (3, 1))]:
        yield ValueError, sample(make(*a), make(*b), **kwargs)


def solve_samples(make):
    yield from systems(make)
    yield from systems(make, left=False)
    for a, b in [((3, 3), (3,)), ((2, 3, 3), (3,)), ((3, 3, 3), (3, 3))]:
        yield sample(matrix(make, *a), make(*b, low=-1, high=1))


def solve(a, b, left=True):
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return (np.linalg.inv(a) @ b[..., None])[..., 0]
    return np.linalg.inv(a) @ b if left else b @ np.linalg.inv(a)


def triangular_samples(make):
    yield from systems(make, upper=True)
    yield from systems(make, upper=False, unitriangular=True)
    yield from systems(make, upper=False, left=False)


def solve_triangular(a, b, upper, left=True, unitriangular=False):
    a = np.triu(a) if upper else np.tril(a)
    inverse = np.linalg.inv(np.where(np.eye(a.shape[-1]) * unitriangular, 1, a))
    return inverse @ b if left else b @ inverse


def cholesky(a, upper=False):
    return np.linalg.cholesky(hermitian(a, upper), upper=upper)


def cholesky_inverse(factor, upper=False):
    lower = np.tril(adjoint(factor) if upper else factor)
    return np.linalg.inv(lower @ adjoint(lower))


def cholesky_systems(make):
    for upper in (False, True):
        for a, b in (one.args for one in systems(make)):
            yield sample(b, one_triangle(make, *a.shape), upper=upper)


def lstsq_samples(make):
    for a, b in [
        ((5, 3), (5, 2)),
        ((3, 5), (3, 2)),
        ((5, 3), (5,)),
        ((2, 5, 3), (2, 5)),
        ((1, 4, 4), (2, 4, 3)),
        ((0, 3), (0, 2)),
    ]:
        yield sample(matrix(make, *a), make(*b, low=-1, high=1), driver="gelsd")
    yield sample(matrix(make, 3, 3), make(3, 2, low=-1, high=1), rcond=0.5, driver="gelsd")


def lstsq(a, b, rcond=1e-6, driver=None):
    vectors = b.ndim == a.ndim - 1
    b = b[..., None] if vectors else b
    x = np.linalg.pinv(a, rcond) @ b
    s = np.linalg.svdvals(a)
    residuals = (abs(a @ x - b) ** 2).sum(-2) if a.shape[-2] > a.shape[-1] else np.empty(0)
    return x[..., 0] if vectors else x, residuals, (s > rcond * s[..., :1]).sum(-1), s


def pinv_samples(make):
    yield from each(ANY)(make)
    yield from each([(3, 3)], {"rtol": 0.5}, {"rcond": 0.5}, {"atol": 1.5})(make)
    yield from each([(2, 3, 3)], {"hermitian": True}, of=one_triangle)(make)


def pinv(a, rcond=1e-6, atol=None, rtol=None, **options):
    if atol:
        rtol = atol / np.linalg.norm(a, 2)
    return np.linalg.pinv(hermitian(a) if options else a, rtol or rcond)


def qr(a, mode="reduced"):
    factors = np.linalg.qr(a, mode)
    return (np.empty(0, a.dtype), factors) if mode == "r" else factors


def gram(a):
    return adjoint(a) @ a


def unique_qr(q, r):
    signless = [abs(r), gram(r)]
    return signless if q.ndim < 2 else [*signless, gram(q), q @ r]


def geqrf(a):
    transposed, tau = np.linalg.qr(a, "raw")
    return transposed.mT, tau


def reflectors(make, *shape):
    return [x.astype(make.dtype) for x in geqrf(make(*shape) * np.float64(1))]


def full_q(a, tau):
    m = a.shape[-2]
    q = np.broadcast_to(np.eye(m, dtype=a.dtype), (*a.shape[:-2], m, m))
    vectors = np.tril(a, -1) + np.eye(*a.shape[-2:])
    for i in range(tau.shape[-1]):
        v = vectors[..., i : i + 1]
        q = q - tau[..., i, None, None] * (q @ v) @ adjoint(v)
    return q


def householder_samples(make):
    for shape in [(5, 3), (2, 4, 4), (70, 67), (3, 0), (0, 4, 2)]:
        yield sample(*reflectors(make, *shape))
    a, tau = reflectors(make, 5, 3)
    yield sample(a, tau[:1])
    yield sample(a, tau[:0])


def bad_reflectors(make):
    for a, tau in [((3, 5), (3,)), ((5, 3), (4,)), ((2, 5, 3), (3,)), ((5, 3), ())]:
        yield ValueError, sample(make(*a), make(*tau))


def ormqr_samples(make):
    for *batch, m, n in [(5, 3), (2, 3, 5), (70, 67), (3, 0)]:
        for left in (True, False):
            other = make(*batch, m, 2, low=-1, high=1)
            for transpose in (True, False):
                packed = reflectors(make, *batch, m, n)
                yield sample(*packed, other if left else other.mT, left=left, transpose=transpose)


def ormqr(a, tau, other, left, transpose):
    q = adjoint(full_q(a, tau)) if transpose else full_q(a, tau)
    return q @ other if left else other @ q


def bad_ormqr(make):
    yield ValueError, sample(make(5, 3), make(3), make(3, 5))
    yield ValueError, sample(make(5, 3), make(3), make(5, 3), left=False)
    yield ValueError, sample(make(5, 3), make(3), make(5))


def unique_svd(u, s, vh):
    k = s.shape[-1]
    return s, gram(u), gram(adjoint(vh)), (u[..., :k] * s[..., None, :]) @ vh[..., :k, :]


def unique_eig(values, vectors):
    matrices = (vectors * values[..., None, :]) @ np.linalg.inv(vectors)
    return sorted_eigenvalues(values), np.linalg.norm(vectors, axis=-2), matrices


def complex_eig(a):
    return tuple(x.astype(np.complex128) for x in np.linalg.eig(a))


def eig_samples(make):
    yield from each(SQUARE)(make)
    yield sample(np.array([[0, -2], [0.5, 0]], make.dtype))  # Real, with complex eigenvalues.


def sorted_eigenvalues(values):
    return np.take_along_axis(values, np.argsort(values.real + values.imag), -1)


def case(name, row, samples, reference, bad=not_square, **options):
    options |= {"ulps": 32, "scale": 3, "refuses": others(DTYPES), "bad": bad}
    return Case(name, row, DTYPES, samples, reference, **options)


BOTH_TRIANGLES = each(SQUARE, {}, {"upper": True}, of=one_triangle)
BOTH_UPLOS = each(SQUARE, {}, {"UPLO": "U"}, of=one_triangle)

CASES = [
    case("linalg.solve", "solve", solve_samples, solve, bad_systems),
    case(
        "linalg.solve_triangular",
        "solve_triangular",
        triangular_samples,
        solve_triangular,
        lambda make: bad_systems(make, upper=True),
    ),
    case("linalg.inv", "inv", each(SQUARE), np.linalg.inv),
    case("inverse", "inv", each(SQUARE[:1]), np.linalg.inv),
    case("linalg.lstsq", "lstsq", lstsq_samples, lstsq, lambda make: list(bad_systems(make))[1:]),
    case("linalg.pinv", "pinv", pinv_samples, pinv, not_matrices),
    case("linalg.det", "det", each(SQUARE), np.linalg.det),
    case("linalg.slogdet", "slogdet", each(SQUARE), np.linalg.slogdet),
    case("linalg.cholesky", "cholesky", BOTH_TRIANGLES, cholesky),
    case(
        "cholesky_solve",
        None,
        cholesky_systems,
        lambda b, factor, upper: cholesky_inverse(factor, upper) @ b,
        lambda make: [(error, sample(*one.args[::-1])) for error, one in bad_systems(make)],
    ),
    case("cholesky_inverse", None, BOTH_TRIANGLES, cholesky_inverse),
    case(
        "linalg.qr",
        "qr",
        each(ANY, {}, {"mode": "complete"}, {"mode": "r"}),
        qr,
        lambda make: [*not_matrices(make), (ValueError, sample(make(2, 2), mode="raw"))],
        canonical=unique_qr,
    ),
    case("geqrf", "geqrf", each(ANY), geqrf, not_matrices),
    case(
        "linalg.householder_product",
        "householder_product",
        householder_samples,
        lambda a, tau: full_q(a, tau)[..., : a.shape[-1]],
        bad_reflectors,
    ),
    case("ormqr", "ormqr", ormqr_samples, ormqr, bad_ormqr),
    case(
        "linalg.svd",
        "svd",
        each(ANY, {}, {"full_matrices": False}),
        np.linalg.svd,
        not_matrices,
        canonical=unique_svd,
    ),
    case("linalg.svdvals", "svdvals", each(ANY), np.linalg.svdvals, not_matrices),
    case(
        "linalg.eigh",
        "eigh",
        BOTH_UPLOS,
        np.linalg.eigh,
        lambda make: [*not_square(make), (ValueError, sample(make(2, 2), UPLO="X"))],
        canonical=lambda values, vectors: (values, *unique_eig(values, vectors)),
    ),
    case("linalg.eigvalsh", "eigvalsh", BOTH_UPLOS, np.linalg.eigvalsh),
    case("linalg.eig", "eig", eig_samples, complex_eig, canonical=unique_eig),
    case(
        "linalg.eigvals",
        "eigvals",
        eig_samples,
        lambda a: complex_eig(a)[0],
        canonical=lambda values: [sorted_eigenvalues(values)],
    ),
]
