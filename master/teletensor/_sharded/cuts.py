"""How a dimension is divided among workers, and how a tensor's pieces get to where they are needed.

These take any dense or sharded tensor, and return dense ones: views if they can, else copies.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from teletensor._core.dispatch import call, wrap
from teletensor_protocol.limits import format_size
from teletensor_protocol.ops import indexing

if TYPE_CHECKING:
    from teletensor._core.dense import Dense
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor

GATHER_LIMIT = 256 << 20  # The most bytes that an op brings together on one worker unasked.
UNSHARDED_ELEMENTS = 1 << 18  # So many elements are not worth sharing out.


class Span(NamedTuple):
    device: Device
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


Partition: TypeAlias = tuple[Span, ...]


class Pieces(NamedTuple):
    """A result: dense tensors that join along `dim`, or with None, one that is the whole."""

    dim: int | None
    tensors: Sequence[Tensor]


def whole(*results: Tensor) -> list[Pieces]:
    return [Pieces(None, [result]) for result in results]


def pieces_of(*results: Tensor) -> list[Pieces]:
    return [Pieces(result.sharded_dim, result.shards) for result in results]


def cut_into(devices: Sequence[Device], lengths: Sequence[int]) -> Partition:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(Span(device, *ends) for device, ends in zip(devices, bounds, strict=True))


def even_cut(devices: Sequence[Device], length: int, multiple: int = 1) -> Partition:
    """The first shards get the remainder."""
    share, extra = divmod(length // multiple, len(devices))
    return cut_into(devices, [(share + (at < extra)) * multiple for at in range(len(devices))])


def reachable(devices: Sequence[Device]) -> Sequence[Device]:
    """The workers to use when the choice is ours, so that a lost one spoils nothing new."""
    return [device for device in devices if device._link.channel.welcomed] or devices


def leading_dim(shape: Sequence[int]) -> int:
    """The first dimension worth cutting. Cuts across it keep the row-major order."""
    return next((dim for dim, size in enumerate(shape) if size != 1), 0)


def device_of(dense: Tensor) -> Device:
    return cast("Device", dense.device)


def cut_of(x: Tensor) -> Partition:
    dim, shards = x.sharded_dim, x.shards
    assert dim is not None
    return cut_into([device_of(shard) for shard in shards], [shard.shape[dim] for shard in shards])


def filled(x: Tensor) -> list[tuple[Span, Tensor]]:
    """The shards of a sharded tensor that have any length."""
    return [(span, shard) for span, shard in zip(cut_of(x), x.shards, strict=True) if span.length]


def home_of(x: Tensor) -> Device:
    """The worker that has the most of `x`."""
    return device_of(max(x.shards, key=lambda shard: shard.size))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else call(indexing.cat, tensors, {"dim": dim})[0]


def on(x: Tensor, device: Device) -> Tensor:
    """All of `x`, on one worker."""
    dim = x.sharded_dim
    if dim is not None:
        shards = [shard for _, shard in filled(x)] or x.shards[:1]
        return on(shards[0], device) if len(shards) == 1 else _gather(shards, dim, device)
    (x,) = x.shards
    if x.device is device:
        return x
    if x.size == 0:
        return x.new_empty(x.shape, device=device)
    # What a view repeats need travel only once.
    once = x._data.index(tuple(slice(None if stride else 1) for stride in x.stride()))
    return wrap(device._adopt(once).expand(x.shape))


def _gather(shards: Sequence[Tensor], dim: int, device: Device) -> Tensor:
    """Joins the shards with gaps for those that are far, which then arrive straight in their place.

    Copies of them all beside the result would take twice the memory.
    """
    exchange, parts = device._exchange, [cast("Dense", shard._data) for shard in shards]
    far = [part.device is not device and part.nbytes and all(part.layout.strides) for part in parts]
    ways = [exchange.way(p, device) if f else None for p, f in zip(parts, far, strict=True)]
    gap = shards[0].new_zeros((), device=device)
    pairs = zip(shards, ways, strict=True)
    result = cat([gap.expand(x.shape) if way else on(x, device) for x, way in pairs], dim)
    places = result.split([shard.shape[dim] for shard in shards], dim)
    for place, part, way in zip(places, parts, ways, strict=True):
        if way:
            exchange.fill(cast("Dense", place._data), part, way)
    return result


def recut(x: Tensor, dim: int, cut: Partition) -> list[Tensor]:
    """The pieces of `x` along `dim`, each on the worker that `cut` names."""
    if x.sharded_dim == dim and cut_of(x) == cut:
        return x.shards
    return [on(x.narrow(dim, span.start, span.length), span.device) for span in cut]


def check_gather(tensors: Sequence[Tensor]) -> None:
    size = sum(x.nbytes for x in tensors if x.sharded_dim is not None and len(filled(x)) > 1)
    if size > GATHER_LIMIT:
        raise ValueError(
            f"this needs all of a sharded tensor on one worker, and {format_size(size)} is more "
            f"than the {format_size(GATHER_LIMIT)} that is gathered unasked; move it with "
            ".to(cluster.devices[0]), or work on its .shards"
        )


def owned(piece: Tensor, source: Tensor) -> Tensor:
    """`piece` as a contiguous tensor that shares no storage with `source`."""
    storage = cast("Dense", piece._data).storage
    shared = any(cast("Dense", part).storage is storage for part in source._data.parts)
    return piece.clone() if shared or not piece.is_contiguous() else piece
