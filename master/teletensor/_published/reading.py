"""Getting and listing what is published."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from teletensor._base.errors import Error, RemoteOSError, WorkerLostError
from teletensor._client.borrowed import Borrowed
from teletensor._core.dense import Dense
from teletensor._core.dispatch import wrap
from teletensor._published.names import UnknownNameError, check_name
from teletensor._published.survey import CommittedVersion, Survey, holding, look
from teletensor._published.workers import Workers, raise_first
from teletensor._sharded.backing import Sharded
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor


@dataclass(frozen=True)
class Published:
    """What a name stands for. A tensor that was published alone has that name as its key."""

    version: int
    shapes: dict[str, Shape]
    dtypes: dict[str, DType]


def get(devices: tuple[Device, ...], name: str) -> Tensor | dict[str, Tensor]:
    check_name("get", name)
    workers = Workers("get", devices, all_needed=False)
    earlier = None
    while True:
        with holding(workers, name) as survey:
            current = survey.current
            if current is None or survey.undecided:
                raise_first([workers.loss])
            if current is None:
                raise UnknownNameError(f"get: nothing is published as {name!r}")
            if not current.by_rank:
                raise _damaged(name, current)
            contents = _describe(workers, [survey])[name]
            if contents is None:
                continue
            here = survey.ids.values()
            if missing := sorted(set(range(current.version.holders)) - set(current.by_rank)):
                # A worker that is here may have answered before the version got to it.
                if current == earlier or current.version.members[missing[0]] not in here:
                    raise_first([workers.loss])
                    raise _incomplete(name, current, contents, missing)
            elif parts := _borrow(workers, name, current, contents):
                return _assemble(devices, contents, parts)
            earlier = current


def published(devices: Sequence[Device]) -> dict[str, Published]:
    workers = Workers("published", devices)
    surveys = [look(workers, s.name) if s.needs_mending else s for s in _survey_all(workers)]
    tables = _describe(workers, surveys)
    records: dict[str, Published] = {}
    for survey in surveys:
        name = survey.name
        while name in tables and tables[name] is None:
            del tables[name]
            with holding(workers, name) as survey:
                tables |= _describe(workers, [survey])
        if (contents := tables.get(name)) and (current := survey.current):
            layouts = {name if key is None else key: layout for key, layout, *_ in contents.items}
            records[name] = Published(
                current.version.number,
                {key: layout.shape for key, layout in layouts.items()},
                {key: layout.dtype for key, layout in layouts.items()},
            )
    return records


def _survey_all(workers: Workers) -> list[Survey]:
    ids: dict[Device, bytes] = {}
    states: dict[str, dict[Device, p.NameState]] = {}
    requests = dict.fromkeys(workers.sessions, p.ListNames(""))
    while requests:
        pages: dict[Device, p.NameList] = workers.ask_each(requests)
        for device, page in pages.items():
            ids[device] = page.worker
            for state in page.states:
                states.setdefault(state.name, {})[device] = state
        requests = {
            d: p.ListNames(page.states[-1].name) for d, page in pages.items() if page.has_more
        }
    return [Survey(name, ids, own) for name, own in sorted(states.items())]


def _describe(workers: Workers, surveys: Sequence[Survey]) -> dict[str, p.Contents | None]:
    """The contents of those that have a current version, or None if it has just been replaced."""
    versions = {s.name: each for s in surveys if (each := s.current) and each.by_rank}
    answers = workers.exchange(
        (each.by_rank[min(each.by_rank)], p.DescribeVersion(name, each.version.id))
        for name, each in versions.items()
    )
    raise_first(answers)
    return {
        name: answer.contents if type(answer) is p.VersionContents else None
        for name, answer in zip(versions, answers, strict=True)
    }


def _borrow(
    workers: Workers, name: str, current: CommittedVersion, contents: p.Contents
) -> dict[int, list[Dense]] | None:
    """Each rank's parts, or None if the version has been replaced meanwhile."""
    counts = Counter(rank for item in contents.items for rank in item.ranks)
    ranks = {device: rank for rank, device in current.by_rank.items() if rank in counts}
    storages = {d: [Borrowed(workers.sessions[d]) for _ in range(counts[ranks[d]])] for d in ranks}
    requests = {
        device: p.BorrowVersion(name, current.version.id, tuple(each.id for each in own))
        for device, own in storages.items()
    }
    parts: dict[int, list[Dense]] = {}
    while requests:
        for device, answer in workers.ask_each(requests).items():
            if type(answer) is p.VersionOvertaken:
                return None
            if type(answer) is p.VersionViews:
                del requests[device]
                pairs = zip(storages[device], answer.layouts, strict=True)
                parts[ranks[device]] = [Dense(device, *pair) for pair in pairs]
    for part in (part for own in parts.values() for part in own):
        part.storage.nbytes = part.layout.span()[1]
    return parts


def _assemble(
    devices: tuple[Device, ...], contents: p.Contents, parts: dict[int, list[Dense]]
) -> Tensor | dict[str, Tensor]:
    queues = {rank: iter(own) for rank, own in parts.items()}
    tensors = {}
    for key, layout, is_sharded, dim, ranks in contents.items:
        own = [next(queues[rank]) for rank in ranks]
        tensor = wrap(Sharded(devices, dim, own, layout) if is_sharded else own[0])
        if key is None:
            return tensor
        tensors[key] = tensor
    return tensors


def _damaged(name: str, current: CommittedVersion) -> Error:
    return RemoteOSError(f"get: {name!r} cannot be read on {current.damage}")


def _incomplete(
    name: str, current: CommittedVersion, contents: p.Contents, missing: list[int]
) -> Error:
    if current.damage:
        return _damaged(name, current)
    where = ", ".join(contents.addresses[rank] for rank in missing)
    return WorkerLostError(
        f"get: {name!r} is on {current.version.holders} worker(s), and this cluster lacks what was "
        f"published on {where}; connect to all of them, or if one has been restarted without its "
        "--state-dir, publish again"
    )
