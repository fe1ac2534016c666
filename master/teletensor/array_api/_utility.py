"""Utility functions."""

from teletensor._base.args import Dims, public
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
    return tt.diff(x, n, as_axis(axis, rank_of(x)), prepend, append)
