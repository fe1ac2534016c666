"""The public ways to a sharded tensor or placement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor._base.args import as_dim, as_int, as_ints, public
from teletensor._core import defaults
from teletensor._core.dense import Dense
from teletensor._core.dispatch import call, wrap
from teletensor._sharded import (  # noqa: F401
    across_histograms,
    across_indexing,
    across_lapack,
    across_neighbours,
    across_order,
    across_reductions,
    across_routes,
    across_scans,
    across_search,
    across_windows,
    cuts,
    room,
)
from teletensor._sharded.backing import Sharded
from teletensor._sharded.placement import ShardedDevice
from teletensor_protocol.ops import Spec, indexing, selection

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor


@public
def sharded(devices: tuple[Device, ...], dim: int, sizes: Sequence[int] | None) -> ShardedDevice:
    cut = None
    if sizes is not None:
        lengths = as_ints(sizes, "a size")
        if len(lengths) != len(devices) or min(lengths) < 0:
            raise ValueError(f"sizes must be one count for each of {len(devices)} workers: {sizes}")
        cut = cuts.cut_into(devices, lengths)
    return ShardedDevice(devices, as_int(dim, "dim"), cut, Sharded.of, strict=True)


@public
def from_shards(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors on the workers of one cluster into a sharded tensor, without copying.

    They must have one dtype, and the same sizes apart from `dim`. The result aliases them.
    """
    if not isinstance(parts, list | tuple) or not parts:
        raise TypeError("expected a list or tuple of tensors, one at least")
    layouts = [part._data.layout for part in parts]
    dim = as_dim(dim, len(layouts[0].shape))
    indexing.cat.rule(*map(Spec.of, layouts), dim=dim)
    if len({layout.dtype for layout in layouts}) > 1:
        raise TypeError("the parts must have one dtype")
    parts = [wrap(part._data.plain) for part in parts]
    if not all(isinstance(part._data, Dense) for part in parts):
        raise TypeError("each part must be an ordinary tensor on one worker")
    devices = {part.device for part in parts}
    for cluster in defaults.open_clusters():
        if devices.issubset(cluster.devices):
            return wrap(Sharded.of(tuple(cluster.devices), cuts.Pieces(dim, parts)))
    raise ValueError("the parts must be on the workers of one open cluster")


def joined_like(x: Tensor, shards: Sequence[Tensor], dim: int | None = None) -> Tensor:
    """Among the workers of a sharded tensor, and by default along its dimension."""
    data = x._data.plain
    assert isinstance(data, Sharded)
    pieces = cuts.Pieces(x.sharded_dim if dim is None else dim, shards)
    return wrap(Sharded.of(data.workers, pieces))


def in_any_order(x: Tensor) -> Tensor:
    """All elements as a vector, for an op to which their order is nothing. None changes worker."""
    if not isinstance(x._data.plain, Sharded) or x.sharded_dim is None:
        return x.reshape(-1)
    return joined_like(x, [_as_stored(shard) for shard in x.shards], 0)


def _as_stored(shard: Tensor) -> Tensor:
    """A vector in the order of the storage, so that a transpose is not copied."""
    strides = shard.stride()
    return shard.permute(sorted(range(shard.ndim), key=lambda dim: -abs(strides[dim]))).reshape(-1)


def sorted_shards(x: Tensor) -> Tensor:
    """A vector of the elements of a sharded tensor, in which each shard is sorted by itself."""
    runs = [call(selection.sort_values, [_as_stored(shard)])[0] for shard in x.shards]
    return joined_like(x, runs, 0)


def parts_of_shards(x: Tensor, count: int) -> list[Tensor]:
    """So many views of a sharded tensor, each with a stretch of every shard."""
    rows = zip(*(shard.tensor_split(count, x.sharded_dim or 0) for shard in x.shards), strict=True)
    return [joined_like(x, row) for row in rows]


def stretches(x: Tensor, dim: int, count: int) -> list[Tensor]:
    """Views that divide `dim`, and with it each shard. A small or dense `x` stays whole."""
    if x.sharded_dim is None or x.size <= cuts.UNSHARDED_ELEMENTS:
        return [x]
    return parts_of_shards(x, count) if dim == x.sharded_dim else [*x.tensor_split(count, dim)]


def turns_to_permute(vector: Tensor) -> int:
    """So many that the workers have room to route each element of a sharded vector. It may wait."""
    share = cuts.largest_share(vector)
    nbytes = across_routes.routing_bytes(vector, share, share, 1, vector.dtype.itemsize)
    return room.turns(map(cuts.device_of, vector.shards), nbytes)


def balanced(x: Tensor, dim: int | None = None) -> Tensor:
    """`x`, cut evenly if it is sharded: along `dim`, or else where it is cut."""
    data, dim = x._data.plain, x.sharded_dim if dim is None else dim
    if not isinstance(data, Sharded) or dim is None:
        return x
    cut = cuts.even_cut(cuts.reachable(data.workers), x.shape[dim])
    return wrap(Sharded.of(data.workers, cuts.Pieces(dim, cuts.recut(x, dim, cut))))
