"""How a dimension is divided among workers."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from teletensor._client import recording
from teletensor._core import dense
from teletensor._core.dispatch import wrap
from teletensor._sharded.moving import Shipment
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.dense import Dense
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor
    from teletensor._sharded.backing import Sharded

COPIED_BYTES = 256 << 20  # The most that is copied to every worker where there is another way.
GATHERED_ELEMENTS = 1 << 14  # So many are brought to one worker faster than they are worked across.
UNSHARDED_ELEMENTS = 1 << 18  # So many elements are not worth sharing out.
SLICES_FOR_EACH = 8  # With so many for each worker, any number can be dealt out about evenly.


class Span(NamedTuple):
    device: Device
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def split(self, count: int) -> list[Span]:
        """Into so many of about one length, which may be 0."""
        ends = (self.start + self.length * at // count for at in range(count + 1))
        return [Span(self.device, *pair) for pair in itertools.pairwise(ends)]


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


def divides_evenly(length: int, count: int) -> bool:
    """Whether each of `count` workers would get about as many slices."""
    return length >= SLICES_FOR_EACH * count or length % count == 0


def is_stubby(shape: Shape, dim: int, count: int) -> bool:
    """Whether a large tensor has few slices before `dim`, which `count` workers cannot share."""
    before = math.prod(shape[:dim])
    is_few = 1 < before < SLICES_FOR_EACH * count and math.prod(shape) > UNSHARDED_ELEMENTS
    return is_few and not divides_evenly(shape[leading_dim(shape)], count)


def are_bulky(partials: int, bytes_for_each: int, x: Tensor) -> bool:
    """Whether so many partial results are over half the size of `x`, which had better move."""
    return partials > UNSHARDED_ELEMENTS and 2 * partials * bytes_for_each > x.nbytes


def index_dtype(length: int) -> DType:
    """The narrower, if it will do for temporaries that count up to `length`."""
    return dtypes.int32 if length < 1 << 31 else dtypes.int64


def blanks(shape: Shape, dtype: DType, dim: int, cut: Partition) -> list[Tensor]:
    """The shards of a result that is to be written in parts."""
    return [wrap(dense.blank(s.device, resized(shape, dim, s.length), dtype)) for s in cut]


def reachable(devices: Sequence[Device]) -> Sequence[Device]:
    """The workers to use when the choice is ours, so that a lost one spoils nothing new."""
    return [device for device in devices if recording.assume(device._is_in_reach)] or devices


def leading_dim(shape: Sequence[int]) -> int:
    """The first dimension worth cutting. Cuts across it keep the row-major order."""
    return next((dim for dim, size in enumerate(shape) if size != 1), 0)


def device_of(shard: Tensor) -> Device:
    return cast("Device", shard.device)


def cut_of(x: Tensor) -> Partition:
    return cast("Sharded", x._data.plain).cut


def filled(x: Tensor) -> list[tuple[Span, Tensor]]:
    """The shards of a sharded tensor that have any length."""
    return [pair for pair in zip(cut_of(x), x.shards, strict=True) if pair[0].start < pair[0].stop]


def largest_share(x: Tensor) -> int:
    """The most elements that one worker has."""
    shares = Counter[object]()
    for shard in x.shards:
        shares[shard.device] += shard.size
    return max(shares.values())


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
