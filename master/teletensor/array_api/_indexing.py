"""Indexing functions. A negative index counts from the end."""

from teletensor._base.args import public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor._ops.indexing import as_index
from teletensor.array_api._axes import as_axis, rank_of
from teletensor_protocol import dtypes
from teletensor_protocol.ops.rules import require

__all__ = ["take", "take_along_axis"]


@public
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices along `axis` at `indices`. Only for a vector may `axis` be left out."""
    if axis is None and rank_of(x) != 1:
        raise ValueError("axis must be given, unless x is a vector")
    dim = as_axis(0 if axis is None else axis, rank_of(x))
    index = as_index(indices, x, dim, from_end=True)
    require(index.dtype, dtypes.INTEGER, "the indices")
    return x[(*[slice(None)] * dim, index)]


@public
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """One element for each of `indices`, which pick along `axis` and broadcast along the rest."""
    return tt.take_along_dim(x, indices, as_axis(axis, rank_of(x)))
