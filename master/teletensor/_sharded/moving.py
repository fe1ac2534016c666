"""Brings tensors to the workers that need them.

These take any dense or sharded tensor, and return dense ones: views if they can, else copies.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from teletensor._base import sites
from teletensor._base.striding import ALL
from teletensor._client.exchange import Copy
from teletensor._core import dense
from teletensor._core.dense import Dense
from teletensor._core.dispatch import call, wrap
from teletensor_protocol.blocks import runs
from teletensor_protocol.layout import Layout
from teletensor_protocol.limits import MAX_OPERANDS
from teletensor_protocol.ops import indexing
from teletensor_protocol.ops.rules import resized

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor

_new = tuple.__new__  # Makes a record in half the time that calling its class takes.


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Of any number of tensors on one worker. One alone is not copied."""
    if len(tensors) > MAX_OPERANDS:
        return cat([cat(tensors[run], dim) for run in runs(len(tensors), MAX_OPERANDS)], dim)
    return tensors[0] if len(tensors) == 1 else call(indexing.cat, tensors, {"dim": dim})[0]


class Shipment:
    """Copies that travel side by side. What it returns is filled when its `with` block ends."""

    def __init__(self) -> None:
        self._copies: list[Copy] = []
        self._site = 0  # Once it is needed.

    def __enter__(self) -> Shipment:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        copies, self._copies = self._copies, []
        if copies and error is None:
            copies[0][0].device._exchange.fill_all(_in_rounds(copies))

    def bring(self, x: Tensor, device: Device) -> Tensor:
        """All of `x`, on one worker."""
        dim = x.sharded_dim
        if dim is not None:
            return self.join(x.shards, dim, device)
        part = cast(Dense, x._data.parts[0])
        if part.device is device:
            return wrap(part)
        dtype, _, shape, strides = part.layout
        if 0 in shape:
            return wrap(dense.blank(device, shape, dtype))
        if not all(strides):  # What a view repeats need travel only once.
            part = part.index(tuple(slice(None if stride else 1) for stride in strides))
        if way := device._exchange.way(part, device):
            self._site = self._site or sites.current(1)
            copy = dense.blank(device, part.layout.shape, dtype, self._site)
            self._copies.append((copy, part, way))
        else:
            copy = dense.relay(device, part)
        return wrap(copy if all(strides) else copy.expand(shape))

    def join(self, pieces: Sequence[Tensor], dim: int, device: Device) -> Tensor:
        """Dense pieces of one dtype, joined with gaps into which those that are far then arrive.

        Copies of them all beside the result would take twice the memory.
        """
        parts = cast("list[Dense]", [x._data for x in pieces])
        lengths = [part.layout.shape[dim] for part in parts]
        parts = list(itertools.compress(parts, lengths)) or parts[:1]
        if len(parts) == 1:
            return self.bring(wrap(parts[0]), device)
        return wrap(self._join(parts, dim, list(filter(None, lengths)), device))

    def stack(self, pieces: Sequence[Tensor], device: Device) -> Tensor:
        """Dense pieces of one shape and dtype, along a new first dimension."""
        parts = cast("list[Dense]", [x._data for x in pieces])
        return wrap(self._join(parts, None, [1] * len(parts), device))

    def _join(
        self, parts: list[Dense], dim: int | None, lengths: list[int], device: Device
    ) -> Dense:
        dtype, _, shape, _ = parts[0].layout
        at, is_stack = dim or 0, dim is None
        shape = (1, *shape) if is_stack else shape
        ways = [None] * len(parts) if 0 in shape else device._exchange.ways(parts, device)
        if all(ways):
            result = dense.blank(device, resized(shape, at, sum(lengths)), dtype)
        else:
            gap, spans = dense.blank(device, (), dtype), []
            are_near = [way is None for way in ways]
            for is_near, run in itertools.groupby(range(len(parts)), are_near.__getitem__):
                if not is_near:
                    length = sum(map(lengths.__getitem__, run))
                    spans.append(wrap(gap.expand(resized(shape, at, length))))
                    continue
                for near in (on(wrap(parts[n]), device) for n in run):
                    spans.append(
                        wrap(near._data.index((None, *[ALL] * near.ndim))) if is_stack else near
                    )
            result = cast(Dense, cat(spans, at)._data)
        storage, strides = result.storage, result.layout.strides
        offset, step, strides = 0, strides[at], strides[is_stack:]
        for part, length, way in zip(parts, lengths, ways, strict=True):
            if way:
                layout = _new(Layout, (dtype, offset, part.layout.shape, strides))
                self._copies.append((Dense(device, storage, layout), part, way))
            offset += length * step
        return result


def _in_rounds(copies: list[Copy]) -> list[Copy]:
    """In rounds in which no worker occurs twice.

    A worker runs its commands in order, so what it sends waits behind what it receives. In their
    natural order, the copies of an exchange would form one chain.
    """
    if len({place.device for place, _, _ in copies}) < 2:
        return copies
    if len({part.device for _, part, _ in copies}) < 2:
        return copies
    busy: dict[object, int] = {}  # A bit for each round.
    rounds = []
    for place, part, _ in copies:
        taken = busy.get(place.device, 0) | busy.get(part.device, 0)
        first_free = ~taken & (taken + 1)
        for device in (place.device, part.device):
            busy[device] = busy.get(device, 0) | first_free
        rounds.append(first_free)
    return [copies[at] for at in sorted(range(len(copies)), key=rounds.__getitem__)]


def on(x: Tensor, device: Device) -> Tensor:
    """All of `x`, on one worker."""
    with Shipment() as shipment:
        return shipment.bring(x, device)


def joined_on(pieces: Sequence[Tensor], dim: int, device: Device) -> Tensor:
    with Shipment() as shipment:
        return shipment.join(pieces, dim, device)


def stacked_on(pieces: Sequence[Tensor], device: Device) -> Tensor:
    with Shipment() as shipment:
        return shipment.stack(pieces, device)


def on_each(x: Tensor, devices: Sequence[Device]) -> list[Tensor]:
    """All of `x` on each of the workers, and once only on one that is named twice."""
    with Shipment() as shipment:
        copies = {device: shipment.bring(x, device) for device in dict.fromkeys(devices)}
    return [copies[device] for device in devices]
