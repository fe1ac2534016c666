"""The public ways to a sharded tensor or placement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor._base.args import as_dim, as_int, as_ints, public
from teletensor._core import defaults
from teletensor._core.dense import Dense
from teletensor._core.dispatch import wrap
from teletensor._sharded import across_indexing, across_neighbours, across_reductions, cuts  # noqa: F401
from teletensor._sharded.backing import Sharded
from teletensor._sharded.placement import ShardedDevice
from teletensor_protocol.ops import Spec, indexing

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
    if not all(isinstance(part._data, Dense) for part in parts):
        raise TypeError("each part must be an ordinary tensor on one worker")
    devices = {part.device for part in parts}
    for cluster in defaults.open_clusters():
        if devices.issubset(cluster.devices):
            return wrap(Sharded.of(tuple(cluster.devices), cuts.Pieces(dim, parts)))
    raise ValueError("the parts must be on the workers of one open cluster")
