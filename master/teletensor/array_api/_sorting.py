"""Sorting functions. They are always stable, and NaN ranks above infinity."""

from teletensor._base.args import public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt

__all__ = ["argsort", "sort"]


@public
def argsort(
    x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x` along `axis`."""
    return tt.argsort(x, axis, descending, stable)


@public
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in order along `axis`."""
    return tt.sort(x, axis, descending, stable).values
