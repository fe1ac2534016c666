"""Products and factorisations of matrices."""

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import broadcast, common_dtype, require
from teletensor_protocol.ops.table import Family, Spec, row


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
