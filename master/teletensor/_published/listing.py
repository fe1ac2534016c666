"""Lists what is published."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from teletensor._published.reading import describe
from teletensor._published.survey import CommittedVersion, NameSurvey, look
from teletensor._published.workers import ScopedId, Workers, raise_first
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device


@dataclass(frozen=True)
class Published:
    """What a name stands for. A tensor that was published alone has that name as its key.

    Each part should be on `replicas` workers. `copies` is the fewest that any part has in reach.
    """

    version: int
    shapes: dict[str, Shape]
    dtypes: dict[str, DType]
    metadata: dict[str, Any] = field(default_factory=dict)
    replicas: int = 1
    copies: int = 1


def published(devices: Sequence[Device]) -> dict[str, Published]:
    workers = Workers("published", devices, all_needed=False)
    surveys = [look(workers, s.name) if s.needs_mending else s for s in _survey_all(workers)]
    versions = _readable(surveys)
    tables = describe(workers, versions)
    records: dict[str, Published] = {}
    for name, current in versions.items():
        contents = tables[name]
        while contents is None:
            with ScopedId(workers, name) as id:
                if not (again := _readable([look(workers, name, id)])):
                    break
                current, contents = again[name], describe(workers, again)[name]
        if contents is not None:
            records[name] = _record(name, current, contents)
    return records


def _readable(surveys: Sequence[NameSurvey]) -> dict[str, CommittedVersion]:
    return {each.name: current for each in surveys if (current := each.current) and current.by_rank}


def _record(name: str, current: CommittedVersion, contents: p.Contents) -> Published:
    layouts = {name if key is None else key: layout for key, layout, *_ in contents.items}
    return Published(
        current.version.number,
        {key: layout.shape for key, layout in layouts.items()},
        {key: layout.dtype for key, layout in layouts.items()},
        json.loads(contents.metadata or "{}"),
        contents.replicas,
        current.copies(contents, readable=True),
    )


def _survey_all(workers: Workers) -> list[NameSurvey]:
    ids: dict[Device, bytes] = {}
    states: dict[str, dict[Device, p.NameState]] = {}
    pages: dict[Device, p.NameList] = workers.ask_all(p.ListNames(""))
    while pages:
        for device, page in pages.items():
            ids[device] = page.worker
            for state in page.states:
                states.setdefault(state.name, {})[device] = state
        answers = workers.try_each(
            {d: p.ListNames(page.states[-1].name) for d, page in pages.items() if page.has_more}
        )
        raise_first(answer for device, answer in answers.items() if device in workers.sessions)
        pages = {device: page for device, page in answers.items() if type(page) is p.NameList}
    return [NameSurvey(name, ids, own) for name, own in sorted(states.items())]
