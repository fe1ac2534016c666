"""A placement over all of a cluster's workers, and the making of tensors on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from teletensor._base import host
from teletensor._core import dense
from teletensor._core.backing import Backing, Placement
from teletensor._core.dispatch import call, wrap
from teletensor._sharded import aligning, cuts, moving
from teletensor._sharded.cuts import Partition, Pieces
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Attrs, Op, Spec, creation

if TYPE_CHECKING:
    from teletensor._core.device import Device


# Makes a sharded backing, which in turn makes placements.
Join: TypeAlias = "Callable[[tuple[Device, ...], Pieces], Backing]"


def _is_made_in_parts(op: Op, attrs: Attrs, spec: Spec) -> bool:
    if op is creation.linspace:  # Its parts round differently, which only a long one is worth.
        return spec.dtype in dtypes.INEXACT and spec.shape[0] > cuts.UNSHARDED_ELEMENTS
    return bool(spec.shape) and ("shape" in attrs or op is creation.arange)


class ShardedDevice(Placement):
    """All of a cluster's workers. Get it from `cluster.sharded()` or a sharded tensor's `device`.

    Those of one cluster are all equal, however they cut tensors. The one from `cluster.sharded()`
    insists on its cut. The one from `x.device` takes any shape, and cuts it like `x` if it can.
    """

    def __init__(
        self,
        devices: tuple[Device, ...],
        dim: int | None,
        cut: Partition | None,
        join: Join,
        *,
        strict: bool,
    ) -> None:
        self._devices = devices
        self._dim = dim
        self._cut = cut
        self._make = join
        self._strict = strict

    @property
    def devices(self) -> list[Device]:
        return list(self._devices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedDevice) and other._devices == self._devices

    def __hash__(self) -> int:
        return hash(self._devices)

    def __repr__(self) -> str:
        return f"ShardedDevice({[device.address for device in self._devices]})"

    @property
    def _home(self) -> Device:
        """Where a tensor of rank 0 is kept."""
        return cuts.reachable(self._devices)[0]

    def _divide(self, shape: Shape) -> tuple[int, Partition]:
        """Where a tensor of rank 1 or more is cut."""
        dim, cut = self._dim, self._cut
        has_dim = dim is not None and -len(shape) <= dim < len(shape)
        if dim is not None and has_dim:
            if cut is not None and cut[-1].stop == shape[dim]:
                return dim % len(shape), cut
            if self._strict and cut is not None:
                sizes = tuple(span.length for span in cut)
                raise ValueError(f"sizes {sizes} do not add up to dim {dim} of shape {shape}")
            if self._strict:
                return dim % len(shape), cuts.even_cut(self._devices, shape[dim])
        if self._strict:
            raise IndexError(f"shape {shape} has no dim {dim} to be sharded on")
        dim = cuts.leading_dim(shape)
        return dim, cuts.even_cut(cuts.reachable(self._devices), shape[dim])

    def _holds(self, data: Backing) -> bool:
        if data.device != self:
            return False
        if not self._strict or not data.layout.shape:
            return True
        dim, cut = self._divide(data.layout.shape)
        return data.sharded_dim == dim and cuts.cut_of(wrap(data)) == cut

    def _join(self, pieces: Pieces) -> Backing:
        return self._make(self._devices, pieces)

    def _create(self, op: Op, scalars: Sequence[np.generic], attrs: Attrs) -> list[Backing]:
        (spec,) = op.infer([Spec.of(scalar.dtype) for scalar in scalars], attrs)
        numbers: list[Any] = [host.as_number(scalar) for scalar in scalars]
        if not _is_made_in_parts(op, attrs, spec):
            return [self._adopt(call(op, numbers, attrs, device=self._home)[0]._data)]
        dim, cut = self._divide(spec.shape)
        shards = []
        for at, span in enumerate(cut):
            if op is creation.arange:
                start, step = numbers
                inputs = [start + step * span.start if span.length else start, step]
                own: Attrs = {**attrs, "count": span.length}
            elif op is creation.linspace:
                shares = (end / (spec.shape[0] - 1) for end in (span.start, span.stop - 1))
                inputs = [numbers[0] * (1 - share) + numbers[1] * share for share in shares]
                own = {**attrs, "count": span.length}
            else:
                inputs, own = aligning.for_shard(op, numbers, attrs, dim, at, span)
            shards += call(op, inputs, own, device=span.device)
        return [self._join(Pieces(dim, shards))]

    def _upload(self, data: HostArray, dtype: DType) -> Backing:
        if not data.shape:
            return self._join(Pieces(None, [wrap(self._home._upload(data, dtype))]))
        dim, cut = self._divide(data.shape)
        front = (slice(None),) * dim
        parts = [(span.device, data[(*front, slice(span.start, span.stop))]) for span in cut]
        return self._join(Pieces(dim, [wrap(part) for part in dense.upload(parts, dtype)]))

    def _adopt(self, source: Backing) -> Backing:
        x = wrap(source)
        if x.ndim:
            dim, cut = self._divide(x.shape)
            pieces = Pieces(dim, cuts.recut(x, dim, cut))
        else:
            pieces = Pieces(None, [moving.on(x, self._home)])
        return self._join(pieces._replace(tensors=[cuts.owned(p, x) for p in pieces.tensors]))
