"""Joining and rearranging. Each of these makes a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor._base.args import Size, as_dim, as_distinct_dims, as_int, as_ints, public
from teletensor._core.dense import Dense
from teletensor._core.dispatch import deliver
from teletensor._ops import creation, indexing
from teletensor_protocol.codec import HostArray

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

__all__ = ["diag", "flip", "roll", "stack", "tril", "triu"]


@public
def stack(
    tensors: Sequence[Tensor | HostArray], dim: int = 0, *, out: Tensor | None = None
) -> Tensor:
    """Joins tensors of one shape along a new dimension."""
    parts = indexing.as_tensors(tensors)
    shapes = {part._data.layout.shape for part in parts}
    if len(shapes) > 1:
        raise ValueError("the tensors must all have one shape")
    if {type(part._data) for part in parts} == {Dense}:
        (shape,) = shapes
        dim = as_dim(dim, len(shape) + 1)
        if dim < len(shape):  # One view of the result costs less than one of each part.
            joined = indexing.cat(parts, dim).reshape(*shape[:dim], len(parts), *shape[dim:])
            return deliver([joined], out)[0]
    return indexing.cat([part.unsqueeze(dim) for part in parts], dim, out=out)


@public
def flip(input: Tensor, *more: Size, dims: Size | None = None) -> Tensor:
    """Reverses the order along each of `dims`. Slicing with a step of -1 gives a view instead."""
    if bool(more) == (dims is not None):
        raise TypeError("give the dims once, by position or by name")
    rank = len(input._data.layout.shape)
    flipped = as_distinct_dims(as_ints(more or dims, "dim"), rank)
    return input[tuple(slice(None, None, -1 if d in flipped else 1) for d in range(rank))].clone()


@public
def roll(input: Tensor, shifts: Size, dims: Size | None = None) -> Tensor:
    """Shifts elements along `dims`, or in row-major order. Those that leave come round again."""
    shape = input._data.layout.shape
    counts, along = as_ints(shifts, "a shift"), () if dims is None else as_ints(dims, "dim")
    if not along and len(counts) == 1:
        return roll(input.reshape(-1), counts, 0).reshape(shape)
    if len(counts) != len(along) or not counts:
        raise ValueError(f"shifts {shifts} and dims {dims} do not pair up")
    if not shape:
        raise IndexError("a tensor of rank 0 has no dimensions")
    for count, dim in zip(counts, [as_dim(dim, len(shape)) for dim in along], strict=True):
        wrapped = count % max(shape[dim], 1)
        input = indexing.cat(input.split([shape[dim] - wrapped, wrapped], dim)[::-1], dim)
    return input


def _offsets(input: Tensor, diagonal: int) -> tuple[Tensor, Tensor]:
    """For each row of `input`'s matrices the column where `diagonal` meets it, and every column."""
    shape = input._data.layout.shape
    if len(shape) < 2:
        raise ValueError("expected at least 2 dimensions")
    rows, columns = shape[-2:]
    first = min(max(as_int(diagonal, "diagonal"), -rows), columns)
    meets = creation.arange(first, first + rows, device=input.device)
    return meets.unsqueeze(1), creation.arange(columns, device=input.device)


def _above(input: Tensor, diagonal: int) -> Tensor:
    meets, columns = _offsets(input, diagonal)
    return columns > meets


def _below(input: Tensor, diagonal: int) -> Tensor:
    meets, columns = _offsets(input, diagonal)
    return columns < meets


@public
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above `diagonal`, which counts upwards from the main one."""
    mask = _above(input, diagonal)
    return input.masked_fill(mask, 0)


@public
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below `diagonal`, which counts upwards from the main one."""
    mask = _below(input, diagonal)
    return input.masked_fill(mask, 0)


@public
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A square matrix with a vector on its `diagonal`, or a copy of that diagonal of a matrix."""
    rank, diagonal = len(input._data.layout.shape), as_int(diagonal, "diagonal")
    if rank == 2:
        return input.diagonal(diagonal).clone()
    if rank != 1:
        raise ValueError("expected a vector or a matrix")
    padded = indexing.cat([input, input.new_zeros(abs(diagonal))])
    # Above the main diagonal element i is in row i, and below it in column i.
    spread = (padded.unsqueeze(1) if diagonal > 0 else padded).expand(len(padded), len(padded))
    meets, columns = _offsets(spread, diagonal)
    return spread.masked_fill(columns != meets, 0)


class Methods(creation.Methods):
    __slots__ = ()

    diag = diag
    flip = flip
    roll = roll
    tril = tril
    triu = triu

    @public
    def tril_(self: Tensor, diagonal: int = 0) -> Tensor:
        """`tril`, in place."""
        return self.masked_fill_(_above(self, diagonal), 0)

    @public
    def triu_(self: Tensor, diagonal: int = 0) -> Tensor:
        """`triu`, in place."""
        return self.masked_fill_(_below(self, diagonal), 0)

    @public
    def repeat(self: Tensor, *repeats: Size) -> Tensor:
        """Tiles the tensor so many times along each dimension. Extra counts add some in front."""
        counts = as_ints(repeats, "a count")
        if len(counts) < self.ndim or min(counts, default=0) < 0:
            raise ValueError(f"{counts} are not counts for {self.ndim} or more dimensions")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        # Each count becomes a dimension in front of its own. Sizes of 1 would only add to the rank.
        steps = [step for n, size in pairs for step in ((1, n), (size, size)) if step[1] != 1]
        tiles = self.reshape([old for old, _ in steps]).expand([new for _, new in steps])
        return tiles.clone().reshape([count * size for count, size in pairs])
