"""Nearest neighbours."""

from typing import Literal, TypeAlias, get_args

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import common_dtype, require
from teletensor_protocol.ops.table import Family, Spec, row

Metric: TypeAlias = Literal["ip", "cosine", "l2"]
METRICS: tuple[Metric, ...] = get_args(Metric)
POINTS = (*dtypes.FLOATING, dtypes.int8)


@row(Family.ORDER)
def knn(
    queries: Spec, corpus: Spec, mask: Spec | None = None, *, k: int, metric: Metric
) -> tuple[Spec, Spec]:
    require(queries.dtype, POINTS, "the queries")
    require(corpus.dtype, POINTS, "the corpus")
    if len(queries.shape) != 2 or len(corpus.shape) != 2:
        raise ValueError("the queries and the corpus must be matrices, with a point in each row")
    rows, width = corpus.shape
    if queries.shape[1] != width or width == 0:
        raise ValueError("the points must have the same number of coordinates, and one at least")
    if metric not in METRICS:
        raise ValueError(f'metric must be "ip", "cosine" or "l2", not {metric!r}')
    if mask is not None:
        require(mask.dtype, (dtypes.bool_,), "the mask")
        if mask.shape not in ((rows,), each := (queries.shape[0], rows)):
            raise ValueError(f"the mask must have shape {(rows,)} or {each}, not {mask.shape}")
    if k < 0 or (mask is None and k > rows):
        raise ValueError(f"k must be from 0 to {rows}, not {k}")
    shape, dtype = (queries.shape[0], k), dtypes.widen_half(common_dtype([queries, corpus]))
    if dtype == dtypes.int8:  # float32 would round the larger sums.
        dtype = dtypes.float64
    return Spec(shape, dtype), Spec(shape, dtypes.int64)
