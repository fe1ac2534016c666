"""Running extremes, and running totals that go on from where others left off."""

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Kind
from teletensor_protocol.ops import scan
from teletensor_protocol.ops.rules import require, require_dim, resized
from teletensor_protocol.ops.table import Family, Op, Spec, row

_ACCUMULATORS = {Kind.FLOATING: dtypes.float64, Kind.COMPLEX: dtypes.complex128}


def accumulator(dtype: DType) -> DType:
    """The dtype in which a running total of `dtype` is kept."""
    return _ACCUMULATORS.get(dtypes.KINDS[dtype], dtypes.int64)


def _extremes(x: Spec, *, dim: int) -> tuple[Spec, Spec]:
    """NaN wins, and among equal values the latest."""
    require(x.dtype, dtypes.REAL)
    require_dim(dim, x.shape)
    return x, Spec(x.shape, dtypes.int64)


cummax = Op("cummax", Family.SCAN, _extremes)
cummin = Op("cummin", Family.SCAN, _extremes)


@row(Family.SCAN)
def logcumsumexp(x: Spec, *, dim: int) -> Spec:
    require(x.dtype, dtypes.FLOATING)
    require_dim(dim, x.shape)
    return x


@row(Family.SCAN)
def scan_from(x: Spec, start: Spec, *, dim: int, dtype: DType, product: bool) -> tuple[Spec, Spec]:
    """`cumsum` or `cumprod` from the total `start`, and the total at the end, not rounded."""
    (result,) = scan.cumsum.infer([x], {"dim": dim, "dtype": dtype})
    require(start.dtype, (accumulator(dtype),), "the start")
    if start.shape != resized(x.shape, dim, 1):
        raise ValueError(f"the start must have shape {resized(x.shape, dim, 1)}, not {start.shape}")
    return result, start
