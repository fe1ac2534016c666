"""Joining, splitting and repeating, under the names that PyTorch has from NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from teletensor._base.args import Size, as_bool, as_dim, as_int, as_ints, public
from teletensor._core.tensor import Tensor
from teletensor._ops.composites import promoted
from teletensor._ops.creation import arange, zeros
from teletensor._ops.indexing import as_tensors, cat
from teletensor._ops.order import searchsorted
from teletensor._ops.shaping import stack
from teletensor._ops.views import split
from teletensor._sharded.repeating import repeated
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import broadcast, require, resized

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "block_diag",
    "broadcast_shapes",
    "broadcast_tensors",
    "cartesian_prod",
    "column_stack",
    "combinations",
    "dsplit",
    "dstack",
    "hsplit",
    "hstack",
    "meshgrid",
    "repeat_interleave",
    "split_with_sizes",
    "tensor_split",
    "tile",
    "vsplit",
    "vstack",
]


def _listed(tensors: tuple[Tensor | Sequence[Tensor], ...]) -> list[Tensor]:
    """Takes `f(a, b)` and `f([a, b])` alike."""
    return as_tensors(
        [x for each in tensors for x in (each if isinstance(each, list | tuple) else [each])]
    )


def _lifted(x: Tensor, rank: int) -> Tensor:
    shape = x._data.layout.shape
    if len(shape) >= rank:
        return x
    return _lifted(x, 2).unsqueeze(2) if rank == 3 else _lifted(x.unsqueeze(0), rank)


def _at_least(
    rank: int, tensors: tuple[Tensor | Sequence[Tensor], ...]
) -> Tensor | tuple[Tensor, ...]:
    results = tuple(_lifted(x, rank) for x in _listed(tensors))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


@public
def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """Views with at least one dimension."""
    return _at_least(1, tensors)


@public
def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """Views with at least two dimensions. A vector becomes a row."""
    return _at_least(2, tensors)


@public
def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """Views with at least three dimensions. A vector becomes (1, n, 1), and a matrix (m, n, 1)."""
    return _at_least(3, tensors)


@public
def hstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """Joins vectors end to end, and anything else along dim 1."""
    parts = [_lifted(x, 1) for x in as_tensors(tensors)]
    return cat(parts, int(bool(parts) and parts[0].ndim > 1), out=out)


@public
def vstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """Joins along dim 0, with each vector as a row."""
    return cat([_lifted(x, 2) for x in as_tensors(tensors)], out=out)


@public
def dstack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """Joins along dim 2, after `atleast_3d`."""
    return cat([_lifted(x, 3) for x in as_tensors(tensors)], 2, out=out)


@public
def column_stack(tensors: Sequence[Tensor], *, out: Tensor | None = None) -> Tensor:
    """Joins along dim 1, with each vector as a column."""
    return cat([x if x.ndim > 1 else _lifted(x, 2).T for x in as_tensors(tensors)], 1, out=out)


@public
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with these along its diagonal, and zeros elsewhere. A vector counts as a row."""
    if not tensors:
        return zeros(1, 0)
    blocks = [_lifted(x, 2) for x in promoted(*tensors)]
    if any(x.ndim > 2 for x in blocks):
        raise ValueError("each block must have at most 2 dimensions")
    result = blocks[0].new_zeros([sum(x.shape[dim] for x in blocks) for dim in (0, 1)])
    rest = result
    for block in blocks:
        rows, columns = block.shape
        rest[:rows, :columns] = block
        rest = rest[rows:, columns:]
    return result


@public
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """`split`, with a list of sizes."""
    return split(input, as_ints(split_sizes, "a size"), dim)


@public
def tensor_split(
    input: Tensor, indices_or_sections: Size | Tensor, dim: int = 0
) -> tuple[Tensor, ...]:
    """Views of so many pieces along `dim`, as even as can be, or of the pieces between indices."""
    if not input._data.layout.shape:
        raise ValueError("a tensor of rank 0 cannot be split")
    dim, cuts = as_dim(dim, input.ndim), indices_or_sections
    cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if isinstance(cuts, Sequence) or np.ndim(cuts):
        bounds = itertools.pairwise([0, *as_ints(cuts, "an index"), None])
        return tuple(input[(*[slice(None)] * dim, slice(*each))] for each in bounds)
    if (count := as_int(cuts, "the number of sections")) < 1:
        raise ValueError(f"the number of sections must be positive, not {count}")
    size, longer = divmod(input.shape[dim], count)
    return split(input, [size + (at < longer) for at in range(count)], dim)


def _even_split(input: Tensor, cuts: Size, dim: int, rank: int) -> tuple[Tensor, ...]:
    if len(input._data.layout.shape) < rank:
        raise ValueError(f"expected at least {rank} dimensions")
    if isinstance(cuts, int) and cuts > 0 and input.shape[dim] % cuts:
        raise ValueError(f"dim {dim} cannot be cut into {cuts} equal pieces")
    return tensor_split(input, cuts, dim)


