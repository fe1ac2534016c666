"""Ops that rank the elements along one dimension."""

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import common_dtype, require, require_dim, resized
from teletensor_protocol.ops.table import Family, Spec, row


@row(Family.ORDER)
def topk(x: Spec, *, k: int, dim: int, largest: bool) -> tuple[Spec, Spec]:
    require(x.dtype, dtypes.REAL)
    require_dim(dim, x.shape)
    if not 0 <= k <= x.shape[dim]:
        raise ValueError(f"k must be from 0 to {x.shape[dim]}, the size of dim {dim}, not {k}")
    shape = resized(x.shape, dim, k)
    return Spec(shape, x.dtype), Spec(shape, dtypes.int64)


@row(Family.ORDER)
def searchsorted(sequence: Spec, values: Spec, *, right: bool) -> Spec:
    """Searches along the last dimension: in one sequence, or in one for each row of `values`."""
    require(common_dtype([sequence, values]), dtypes.REAL)
    if not sequence.shape:
        raise ValueError("the sequence must have a dimension to search in")
    if len(sequence.shape) > 1 and sequence.shape[:-1] != values.shape[:-1]:
        raise ValueError(
            f"shapes {sequence.shape} and {values.shape} differ in more than the last dimension"
        )
    return Spec(values.shape, dtypes.int64)
