"""Indices of elements, and writes that combine with the elements that indices name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from numpy.typing import DTypeLike

from teletensor._base.args import Size, as_bool, as_int, as_ints, public
from teletensor._base.errors import ProtocolError
from teletensor._core.backing import Placement
from teletensor._core.dispatch import Value, is_offered
from teletensor._core.tensor import Tensor
from teletensor._ops import scatter
from teletensor._ops.composites import in_place_form, wide
from teletensor._ops.creation import arange, ones
from teletensor._ops.dtype_info import iinfo
from teletensor._ops.order import searchsorted
from teletensor._ops.shaping import stack
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops.indexing import Combine
from teletensor_protocol.ops.linalg import affine
from teletensor_protocol.ops.rules import require

__all__ = [
    "argwhere",
    "index_reduce",
    "nonzero_static",
    "put",
    "scatter_reduce",
    "tril_indices",
    "triu_indices",
    "unravel_index",
]

Reduction: TypeAlias = Literal["sum", "prod", "mean", "amax", "amin"]

_COMBINES: dict[str, Combine] = {
    "sum": "add",
    "prod": "multiply",
    "mean": "add",
    "amax": "amax",
    "amin": "amin",
}


@public
def argwhere(input: Tensor) -> Tensor:
    """`nonzero`."""
    return input.nonzero()


@public
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """`nonzero`, cut or filled to `size` rows, so that it need not wait."""
    if (size := as_int(size, "size")) < 0:
        raise ValueError(f"size cannot be negative, as {size} is")
    if not input.numel() or not input.ndim:
        return input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    seen = (input != 0).reshape(-1).cumsum(0)
    found = searchsorted(seen, arange(size, device=input.device), right=True)
    rows = stack(unravel_index(found, input.shape), 1)
    return rows.masked_fill_((found == len(seen)).unsqueeze(1), fill_value)


@public
def unravel_index(indices: Tensor, shape: Size) -> tuple[Tensor, ...]:
    """The coordinates, one tensor for each dimension, of row-major positions in `shape`."""
    require(indices._data.layout.dtype, dtypes.INTEGER, "the indices")
    sizes, flat = as_ints(shape, "a size"), indices.long()
    if min(sizes, default=0) < 0 or (0 in sizes and flat.numel()):
        raise ValueError(f"shape {sizes} has no positions")
    return tuple(
        flat // max(math.prod(sizes[dim + 1 :]), 1) % max(size, 1) for dim, size in enumerate(sizes)
    )


def _places(mask: Tensor, dtype: DTypeLike) -> Tensor:
    return mask.nonzero().T.to(dtype).contiguous()


@public
def tril_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: DTypeLike = dtypes.int64,
    device: Placement | None = None,
) -> Tensor:
    """The rows and the columns, as (2, n), of what `tril` keeps. It waits."""
    return _places(ones(row, col, dtype=dtypes.bool_, device=device).tril(offset), dtype)


@public
def triu_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: DTypeLike = dtypes.int64,
    device: Placement | None = None,
) -> Tensor:
    """The rows and the columns, as (2, n), of what `triu` keeps. It waits."""
    return _places(ones(row, col, dtype=dtypes.bool_, device=device).triu(offset), dtype)


@public
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """The reverse of `take`: a copy with `source` at the row-major positions `index`."""
    if index.numel() != source.numel():
        raise ValueError("index and source must have equally many elements")
    flat = input.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.reshape(input.shape)


def _neutral(combine: Combine, dtype: DType) -> Number:
    if combine in ("add", "multiply"):
        return combine == "multiply"
    require(dtype, dtypes.REAL)
    if dtype in dtypes.INTEGER:
        return iinfo(dtype).max if combine == "amin" else iinfo(dtype).min
    return (
        combine == "amin" if dtype == dtypes.bool_ else math.inf * (1 if combine == "amin" else -1)
    )


def _reducing(
    write: Callable[[Tensor, Tensor, Combine], Tensor],
    input: Tensor,
    source: Tensor,
    reduce: Reduction,
    include_self: bool,
) -> Tensor:
    """`write` combines a source with a copy of a tensor."""
    if reduce not in _COMBINES:
        raise ValueError(f"reduce must be one of {tuple(_COMBINES)}, not {reduce!r}")
    if reduce == "mean" and input.dtype == source.dtype == dtypes.float16:  # Sums soon overflow.
        return _reducing(write, wide(input), wide(source), reduce, include_self).to(input.dtype)
    combine, start = _COMBINES[reduce], input
    if combine == reduce and not is_offered(affine, input):  # They came in the same release.
        raise ProtocolError(f"a worker cannot scatter with {reduce}; upgrade it")
    if not as_bool(include_self, "include_self"):
        neutral = source.new_full((), _neutral(combine, input.dtype))
        start = write(input, neutral.expand(source.shape), "replace")
    total = write(start, source, combine)
    if reduce != "mean":
        return total
    each = source.new_ones((), dtype=dtypes.int64).expand(source.shape)
    counts = write(
        input.new_full(input.shape, include_self, dtype=dtypes.int64), each, "add"
    ).clamp_min(1)
    return (total // counts if total.dtype in dtypes.EXACT else wide(total) / counts).to(
        total.dtype
    )


@public
def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Value,
    src: Tensor,
    reduce: Reduction,
    *,
    include_self: bool = True,
) -> Tensor:
    """`scatter`, but reducing all that meets in an element. Its old value is optional."""

    def write(x: Tensor, source: Tensor, combine: Combine) -> Tensor:
        return scatter.elements(x, dim, index, source, combine).copied(x)

    return _reducing(write, input, src, reduce, include_self)


@public
def index_reduce(
    input: Tensor,
    dim: int,
    index: Value,
    source: Tensor,
    reduce: Reduction,
    *,
    include_self: bool = True,
) -> Tensor:
    """`index_add`, with any of the reductions of `scatter_reduce`."""

    def write(x: Tensor, source: Tensor, combine: Combine) -> Tensor:
        return scatter.slices(x, dim, index, source, combine).copied(x)

    return _reducing(write, input, source, reduce, include_self)


class Methods:
    __slots__ = ()

    argwhere = argwhere
    index_reduce = index_reduce
    index_reduce_ = in_place_form(index_reduce)
    nonzero_static = nonzero_static
    put = put
    put_ = in_place_form(put)
    scatter_reduce = scatter_reduce
    scatter_reduce_ = in_place_form(scatter_reduce)