@public
def hsplit(input: Tensor, indices_or_sections: Size) -> tuple[Tensor, ...]:
    """`tensor_split` along dim 1, or along a vector. Sections must be equal."""
    return _even_split(input, indices_or_sections, int(input.ndim > 1), 1)


@public
def vsplit(input: Tensor, indices_or_sections: Size) -> tuple[Tensor, ...]:
    """`tensor_split` along dim 0. Sections must be equal."""
    return _even_split(input, indices_or_sections, 0, 2)


@public
def dsplit(input: Tensor, indices_or_sections: Size) -> tuple[Tensor, ...]:
    """`tensor_split` along dim 2. Sections must be equal."""
    return _even_split(input, indices_or_sections, 2, 3)


@public
def broadcast_shapes(*shapes: Size) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    given = [as_ints(shape, "a size") for shape in shapes]
    if any(size < 0 for shape in given for size in shape):
        raise ValueError(f"a size is negative in {given}")
    return broadcast(*given)


@public
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all of the shape that they broadcast to."""
    shape = broadcast(*(x._data.layout.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)


@public
def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: Literal["ij", "xy"] | None = None
) -> tuple[Tensor, ...]:
    """Views that give each vector's coordinate throughout their grid. "xy" swaps the first two."""
    vectors = _listed(tensors)
    if indexing not in (None, "ij", "xy"):
        raise ValueError(f"indexing must be 'ij' or 'xy', not {indexing!r}")
    if not vectors or any(x.ndim > 1 for x in vectors):
        raise ValueError("expected one or more vectors")
    ones = (1,) * len(vectors)
    grids = broadcast_tensors(
        *(x.reshape(resized(ones, dim, x.numel())) for dim, x in enumerate(vectors))
    )
    return tuple(x.transpose(0, 1) for x in grids) if indexing == "xy" and len(grids) > 1 else grids


@public
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element of each vector. One vector is returned as it is."""
    if any(x.ndim != 1 for x in tensors):
        raise ValueError("expected vectors")
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(tensors), -1).flatten(0, -2)


@public
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` elements of a vector. It waits for the worker."""
    if input.ndim != 1 or (r := as_int(r, "r")) < 0:
        raise ValueError("expected a vector, and an r of 0 or more")
    if not r:
        return input.new_empty(0)
    places = arange(len(input), device=input.device)
    chosen = places.unsqueeze(1)
    for _ in range(r - 1):
        after = chosen[:, -1:] + (not as_bool(with_replacement, "with_replacement"))
        rows, following = (places >= after).nonzero(as_tuple=True)
        chosen = cat([chosen[rows], following.unsqueeze(1)], 1)
    return input[chosen]


@public
def tile(input: Tensor, *dims: Size) -> Tensor:
    """`repeat`, but with fewer counts than dimensions the leading ones are 1."""
    counts = as_ints(dims, "a count")
    return input.repeat((1,) * (input.ndim - len(counts)) + counts)


def _total(counts: Tensor, given: int | None) -> int:
    require(counts.dtype, dtypes.INTEGER, "the repeats")
    if given is not None:
        return as_int(given, "output_size")
    least, total = stack([counts.amin(), counts.sum()]).tolist() if len(counts) else (0, 0)
    if least < 0:
        raise ValueError(f"a count of repeats is {least}")
    return int(total)


def _owners(counts: Tensor, total: int) -> Tensor:
    """Each index of `counts`, as often as its count says."""
    return searchsorted(counts.cumsum(0), arange(total, device=counts.device), right=True)


@public
def repeat_interleave(
    input: Tensor,
    repeats: int | Tensor | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeats each slice along `dim`, or each element. Given only counts, it repeats their indices.

    With a count for each slice it waits for their sum, unless that is given as `output_size`.
    """
    if repeats is None:
        if input.ndim != 1:
            raise ValueError("the repeats must be a vector")
        return _owners(input, _total(input, output_size)).to(input.dtype)
    x, dim = (input.flatten(), 0) if dim is None else (_lifted(input, 1), as_dim(dim, input.ndim))
    if isinstance(repeats, Tensor):
        if repeats.shape not in ((), (1,), (x.shape[dim],)):
            raise ValueError(f"expected one count, or {x.shape[dim]}")
        counts = repeats.expand(x.shape[dim])
        total = _total(counts, output_size)
        result = repeated(x, counts, dim, total)
        return x.index_select(dim, _owners(counts, total)) if result is None else result
    if (count := as_int(repeats, "repeats")) < 0 or output_size not in (None, count * x.shape[dim]):
        raise ValueError(f"cannot repeat {x.shape[dim]} slices {count} times, to {output_size}")
    copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], count, *x.shape[dim + 1 :])
    return copies.clone().flatten(dim, dim + 1)


class Methods:
    __slots__ = ()

    dsplit = dsplit
    hsplit = hsplit
    repeat_interleave = repeat_interleave
    split_with_sizes = split_with_sizes
    tensor_split = tensor_split
    tile = tile
    vsplit = vsplit
