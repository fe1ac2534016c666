"""Ops that keep the shape, and in which an element depends on the others along `dim`."""

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.rules import require, require_dim
from teletensor_protocol.ops.table import Family, Op, Spec


def _running(x: Spec, *, dim: int, dtype: DType) -> Spec:
    require_dim(dim, x.shape)
    if x.dtype in dtypes.COMPLEX:
        require(dtype, dtypes.COMPLEX, "the result of complex input")
    return Spec(x.shape, dtype)


def _shares(x: Spec, *, dim: int, dtype: DType) -> Spec:
    require(dtype, dtypes.FLOATING)
    require(x.dtype, dtypes.REAL)
    return _running(x, dim=dim, dtype=dtype)


cumsum = Op("cumsum", Family.SCAN, _running)
cumprod = Op("cumprod", Family.SCAN, _running)
softmax = Op("softmax", Family.SCAN, _shares)
log_softmax = Op("log_softmax", Family.SCAN, _shares)
