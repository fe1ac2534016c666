"""Finds the version that a name stands for, and borrows its parts."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from teletensor._base.errors import Error, RemoteOSError, WorkerLostError
from teletensor._client.borrowed import Borrowed
from teletensor._core.backing import Backing
from teletensor._core.dense import Dense
from teletensor._core.dispatch import wrap
from teletensor._published.names import UnknownNameError, check_name
from teletensor._published.replicated import Replicated
from teletensor._published.survey import CommittedVersion, NameSurvey, look
from teletensor._published.workers import ScopedId, Workers, raise_first
from teletensor._sharded.backing import Sharded
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor

_Parts: TypeAlias = dict[p.Place, Dense]


class HeldVersion(NamedTuple):
    """A version, with at least one copy of each of its parts."""

    survey: NameSurvey
    committed: CommittedVersion
    contents: p.Contents
    parts: _Parts
    shortage: Error | None  # Why it lacks a copy, if it does.

    def copies(self, item: int, part: int) -> list[Dense]:
        places = (p.Place(item, part, replica) for replica in range(self.contents.replicas))
        return [self.parts[place] for place in places if place in self.parts]

    def tensor(self, devices: tuple[Device, ...], item: int) -> Tensor:
        _, layout, is_sharded, dim, ranks, _ = self.contents.items[item]
        each = [self.copies(item, part) for part in range(len(ranks))]
        wholes: list[Backing] = []
        for replica in range(max(map(len, each))):
            own = [copies[min(replica, len(copies) - 1)] for copies in each]
            wholes.append(Sharded(devices, dim, own, layout) if is_sharded else own[0])
        return wrap(Replicated(wholes) if len(wholes) > 1 else wholes[0])


def get(devices: tuple[Device, ...], name: str) -> Tensor | dict[str, Tensor]:
    check_name("get", name)
    held = hold(Workers("get", devices, all_needed=False), name)
    tensors = {}
    for at, item in enumerate(held.contents.items):
        if item.key is None:
            return held.tensor(devices, at)
        tensors[item.key] = held.tensor(devices, at)
    return tensors


def hold(workers: Workers, name: str, *, adopts: bool = False) -> HeldVersion:
    """The current version. With `adopts`, a later one that may be in effect, if it is all here."""
    earlier = None
    while True:
        # The hold keeps what we see, so that a fast writer does not overtake us for ever.
        with ScopedId(workers, name) as id:
            survey = look(workers, name, id)
            if adopts and (doubtful := survey.doubtful):
                contents = describe(workers, {name: doubtful})[name]
                if contents is None:
                    continue
                if doubtful.copies(contents):
                    if held := _borrow(workers, survey, doubtful, contents):
                        return held
                    continue
            current = survey.current
            if current is None or not current.by_rank:
                if workers.wait_for_skipped():
                    continue
                raise_first([workers.loss])
                if current is None:
                    raise UnknownNameError(f"{workers.call}: nothing is published as {name!r}")
                raise _damaged(workers, name, current)
            contents = describe(workers, {name: current})[name]
            if contents is None:
                continue
            # A worker that is here may have answered before the version got to it.
            late = {current.version.members[rank] for rank in current.missing}
            if current != earlier and not late.isdisjoint(survey.ids.values()):
                earlier = current
                continue
            if not current.copies(contents) or (survey.undecided and contents.replicas == 1):
                if workers.wait_for_skipped():
                    continue
                raise_first([workers.loss])
            if not current.copies(contents):
                raise _incomplete(workers, name, current, contents)
            if held := _borrow(workers, survey, current, contents):
                return held


def describe(
    workers: Workers, versions: dict[str, CommittedVersion]
) -> dict[str, p.Contents | None]:
    """None for those that have just been replaced, or whose worker has just been lost."""
    devices = [each.by_rank[min(each.by_rank)] for each in versions.values()]
    requests = [p.DescribeVersion(name, each.version.id) for name, each in versions.items()]
    answers = workers.exchange(zip(devices, requests, strict=True))
    raise_first(a for d, a in zip(devices, answers, strict=True) if d in workers.sessions)
    return {
        name: answer.contents if type(answer) is p.VersionContents else None
        for name, answer in zip(versions, answers, strict=True)
    }


def _borrow(
    workers: Workers, survey: NameSurvey, committed: CommittedVersion, contents: p.Contents
) -> HeldVersion | None:
    """None if the version has been replaced meanwhile."""
    name, by_rank, sessions = survey.name, committed.by_rank, workers.sessions
    places = {by_rank[r]: own for r, own in contents.places().items() if by_rank.get(r) in sessions}
    storages = {device: [Borrowed(sessions[device]) for _ in own] for device, own in places.items()}
    requests = {
        device: p.BorrowVersion(name, committed.version.id, tuple(each.id for each in own))
        for device, own in storages.items()
    }
    parts: _Parts = {}
    failures: list[Error | None] = []
    while requests:
        for device, answer in workers.try_each(requests).items():
            if type(answer) is p.VersionOvertaken:
                return None
            if type(answer) is not p.VersionPending:
                del requests[device]
            if isinstance(answer, Error):
                failures.append(answer)
            elif type(answer) is p.VersionViews:
                each = zip(places[device], storages[device], answer.layouts, strict=True)
                for place, storage, layout in each:
                    storage.nbytes = layout.span()[1]
                    parts[place] = Dense(device, storage, layout)
    if len(places) < committed.version.holders:
        failures.append(workers.loss or _incomplete(workers, name, committed, contents))
    if len({place[:2] for place in parts}) < sum(len(item.ranks) for item in contents.items):
        raise_first(failures)
    return HeldVersion(survey, committed, contents, parts, next(iter(failures), None))


def _damaged(workers: Workers, name: str, current: CommittedVersion) -> Error:
    return RemoteOSError(f"{workers.call}: {name!r} cannot be read on {current.damage}")


def _incomplete(
    workers: Workers, name: str, current: CommittedVersion, contents: p.Contents
) -> Error:
    if current.damage:
        return _damaged(workers, name, current)
    cure = "rebalance it" if current.copies(contents) else "publish again"
    return WorkerLostError(
        f"{workers.call}: {name!r} is on {current.version.holders} worker(s), and this cluster "
        f"lacks what was published on {missing_addresses(current, contents)}; connect to all of "
        f"them, or if one is gone for good or has been restarted without its --state-dir, {cure}"
    )


def missing_addresses(current: CommittedVersion, contents: p.Contents) -> str:
    return ", ".join(contents.addresses[rank] for rank in current.missing)
