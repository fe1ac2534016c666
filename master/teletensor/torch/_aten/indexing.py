"""Ops that pick, place and join elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

import teletensor as tt
from teletensor._core.dispatch import call
from teletensor.torch import _errors, _layouts
from teletensor.torch._layouts import Result
from teletensor.torch._private import NAME, Kernel
from teletensor.torch._rules import lowers
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import indexing

Indices: TypeAlias = Sequence[tt.Tensor | None]
TorchIndices: TypeAlias = Sequence[torch.Tensor | None]


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _integer_indices(x: torch.Tensor, indices: TorchIndices) -> list[torch.Tensor | None]:
    """Indices may come from the CPU. A mask that does is resolved there, with no round trip."""
    found: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            if index.shape != x.shape[len(found) : len(found) + index.dim()]:
                raise IndexError(
                    f"The shape of the mask {list(index.shape)} does not match the shape of the "
                    f"indexed tensor {list(x.shape)} at index {len(found)}"
                )
            found += index.nonzero().unbind(1)
        else:
            found.append(index)
    if x.device.type != NAME:
        raise _errors.mixed_devices(x.device, NAME)
    return [each.to(x.device) if each is not None and each.is_cpu else each for each in found]


def _reading_masks(kernel: Kernel) -> Kernel:
    return lambda x, indices: kernel(x, _integer_indices(x, indices))


def _writing_masks(*, in_place: bool) -> Any:
    def around(kernel: Kernel) -> Kernel:
        def index_put(
            x: torch.Tensor, indices: TorchIndices, values: torch.Tensor, *flags: bool
        ) -> torch.Tensor:
            *before, mask = indices
            is_fill = values.numel() == 1 and not any(flags[:1]) and values.dtype == x.dtype
            if is_fill and mask is not None and mask.dtype == torch.bool:
                covered = x.shape[len(before) : len(before) + mask.dim()]
                if mask.shape == covered and all(each is None for each in before):
                    after = x.dim() - len(before) - mask.dim()
                    mask = mask.to(x.device)[(..., *[None] * after)]
                    return (x.masked_fill_ if in_place else x.masked_fill)(mask, values.reshape(()))
            return kernel(x, _integer_indices(x, indices), values, *flags)

        return index_put

    return around


def _side_by_side(x: tt.Tensor, indices: Indices) -> tuple[tt.Tensor, list[tt.Tensor], int]:
    """A view in which the indexed dims are neighbours, their indices, and the first of them."""
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    given = [each for each in indices if each is not None]
    if dims[-1] - dims[0] == len(dims) - 1:
        return x, given, dims[0]
    return x.permute(*dims, *(dim for dim in range(x.ndim) if dim not in dims)), given, 0


@lowers("index.Tensor", around=_reading_masks)
def index(x: tt.Tensor, indices: Indices) -> tt.Tensor:
    x, given, dim = _side_by_side(x, indices)
    return call(indexing.index, [x, *given], {"dim": dim})[0]


@lowers("index_put_", "_index_put_impl_", around=_writing_masks(in_place=True))
def index_put_(x: tt.Tensor, indices: Indices, values: tt.Tensor, accumulate: bool) -> tt.Tensor:
    target, given, dim = _side_by_side(x, indices)
    rank = len(indexing.indexed_shape(target.shape, [each.shape for each in given], dim))
    while values.ndim > rank and values.shape[0] == 1:
        values = values[0]
    attrs = {"dim": dim, "combine": "add" if accumulate else "replace", "from_end": True}
    call(indexing.index_put, [target, values, *given], attrs, target=target)
    return x


@lowers("index_put", around=_writing_masks(in_place=False))
def index_put(x: tt.Tensor, indices: Indices, values: tt.Tensor, accumulate: bool) -> tt.Tensor:
    return index_put_(x.clone(), indices, values, accumulate)


@lowers("embedding")
def embedding(weight: tt.Tensor, indices: tt.Tensor, *, result: Result) -> tt.Tensor:
    return weight.index_select(0, indices.flatten()).reshape(result.shape)


@lowers("gather")
def gather(x: tt.Tensor, dim: int, index: tt.Tensor) -> tt.Tensor:
    return tt.gather(x, dim, index) if index.size else x.new_empty(index.shape)


@lowers("scatter_.*")
def scatter_(
    x: tt.Tensor, dim: int, index: tt.Tensor, source: tt.Tensor | Number, *, reduce: Any = None
) -> tt.Tensor:
    return x.scatter_(dim, index, source, reduce=reduce) if index.size else x


@lowers("scatter.*")
def scatter(
    x: tt.Tensor, dim: int, index: tt.Tensor, source: tt.Tensor | Number, *, reduce: Any = None
) -> tt.Tensor:
    return x.scatter(dim, index, source, reduce=reduce) if index.size else x


@lowers("scatter_add_")
def scatter_add_(x: tt.Tensor, dim: int, index: tt.Tensor, source: tt.Tensor) -> tt.Tensor:
    return scatter_(x, dim, index, source, reduce="add")


@lowers("scatter_add")
def scatter_add(x: tt.Tensor, dim: int, index: tt.Tensor, source: tt.Tensor) -> tt.Tensor:
    return scatter(x, dim, index, source, reduce="add")


@lowers("put_")
def put_(x: tt.Tensor, index: tt.Tensor, source: tt.Tensor, accumulate: bool) -> tt.Tensor:
    flat = index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate)
    return _layouts.overwrite(x, flat.reshape(x.shape))


@lowers("cat")
def cat(tensors: list[tt.Tensor], dim: int, *, result: Result) -> tt.Tensor:
    """A vector of no elements may stand beside tensors of any shape."""
    order = result.order
    parts = [_layouts.permuted(x.to(result.dtype), order) for x in tensors if x.size]
    if not parts:
        return tt.empty(result.shape, dtype=result.dtype, device=result.device)
    joined = tt.cat(parts, order.index(dim % len(order))) if len(parts) > 1 else parts[0]
    return _layouts.permuted(joined, _layouts.inverse(order))


@lowers("flip")
def flip(x: tt.Tensor, dims: list[int]) -> tt.Tensor:
    flipped = {dim % max(x.ndim, 1) for dim in dims}
    return x[tuple(slice(None, None, -1 if dim in flipped else 1) for dim in range(x.ndim))]


@lowers("repeat")
def repeat(x: tt.Tensor, repeats: list[int]) -> tt.Tensor:
    return x.repeat(repeats)


# These take their arguments as teletensor's functions and methods do.
for _name in """
    index_add index_add_ index_copy index_copy_ index_fill index_fill_ index_select masked_scatter
    index_reduce masked_scatter_ nonzero_static scatter_reduce take tril triu
""".split():  # noqa: SIM905
    lowers(f"{_name}.*")(getattr(tt.Tensor, _name))
lowers("masked_select", reads=True)(tt.masked_select)
lowers("nonzero", reads=True)(tt.nonzero)


def _waiting_for_size(kernel: Kernel) -> Kernel:
    def repeat_interleave(counts: torch.Tensor, *, output_size: int | None = None) -> torch.Tensor:
        return kernel(counts, output_size=int(counts.sum()) if output_size is None else output_size)

    return repeat_interleave


@lowers("repeat_interleave.Tensor", around=_waiting_for_size)
def repeat_interleave(counts: tt.Tensor, *, output_size: int) -> tt.Tensor:
    return tt.repeat_interleave(counts, output_size=output_size)


@lowers("tril_indices")
def tril_indices(rows: int, columns: int, offset: int, *, result: Result) -> tt.Tensor:
    return tt.tril_indices(rows, columns, offset, device=result.device)


@lowers("triu_indices")
def triu_indices(rows: int, columns: int, offset: int, *, result: Result) -> tt.Tensor:
    return tt.triu_indices(rows, columns, offset, device=result.device)
