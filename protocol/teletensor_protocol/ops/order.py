"""Ops that rank the elements along one dimension."""

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require, require_dim, resized
from teletensor_protocol.ops.table import Family, Spec, row


@row(Family.ORDER)
def topk(x: Spec, *, k: int, dim: int, largest: bool) -> tuple[Spec, Spec]:
    require(x.dtype, dtypes.REAL)
    require_dim(dim, x.shape)
    if not 0 <= k <= x.shape[dim]:
        raise ValueError(f"k must be from 0 to {x.shape[dim]}, the size of dim {dim}, not {k}")
    shape = resized(x.shape, dim, k)
    return Spec(shape, x.dtype), Spec(shape, dtypes.int64)
