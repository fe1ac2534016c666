"""Samples are dense, so each case is a short program that starts and ends with dense tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import teletensor as tt
from teletensor_protocol import dtypes
from tests.ops.harness import Case, sample

# The shape, sparse_dim and nnz. Small shapes make duplicates.
MATRICES = [((3, 4), 2, 9), ((5, 2), 2, 1), ((3, 4), 2, 0), ((0, 4), 2, 0), ((3, 0), 2, 0)]
TENSORS = [
    *MATRICES,
    ((4, 2, 3), 1, 6),
    ((2, 3, 2, 2), 3, 8),
    ((3, 0), 1, 4),
    ((), 0, 3),
    ((), 0, 0),
    ((2,), 0, 2),
]


@dataclass(frozen=True)
class Program(Case):
    program: Callable | None = None  # Takes teletensor or torch, and then a sample.

    def function(self, library=tt):
        return partial(self.program, library)


def entries(make, shape, sparse_dim, nnz):
    indices = np.zeros((sparse_dim, nnz), np.int64)
    for dim in range(sparse_dim):
        indices[dim] = make.rng.integers(max(shape[dim], 1), size=nnz)
    return [indices, make(nnz, *shape[sparse_dim:], low=-2, high=2), shape]


def densify(indices, values, shape):
    dense = np.zeros(shape, values.dtype)
    for index, value in zip(indices.T, values, strict=True):
        dense[(*index, ...)] += value
    return dense


def one(make):
    return (sample(entries(make, *each)) for each in TENSORS)


def two(make):
    return (sample(entries(make, *each), entries(make, *each)) for each in TENSORS)


def with_dense(make):
    return (sample(entries(make, *each), make(*each[0], low=-2, high=2)) for each in TENSORS)


def with_holes(make):
    for shape, sparse_dim, nnz in TENSORS:
        if sparse_dim or not shape:
            yield sample(densify(*entries(make, shape, sparse_dim, nnz)), sparse_dim)


def with_factor(make, side):
    for each in MATRICES:
        inner = each[0][side]
        for shape in [(inner,), (inner, 3), (inner, 0)]:
            factor = make(*shape, low=-2, high=2)
            yield sample(entries(make, *each), factor if side else factor.T)


def parts(x):
    return x.indices(), x.values()


def coalesced(parts):
    indices = np.unique(parts[0], axis=1) if len(parts[0]) else parts[0][:, :1]
    return indices, picked(densify(*parts), indices)


def picked(dense, indices):
    return dense[None][(np.zeros(indices.shape[1], int), *indices)]


def to_sparse(dense, sparse_dim):
    indices = np.argwhere(dense.any(tuple(range(sparse_dim, dense.ndim)))).T
    return indices, picked(dense, indices)


def mask(parts, dense):
    indices, _ = coalesced(parts)
    return indices, picked(dense, indices)


def case(name, row, samples, program, reference, takes=dtypes.ALL):
    """`program` gets a sparse tensor for each list among its arguments."""

    def run(library, *args):
        return program(*(library.sparse_coo_tensor(*x) if type(x) is list else x for x in args))

    return Program(f"sparse.{name}", row, takes, samples, reference, ulps=4, scale=8, program=run)


def as_dense(name, row, samples, function, takes=dtypes.ALL):
    """The same expression must mean the same for the dense forms."""

    def reference(*args):
        return function(*(densify(*x) if type(x) is list else x for x in args))

    return case(name, row, samples, lambda *args: function(*args).to_dense(), reference, takes)


CASES = [
    as_dense("sparse_coo_tensor", "sparse_coo", one, lambda x: x),
    case("coalesce", "coalesce", one, lambda x: parts(x.coalesce()), coalesced),
    case("to_sparse", "sparse_take", with_holes, lambda x, n: parts(x.to_sparse(n)), to_sparse),
    case(
        "sparse_mask",
        "sparse_take",
        with_dense,
        lambda x, dense: parts(dense.sparse_mask(x.coalesce())),
        mask,
    ),
    as_dense("add", "coalesce", two, lambda x, y: x + y),
    as_dense("sub", "coalesce", two, lambda x, y: x - y, dtypes.NUMERIC),
    as_dense("mul", "sparse_intersect", two, lambda x, y: x * y),
    as_dense("add_dense", "sparse_add", with_dense, lambda x, dense: dense + x),
    as_dense("mul_dense", "sparse_take", with_dense, lambda x, dense: x * dense),
    as_dense("scale", None, one, lambda x: x * 3 / 2, dtypes.INEXACT),
    as_dense("pow", None, one, lambda x: x**2, dtypes.NUMERIC),
    as_dense(
        "matmul", "sparse_matmul", partial(with_factor, side=1), lambda x, y: x @ y, dtypes.NUMERIC
    ),
    as_dense(
        "rmatmul", "sparse_matmul", partial(with_factor, side=0), lambda x, y: y @ x, dtypes.NUMERIC
    ),
]
