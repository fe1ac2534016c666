"""Running totals, which are kept in 64 bits and rounded once for each element."""

from functools import partial

from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import scan as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.registry import implements
from teletensor_worker.ops.running import running_totals


def _scan(
    ufunc: str, backend: Backend, outputs: list[Array], x: Array, *, dim: int, dtype: DType
) -> None:
    running_totals(backend, ufunc, outputs[0], x, dim)


implements(rows.cumsum)(partial(_scan, "add"))
implements(rows.cumprod)(partial(_scan, "multiply"))
