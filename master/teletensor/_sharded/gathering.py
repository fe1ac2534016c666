"""Finds a worker with room for an op that needs its inputs whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor._base import sites
from teletensor._base.errors import GatherError
from teletensor._sharded import cuts
from teletensor_protocol.limits import format_size

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor

_UNCHECKED_BYTES = 1 << 20  # Moving so few takes less time than asking whether they fit.


def home_with_room(inputs: Sequence[Tensor], results: int, devices: Sequence[Device]) -> Device:
    """The first of `devices` that can hold the inputs, and `results` bytes more. It may wait."""
    if sum(x.nbytes for x in inputs if _is_scattered(x)) <= _UNCHECKED_BYTES:
        return devices[0]
    shortages = []
    for device in dict.fromkeys(devices):
        needs = sum(_bytes_to_bring(x, device) for x in inputs) + results
        allocated, limit = device.memory()
        if needs <= limit - allocated:
            return device
        shortages.append((needs, max(limit - allocated, 0)))
    needs, free = min(shortages, key=lambda pair: pair[0] - pair[1])
    name = sites.called(sites.current(0)) or "this op"
    raise GatherError(
        f"{name} must gather a sharded tensor on one worker, and none has "
        f"the memory: that takes {format_size(needs)} with the results, and the most that is free "
        f"is {format_size(free)}; cut it along another dimension with .to(cluster.sharded(dim)), "
        "work on its .shards, or raise --memory-limit"
    )


def _is_scattered(x: Tensor) -> bool:
    return x.sharded_dim is not None and len(cuts.filled(x)) > 1


def _bytes_to_bring(x: Tensor, device: Device) -> int:
    if _is_scattered(x):
        return x.nbytes
    distinct = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
    return 0 if cuts.home_of(x) is device else math.prod(distinct) * x.dtype.itemsize
