"""How a dimension is divided among workers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from teletensor._client import recording
from teletensor._sharded.moving import Shipment

if TYPE_CHECKING:
    from teletensor._core.dense import Dense
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor
    from teletensor._sharded.backing import Sharded

COPIED_BYTES = 256 << 20  # The most that is copied to every worker where there is another way.
GATHERED_ELEMENTS = 1 << 14  # So many are brought to one worker faster than they are worked across.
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
    return [device for device in devices if recording.assume(device._is_in_reach)] or devices


def leading_dim(shape: Sequence[int]) -> int:
    """The first dimension worth cutting. Cuts across it keep the row-major order."""
    return next((dim for dim, size in enumerate(shape) if size != 1), 0)


def device_of(dense: Tensor) -> Device:
    return cast("Device", dense.device)


def cut_of(x: Tensor) -> Partition:
    return cast("Sharded", x._data.plain).cut


def filled(x: Tensor) -> list[tuple[Span, Tensor]]:
    """The shards of a sharded tensor that have any length."""
    return [pair for pair in zip(cut_of(x), x.shards, strict=True) if pair[0].start < pair[0].stop]


def home_of(x: Tensor) -> Device:
    """The worker that has the most of `x`."""
    if x.sharded_dim is None:
        return cast("Device", x._data.parts[0].device)
    return max(cut_of(x), key=lambda span: span.stop - span.start).device


def recut(x: Tensor, dim: int, cut: Partition) -> list[Tensor]:
    """The pieces of `x` along `dim`, each on the worker that `cut` names: views, or else copies."""
    if x.sharded_dim == dim and cut_of(x) == cut:
        return x.shards
    with Shipment() as shipment:
        return [shipment.bring(x.narrow(dim, s.start, s.length), s.device) for s in cut]


def owned(piece: Tensor, source: Tensor) -> Tensor:
    """`piece` as a contiguous tensor that shares no storage with `source`."""
    storage = cast("Dense", piece._data).storage
    shared = any(cast("Dense", part).storage is storage for part in source._data.parts)
    return piece.clone() if shared or not piece.is_contiguous() else piece
