"""LU, and the routines that report a failure as a number. SciPy is the reference."""

import numpy as np
import scipy.linalg

from tests.ops.cases.lapack import hermitian, matrix, one_triangle
from tests.ops.harness import Case, differing, sample

DTYPES = (np.dtype("float32"), np.dtype("float64"))


def shuffled(make, *shape):
    return matrix(make, *shape)[..., make.rng.permutation(shape[-2]), :]


def rectangles(make):
    return [sample(shuffled(make, *shape)) for shape in [(4, 4), (5, 3), (3, 5)]]


def lu_factor(a):
    packed, pivots = scipy.linalg.lu_factor(a)
    return packed, pivots.astype(np.int32) + 1


def systems(make):
    yield sample(shuffled(make, 2, 4, 4), make(4, 3))
    yield sample(shuffled(make, 4, 4), make(4))
    yield differing("Singular matrices", sample(np.ones((3, 3), make.dtype), make(3, 2)))


def solve_ex(a, b):
    if (a == 1).all():
        return np.full(b.shape, np.nan), np.int32(2)
    return np.linalg.solve(a, b), np.zeros(a.shape[:-2], np.int32)


def nearly_definite(make):
    a = one_triangle(make, 3, 4, 4)
    yield sample(a.copy())
    yield sample(a[:, :0, :0])
    a[1, 2, 2] = a[2, 0, 0] = -1
    yield sample(a)


def cholesky_ex(a):
    each = [scipy.linalg.lapack.dpotrf(part, lower=True) for part in hermitian(a)]
    return np.array([factor for factor, _ in each]), np.array([info for _, info in each], np.int32)


def case(name, row, samples, reference, **options):
    return Case(f"linalg.{name}", row, DTYPES, samples, reference, 32, 9, **options)


CASES = [
    case("lu_factor", "lu_factor", rectangles, lu_factor),
    case("lu", "pivot_order", rectangles, scipy.linalg.lu),
    case("solve_ex", None, systems, solve_ex),
    case(
        "cholesky_ex",
        "cholesky_ex",
        nearly_definite,
        cholesky_ex,
        canonical=lambda L, info: (L[info == 0], info),
    ),
]
