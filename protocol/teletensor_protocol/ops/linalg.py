"""Products of vectors and matrices, and distances between points."""

from typing import Literal, TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import (
    broadcast,
    common_dtype,
    require,
    require_broadcast,
    require_dim,
)
from teletensor_protocol.ops.table import Family, Spec, row

Activation: TypeAlias = Literal["none", "relu", "gelu_tanh"]


@row(Family.LINALG)
def matmul(a: Spec, b: Spec) -> Spec:
    dtype = common_dtype([a, b])
    require(dtype, dtypes.NUMERIC)
    if not a.shape or not b.shape:
        raise ValueError("both operands need at least one dimension")
    inner, columns = (b.shape[-2], b.shape[-1:]) if len(b.shape) > 1 else (b.shape[0], ())
    if a.shape[-1] != inner:
        raise ValueError(f"the inner sizes {a.shape[-1]} and {inner} differ")
    return Spec((*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), dtype)


@row(Family.LINALG)
def affine(
    a: Spec, b: Spec, *addends: Spec, alpha: float, activation: Activation, tf32: bool
) -> Spec:
    """`activation(alpha * a @ b + addends)`. With `tf32`, a GPU may round float32 factors to it."""
    (result,) = matmul.infer([a, b], {})
    require(result.dtype, dtypes.INEXACT if activation == "none" else dtypes.FLOATING)
    if len(addends) > 2:
        raise ValueError("there are at most two addends")
    for addend in addends:
        require(addend.dtype, (result.dtype,), "an addend")
        require_broadcast(addend.shape, result.shape)
    return result


@row(Family.LINALG)
def cross(a: Spec, b: Spec, *, dim: int) -> Spec:
    dtype = common_dtype([a, b])
    require(dtype, dtypes.NUMERIC)
    if len(a.shape) != len(b.shape):
        raise ValueError("the operands must have the same number of dimensions")
    require_dim(dim, a.shape)
    if (a.shape[dim], b.shape[dim]) != (3, 3):
        raise ValueError(f"dim {dim} must have size 3 in both operands")
    return Spec(broadcast(a.shape, b.shape), dtype)


@row(Family.LINALG)
def cdist(a: Spec, b: Spec, *, p: float) -> Spec:
    dtype = common_dtype([a, b])
    require(dtype, dtypes.FLOATING)
    if min(len(a.shape), len(b.shape)) < 2:
        raise ValueError("both operands must be matrices, with a point in each row")
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"the points have {a.shape[-1]} and {b.shape[-1]} coordinates")
    if not p >= 0:
        raise ValueError(f"p must be at least 0, not {p}")
    return Spec((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]), dtype)
