"""Ops that find, pick and join elements."""

import math

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import common_dtype, require, require_dim, resized
from teletensor_protocol.ops.table import UNKNOWN, Family, Spec, row


@row(Family.INDEXING)
def nonzero(x: Spec) -> Spec:
    return Spec((UNKNOWN, len(x.shape)), dtypes.int64)


@row(Family.INDEXING)
def index_select(x: Spec, index: Spec, *, dim: int) -> Spec:
    require_dim(dim, x.shape)
    require(index.dtype, dtypes.INTEGER, "the index")
    if len(index.shape) > 1:
        raise ValueError(f"the index must be a vector, not of shape {index.shape}")
    return Spec(resized(x.shape, dim, math.prod(index.shape)), x.dtype)


@row(Family.INDEXING)
def cat(*parts: Spec, dim: int) -> Spec:
    if not parts:
        raise ValueError("there is nothing to join")
    first = parts[0].shape
    require_dim(dim, first)
    for shape, _, _ in parts:
        if len(shape) != len(first) or resized(shape, dim, 0) != resized(first, dim, 0):
            raise ValueError(f"shapes {first} and {shape} differ in more than dim {dim}")
    return Spec(resized(first, dim, sum(part.shape[dim] for part in parts)), common_dtype(parts))
