"""Makes a draft of whole tensors: copies their parts to other workers, and lists them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from teletensor._core.dense import Dense
from teletensor._core.dispatch import wrap
from teletensor._published.committing import Draft
from teletensor._published.survey import NameSurvey
from teletensor._published.workers import Workers
from teletensor._sharded import moving
from teletensor._sharded.backing import Sharded
from teletensor_protocol import codec, limits
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.backing import Backing
    from teletensor._core.device import Device


def check_replicas(workers: Workers, replicas: int) -> None:
    if not 1 <= replicas <= len(workers.devices):
        raise ValueError(
            f"{workers.call}: replicas must be from 1 to this cluster's {len(workers.devices)} "
            f"worker(s), not {replicas}"
        )


def ring(devices: Sequence[Device], first: Device, count: int) -> list[Device]:
    """Where a part's replicas go: to its own worker, and to the next ones in turn."""
    start = devices.index(first)
    return [devices[(start + step) % len(devices)] for step in range(count)]


def draft_of(
    workers: Workers,
    name: str,
    tensors: Mapping[str | None, Backing],
    replicas: int,
    metadata: str,
    fits: Callable[[NameSurvey], bool],
) -> Draft:
    """`tensors` are dense or sharded. The draft keeps them and their copies alive."""
    ranks: dict[Device, int] = {}
    items = []
    for key, data in tensors.items():
        rings = []
        for part in cast("Sequence[Dense]", data.parts):
            if part.device not in workers.devices:
                raise ValueError(
                    f"{workers.call}: {part.device} is of another cluster; move its tensor "
                    "with .to()"
                )
            part.storage.session.raise_if_lost()
            own = ring(workers.devices, part.device, replicas)
            rings.append([ranks.setdefault(device, len(ranks)) for device in own])
        first, *spares = zip(*rings, strict=True)
        is_sharded = isinstance(data, Sharded)
        items.append(p.Item(key, data.layout, is_sharded, data.sharded_dim, first, tuple(spares)))
    holders = list(ranks)
    contents = p.Contents(tuple(items), tuple(device.address for device in holders), metadata)
    _check_size(workers, contents, contents)
    if replicas > 1 or metadata:
        workers.require_tables(holders)

    sources = [data.parts for data in tensors.values()]
    copies = {
        holders[rank]: [_copy(sources[item][part], holders[rank]) for item, part, _ in places]
        for rank, places in contents.places().items()
    }

    def stage(device: Device, id: bytes) -> p.StageVersion:
        parts = tuple(p.Part(each.storage.id, each.layout) for each in copies[device])
        _check_size(workers, contents, parts)
        return p.StageVersion(name, id, parts)

    return Draft(contents, holders, stage, fits)


def _copy(part: Backing, device: Device) -> Dense:
    return cast(Dense, part if part.device is device else moving.on(wrap(part), device)._data)


def _check_size(workers: Workers, contents: p.Contents, table: object) -> None:
    if (size := len(codec.pack(table))) > p.MAX_TABLE_BYTES:
        raise ValueError(
            f"{workers.call}: the keys and shapes of {len(contents.items)} tensors take "
            f"{limits.format_size(size)}, and {limits.format_size(p.MAX_TABLE_BYTES)} is the most "
            "for one name"
        )
