"""Sorting functions. They are always stable, and NaN ranks above infinity."""

import teletensor as tt
from teletensor import Tensor
from teletensor._args import public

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
