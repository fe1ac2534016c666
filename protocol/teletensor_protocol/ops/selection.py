"""Order statistics and sets, along the last dimension. They rank as `topk` does."""

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import common_dtype, new, require
from teletensor_protocol.ops.table import Family, Spec, row

MAX_BRACKETS = 16


def _require_lines(x: Spec, least: int = 0) -> None:
    require(x.dtype, dtypes.REAL)
    if not x.shape:
        raise ValueError("the input must have a dimension to rank along")
    if x.shape[-1] < least:
        raise ValueError("an empty dimension has no element to pick")


@row(Family.ORDER)
def sort_values(x: Spec) -> Spec:
    """A sort with no indices. A zero may lose its sign."""
    _require_lines(x)
    return x


@row(Family.ORDER)
def kth(x: Spec, ranks: Spec, *, indices: bool) -> tuple[Spec, ...]:
    """What a stable sort puts in the places `ranks`, which count from 0 and are clamped.

    Without `indices`, a zero may lose its sign.
    """
    _require_lines(x, 1)
    require(ranks.dtype, (dtypes.int64,), "the ranks")
    if not ranks.shape or ranks.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"shapes {x.shape} and {ranks.shape} differ in more than the last dimension"
        )
    values = Spec(ranks.shape, x.dtype)
    return (values, Spec(ranks.shape, dtypes.int64)) if indices else (values,)


def _one_of_each_line(x: Spec) -> tuple[Spec, Spec]:
    _require_lines(x, 1)
    shape = (*x.shape[:-1], 1)
    return Spec(shape, x.dtype), Spec(shape, dtypes.int64)


@row(Family.ORDER)
def median(x: Spec) -> tuple[Spec, Spec]:
    """The `kth` for the middle place, or the lower of two. If there is a NaN, the first one."""
    return _one_of_each_line(x)


@row(Family.ORDER)
def bracket(x: Spec, low: Spec, high: Spec, *, capacity: int) -> tuple[Spec, Spec, Spec]:
    """For each pair of ends: the elements from one to the other, how many are below, and between.

    The elements are sorted, and padded with `high`. Any beyond `capacity` are left out.
    """
    _require_lines(x)
    require(x.dtype, dtypes.INTEGER + dtypes.FLOATING)
    if low != high or low.dtype != x.dtype or not low.shape or low.shape[:-1] != x.shape[:-1]:
        raise ValueError("each line needs a vector of lower ends and one of upper, in its dtype")
    if low.shape[-1] > MAX_BRACKETS:
        raise ValueError(f"a line has at most {MAX_BRACKETS} brackets")
    counts = Spec(low.shape, dtypes.int64)
    return new((*low.shape, capacity), x.dtype), counts, counts


@row(Family.ORDER)
def mode(x: Spec) -> tuple[Spec, Spec]:
    """The least of the most frequent values, and its last index. NaNs all differ."""
    return _one_of_each_line(x)


@row(Family.ORDER)
def isin(x: Spec, members: Spec) -> Spec:
    require(common_dtype([x, members]), dtypes.REAL)
    if len(members.shape) != 1:
        raise ValueError(f"the members must be a vector, not of shape {members.shape}")
    return Spec(x.shape, dtypes.bool_)


@row(Family.HISTOGRAM)
def histogram(x: Spec, edges: Spec, weights: Spec | None = None) -> Spec:
    """The count or the weight from each of the rising `edges` to the next. The last is included."""
    require(x.dtype, dtypes.FLOATING)
    require(edges.dtype, (x.dtype,), "the edges")
    if len(edges.shape) != 1 or edges.shape[0] < 2:
        raise ValueError(f"the edges must be a vector of 2 or more, not of shape {edges.shape}")
    if weights is not None:
        require(weights.dtype, dtypes.REAL, "the weights")
        if weights.shape != x.shape:
            raise ValueError(f"the weights must have shape {x.shape}, not {weights.shape}")
    return Spec((edges.shape[0] - 1,), dtypes.float64)
