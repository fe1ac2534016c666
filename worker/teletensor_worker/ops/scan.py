"""Running totals, which are kept in 64 bits and rounded once for each element."""

from functools import partial

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Kind
from teletensor_protocol.ops import scan as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cpu.blocks import blocks
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements

# Elements scanned at once, unless one row has more. It bounds the wide copy, and keeps within the
# 32 bits in which CuPy counts the elements of a batch of rows.
_BLOCK = 1 << 24

_ACCUMULATORS = {Kind.FLOATING: dtypes.float64, Kind.COMPLEX: dtypes.complex128}


def _scan(
    name: str, backend: Backend, outputs: list[Array], x: Array, *, dim: int, dtype: DType
) -> None:
    if x.size == 0:
        return
    xp, length = backend.xp, x.shape[dim]
    wide = _ACCUMULATORS.get(dtypes.KINDS[dtype], dtypes.int64)
    for block in blocks(x.shape[:dim] + x.shape[dim + 1 :], _BLOCK // length):
        key = (*block[:dim], slice(None), *block[dim:])
        part = x[key].astype(dtype, copy=False).astype(wide, copy=False)
        # With no axis, CuPy uses CUB's scan, which suits a single long row far better.
        totals = getattr(xp, name)(part, axis=None if part.size == length else dim)
        store(backend, outputs[0][key], totals.reshape(part.shape))


for _op in (rows.cumsum, rows.cumprod):
    implements(_op)(partial(_scan, _op.name))
