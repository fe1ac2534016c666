"""Utility functions."""

from teletensor._base.args import Dims, as_int, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api._axes import as_axis, rank_of, reduce

__all__ = ["all", "any", "diff"]


@public
def all(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """Whether no element along `axis` is zero."""
    return reduce(tt.all, x, axis, keepdims)


@public
def any(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """Whether any element along `axis` is not zero."""
    return reduce(tt.any, x, axis, keepdims)


@public
def diff(
    x: Tensor,
    /,
    n: int = 1,  # The standard has it by name only, but scikit-learn's `roc_curve` does not.
    *,
    axis: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Each element less the one before it along `axis`, `n` times over, after joining the ends."""
    dim = as_axis(axis, rank_of(x))
    if (n := as_int(n, "n")) < 0:
        raise ValueError(f"n cannot be negative, as {n} is")
    parts = [part for part in (prepend, x, append) if part is not None]
    if len(parts) > 1 or n == 0:
        x = tt.cat(parts, dim)
    for length in range(x.shape[dim] - 1, -1, -1)[:n]:
        later, earlier = x.narrow(dim, 1, length), x.narrow(dim, 0, length)
        x = later != earlier if x.dtype == tt.bool else later - earlier
    return x
