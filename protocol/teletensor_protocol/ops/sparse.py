"""Ops on the two dense parts of a sparse COO tensor. Workers know nothing else of such a tensor.

`indices` is int64 (sparse_dim, nnz), `values` is (nnz, *dense sizes), and `size` has the sizes of
the sparse dimensions. Every op here refuses indices that are out of range.
"""

import math

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.limits import MAX_BYTES, MAX_RANK
from teletensor_protocol.ops.rules import broadcast, common_dtype, require
from teletensor_protocol.ops.table import UNKNOWN, Family, Spec, row


def check_size(size: Shape) -> None:
    """Entries are ordered by their row-major position, which must fit an int64."""
    if len(size) > MAX_RANK:
        raise ValueError(f"a tensor has at most {MAX_RANK} dimensions, not {len(size)}")
    if min(size, default=0) < 0:
        raise ValueError(f"a size is negative in {size}")
    if math.prod(filter(None, size)) > MAX_BYTES:
        raise ValueError(f"shape {size} has more elements than an int64 can count")


def _nnz(indices: Spec, size: Shape, allowed: tuple[DType, ...] = (dtypes.int64,)) -> int:
    require(indices.dtype, allowed, "the indices")
    check_size(size)
    if len(indices.shape) != 2 or indices.shape[0] != len(size):
        raise ValueError(f"the indices must have shape ({len(size)}, nnz), not {indices.shape}")
    return indices.shape[1]


def _require_values(values: Spec, shape: Shape) -> None:
    if values.shape != shape:
        raise ValueError(f"the values must have shape {shape}, not {values.shape}")


def _split(shape: Shape, indices: Spec) -> tuple[Shape, Shape]:
    sparse_dim = indices.shape[0] if indices.shape else 0
    return shape[:sparse_dim], shape[sparse_dim:]


@row(Family.SPARSE)
def sparse_coo(indices: Spec, values: Spec, *, size: Shape, dtype: DType) -> tuple[Spec, Spec]:
    """Checked and converted copies of both parts."""
    _require_values(values, (_nnz(indices, size, dtypes.INTEGER), *values.shape[1:]))
    return Spec(indices.shape, dtypes.int64), Spec(values.shape, dtype)


@row(Family.SPARSE)
def coalesce(indices: Spec, values: Spec, *, size: Shape) -> tuple[Spec, Spec]:
    """The entries in row-major order, with duplicates summed."""
    _require_values(values, (_nnz(indices, size), *values.shape[1:]))
    merged = Spec((UNKNOWN, *values.shape[1:]), values.dtype)
    return Spec((len(size), UNKNOWN), dtypes.int64), merged


@row(Family.SPARSE)
def sparse_intersect(first: Spec, second: Spec, *, size: Shape) -> tuple[Spec, Spec]:
    """For each index that two coalesced tensors share, which of their entries have it."""
    for indices in (first, second):
        _nnz(indices, size)
    return Spec((UNKNOWN,), dtypes.int64), Spec((UNKNOWN,), dtypes.int64)


@row(Family.SPARSE)
def sparse_take(dense: Spec, indices: Spec, *, shape: Shape) -> Spec:
    """The values that a dense tensor, broadcast to `shape`, has at the indices."""
    check_size(shape)
    if broadcast(dense.shape, shape) != shape:
        raise ValueError(f"the dense operand must broadcast to the sparse one's shape, {shape}")
    size, cell = _split(shape, indices)
    return Spec((_nnz(indices, size), *cell), dense.dtype)


@row(Family.SPARSE, in_place=True)
def sparse_add(dense: Spec, indices: Spec, values: Spec) -> Spec:
    """A dense tensor plus a sparse one."""
    size, cell = _split(dense.shape, indices)
    _require_values(values, (_nnz(indices, size), *cell))
    return Spec(dense.shape, common_dtype([dense, values]))


@row(Family.SPARSE)
def sparse_matmul(indices: Spec, values: Spec, dense: Spec, *, rows: int) -> Spec:
    """A sparse matrix times a dense vector or matrix."""
    dtype = common_dtype([values, dense])
    require(dtype, dtypes.NUMERIC)
    if len(dense.shape) not in (1, 2):
        raise ValueError("the dense operand must be a vector or a matrix")
    _require_values(values, (_nnz(indices, (rows, dense.shape[0])),))
    return Spec((rows, *dense.shape[1:]), dtype)
