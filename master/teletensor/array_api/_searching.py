"""Searching functions. Indices are int64."""

from typing import Any, Literal, overload

import numpy as np

from teletensor._base.args import Dims, public
from teletensor._core.dispatch import Value
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api._axes import as_axes, as_axis, rank_of

__all__ = ["argmax", "argmin", "count_nonzero", "nonzero", "searchsorted", "where"]


@public
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element along `axis`, or else in the flattened array."""
    return tt.argmax(x, None if axis is None else as_axis(axis, rank_of(x)), keepdims)


@public
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first least element along `axis`, or else in the flattened array."""
    return tt.argmin(x, None if axis is None else as_axis(axis, rank_of(x)), keepdims)


@public
def count_nonzero(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    axes = as_axes(axis, rank_of(x))
    counts = tt.count_nonzero(x, axes) if axes else tt.count_nonzero(x.unsqueeze(0), 0)
    if keepdims:
        return counts.reshape([1 if at in axes else size for at, size in enumerate(x.shape)])
    return counts


@public
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero. It waits for their number."""
    if not rank_of(x):
        raise ValueError("expected at least 1 dimension")
    return tt.nonzero(x, as_tuple=True)


@public
def searchsorted(
    x1: Tensor,
    x2: Value,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: before its equals, or after."""
    if rank_of(x1) != 1:
        raise ValueError("x1 must be a vector")
    return tt.searchsorted(x1, x2, side=side, sorter=sorter)


@overload
def where(condition: Tensor, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, x1: Value, x2: Value, /) -> Tensor: ...
@public
def where(condition: Tensor, x1: Any = None, x2: Any = None, /) -> Any:
    """`x1` where `condition` holds, else `x2`.

    With neither it is `nonzero`. That is not in the standard, but scikit-learn relies on it.
    """
    if isinstance(condition, np.ndarray):  # xarray passes these.
        device = next((x.device for x in (x1, x2) if isinstance(x, Tensor) and x.ndim), None)
        condition = tt.tensor(condition, device=device)
    return tt.where(Tensor.bool(condition), x1, x2)
