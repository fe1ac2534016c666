"""The one step of every resizing filter, and of its gradient."""

from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require, require_dim, resized
from teletensor_protocol.ops.table import Family, Spec, row


@row(Family.LAYER)
def resample(x: Spec, places: Spec, weights: Spec, *, dim: int) -> Spec:
    """Slice i of the result is the sum over t of `weights[i, t]` times slice `places[i, t]`.

    A weight of 0 adds nothing, whatever it meets, and neither does a place that is out of range.
    """
    require(x.dtype, dtypes.FLOATING)
    require_dim(dim, x.shape)
    require(places.dtype, (dtypes.int64,), "the places")
    require(weights.dtype, (dtypes.widen_half(x.dtype),), "the weights")
    if len(places.shape) != 2 or places.shape != weights.shape:
        raise ValueError("the places and the weights must be matrices of one shape")
    return Spec(resized(x.shape, dim, places.shape[0]), x.dtype)
