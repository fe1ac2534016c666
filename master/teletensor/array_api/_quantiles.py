"""NumPy's medians and quantiles. They are beyond the standard, and xarray asks for them."""

import math
from collections.abc import Callable
from typing import Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from teletensor._base.args import Dims, public
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor.array_api._axes import as_axes, rank_of
from teletensor.array_api._statistical import averaged
from teletensor_protocol.codec import HostArray

__all__ = ["median", "nanmedian", "nanquantile", "quantile"]

Method: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]


def _along(select: Callable[[Tensor], Tensor], x: Tensor, axis: Dims, keepdims: bool) -> Tensor:
    """`select` takes the last axis away, and may add some in front."""
    axes = as_axes(axis, rank_of(x))
    kept = [at for at in range(x.ndim) if at not in axes]
    sizes = [x.shape[at] for at in kept]
    length = math.prod(x.shape[at] for at in axes)
    found = select(x.permute(*kept, *sorted(axes)).reshape(*sizes, length))
    if not keepdims:
        return found
    shape = [1 if at in axes else size for at, size in enumerate(x.shape)]
    return found.reshape([*found.shape[: found.ndim - len(kept)], *shape])


class _Find(Protocol):
    def __call__(
        self, x: Tensor, q: HostArray, dim: int, /, *, interpolation: Method
    ) -> Tensor: ...


def _quantile(
    find: _Find, x: Tensor, q: ArrayLike, axis: Dims, method: Method, keepdims: bool
) -> Tensor:
    shares, floats = np.asarray(q, np.float64), averaged(x, None)
    # As in NumPy, a method that picks an element keeps the dtype, and an array of shares counts.
    weak = q if type(q) in (int, float) else np.asarray(q)
    picks = method in ("lower", "higher", "nearest")
    dtype = x.dtype if picks else np.result_type(floats.dtype, weak)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError("Quantiles must be in the range [0, 1]")

    def select(lines: Tensor) -> Tensor:
        found = find(lines, shares.ravel(), -1, interpolation=method)
        return found.reshape(shares.shape + found.shape[1:])

    return _along(select, floats.to(np.promote_types(dtype, floats.dtype)), axis, keepdims).to(
        dtype
    )


@public
def quantile(
    x: Tensor,
    /,
    q: ArrayLike,
    *,
    axis: Dims = None,
    method: Method = "linear",
    keepdims: bool = False,
) -> Tensor:
    """The value below which each share in `q` lies. The axes of `q` come first. NaN wins."""
    return _quantile(tt.quantile, x, q, axis, method, keepdims)


@public
def nanquantile(
    x: Tensor,
    /,
    q: ArrayLike,
    *,
    axis: Dims = None,
    method: Method = "linear",
    keepdims: bool = False,
) -> Tensor:
    """The `quantile` of the elements that are not NaN."""
    return _quantile(tt.nanquantile, x, q, axis, method, keepdims)


@public
def median(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two. `tt.median` gives the lower of those."""
    return _quantile(tt.quantile, x, 0.5, axis, "midpoint", keepdims)


@public
def nanmedian(x: Tensor, /, *, axis: Dims = None, keepdims: bool = False) -> Tensor:
    """The `median` of the elements that are not NaN."""
    return _quantile(tt.nanquantile, x, 0.5, axis, "midpoint", keepdims)
