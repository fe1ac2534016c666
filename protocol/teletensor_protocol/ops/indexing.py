"""Ops that find, pick, place and join elements.

Only the worker sees the values of an index. It checks them all before it writes anything. With
`from_end`, a negative index counts from the end of its dimension; without, it is out of range.
"""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape, check_shape
from teletensor_protocol.ops.rules import broadcast, common_dtype, require, require_dim, resized
from teletensor_protocol.ops.table import UNKNOWN, Family, Spec, row

# What a write does to the element that is there. Of several that replace one, the last wins. In
# "amin" and "amax", which the first release lacks, NaN wins.
Combine: TypeAlias = Literal["replace", "add", "multiply", "amin", "amax"]


def indexed_shape(shape: Shape, indices: Sequence[Shape], dim: int) -> Shape:
    """The indices broadcast together, and take the place of as many dimensions from `dim` on."""
    if not indices:
        raise TypeError("there must be an index")
    require_dim(dim, shape)
    require_dim(dim + len(indices) - 1, shape)
    try:
        return (*shape[:dim], *broadcast(*indices), *shape[dim + len(indices) :])
    except ValueError as error:
        raise IndexError(f"the indices' {error}") from None


def _indexed(x: Spec, indices: Sequence[Spec], dim: int) -> Spec:
    for each in indices:
        require(each.dtype, dtypes.INTEGER, "the index")
    shape = indexed_shape(x.shape, [each.shape for each in indices], dim)
    check_shape(shape, dtypes.int64)
    return Spec(shape, x.dtype)


def _require_along(x: Spec, index: Spec, dim: int) -> None:
    require_dim(dim, x.shape)
    require(index.dtype, dtypes.INTEGER, "the index")
    if not _within(index.shape, resized(x.shape, dim, max(index.shape, default=0))):
        raise ValueError(
            f"an index of shape {index.shape} must fit within {x.shape}, apart from dim {dim}"
        )


def _within(shape: Shape, bounds: Shape) -> bool:
    return len(shape) == len(bounds) and all(a <= b for a, b in zip(shape, bounds, strict=True))


def _require_source(x: Spec, source: Spec, combine: Combine = "replace") -> None:
    if combine in ("amin", "amax"):
        require(x.dtype, dtypes.REAL)
    if not source.scalar:
        require(source.dtype, (x.dtype,), "the source")


@row(Family.INDEXING)
def nonzero(x: Spec) -> Spec:
    return Spec((UNKNOWN, len(x.shape)), dtypes.int64)


@row(Family.INDEXING)
def index_select(x: Spec, index: Spec, *, dim: int) -> Spec:
    require_dim(dim, x.shape)
    require(index.dtype, dtypes.INTEGER, "the index")
    if len(index.shape) > 1:
        raise ValueError(f"the index must be a vector, not of shape {index.shape}")
    return Spec(resized(x.shape, dim, math.prod(index.shape)), x.dtype)


@row(Family.INDEXING)
def index(x: Spec, *indices: Spec, dim: int) -> Spec:
    """`x[:, ..., :, *indices]`, with `dim` slices in front. Indices may count from the end."""
    return _indexed(x, indices, dim)


@row(Family.INDEXING, in_place=True, scalars=range(1, 2))
def index_put(
    x: Spec, source: Spec, *indices: Spec, dim: int, combine: Combine, from_end: bool
) -> Spec:
    """Writes `source` to the elements that `index` would read."""
    shape = _indexed(x, indices, dim).shape
    _require_source(x, source, combine)
    if broadcast(source.shape, shape) != shape:
        raise ValueError(f"shape {source.shape} does not broadcast to {shape}")
    return x


@row(Family.INDEXING)
def gather(x: Spec, index: Spec, *, dim: int, from_end: bool) -> Spec:
    _require_along(x, index, dim)
    return Spec(index.shape, x.dtype)


@row(Family.INDEXING, in_place=True, scalars=range(1, 2))
def scatter(x: Spec, source: Spec, index: Spec, *, dim: int, combine: Combine) -> Spec:
    """Writes `source` to the elements that `gather` would read."""
    _require_along(x, index, dim)
    _require_source(x, source, combine)
    if not source.scalar and not _within(index.shape, source.shape):
        raise ValueError(f"an index of shape {index.shape} must fit within {source.shape}")
    return x


@row(Family.INDEXING)
def masked_select(x: Spec, mask: Spec) -> Spec:
    require(mask.dtype, (dtypes.bool_,), "the mask")
    check_shape(broadcast(x.shape, mask.shape), x.dtype)
    return Spec((UNKNOWN,), x.dtype)


@row(Family.INDEXING, in_place=True)
def masked_scatter(x: Spec, source: Spec, mask: Spec) -> Spec:
    require(mask.dtype, (dtypes.bool_,), "the mask")
    _require_source(x, source)
    return Spec(broadcast(x.shape, mask.shape), x.dtype)


@row(Family.INDEXING)
def cat(*parts: Spec, dim: int) -> Spec:
    if not parts:
        raise ValueError("there is nothing to join")
    first = parts[0].shape
    require_dim(dim, first)
    for shape, _, _ in parts:
        if len(shape) != len(first) or resized(shape, dim, 0) != resized(first, dim, 0):
            raise ValueError(f"shapes {first} and {shape} differ in more than dim {dim}")
    return Spec(resized(first, dim, sum(part.shape[dim] for part in parts)), common_dtype(parts))
