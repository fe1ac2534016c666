"""Publishing and unpublishing: stage, claim, commit, settle.

A claim of a number, on every worker, shuts out all lower numbers and shows what is there. So of two
publishers, either one sees the other's version in effect, or one fails to commit and starts again.
Nobody waits for a claim to end, and so a publisher that has vanished holds up no one.
"""

from __future__ import annotations

import itertools
import random
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from teletensor._base.errors import RemoteError
from teletensor._core.dense import Dense
from teletensor._core.tensor import Tensor
from teletensor._published.names import NameTakenError, UnknownNameError, check_name, check_text
from teletensor._published.survey import Survey, look
from teletensor._published.workers import Workers, raise_first
from teletensor._sharded.backing import Sharded
from teletensor_protocol import codec, limits
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device

_Parts: TypeAlias = "dict[Device, list[p.Part]]"  # In order of rank.

_FIRST_PAUSE_SECONDS = 0.002
_DOUBLINGS = 9
_jitter = random.SystemRandom()  # Programs that race may all have seeded `random` alike.


def publish(devices: Sequence[Device], name: str, value: object, overwrite: bool) -> None:
    check_name("publish", name)
    tensors = _by_key(value)
    workers = Workers("publish", devices)
    contents, parts = _tabulate(workers, tensors)

    def check(survey: Survey) -> None:
        if not overwrite and survey.current:
            raise NameTakenError(f"publish: {name!r} exists; pass overwrite=True to replace it")

    _replace(workers, name, contents, parts, check)


def unpublish(devices: Sequence[Device], name: str) -> None:
    check_name("unpublish", name)

    def check(survey: Survey) -> None:
        # What is left of a version that nobody can get must be removable too.
        left = [each for each in survey.versions if each not in survey.superseded]
        if all(each.unpublishes for each in left):
            raise UnknownNameError(f"unpublish: nothing is published as {name!r}")

    _replace(Workers("unpublish", devices), name, p.Contents((), ()), {}, check)


def _by_key(value: object) -> dict[str | None, Tensor]:
    if isinstance(value, Mapping):
        if not value:
            raise ValueError("publish: the dict is empty")
        for key in value:
            check_text("publish", "a key", key)
    tensors: dict[str | None, Any] = dict(value) if isinstance(value, Mapping) else {None: value}
    for key, tensor in tensors.items():
        which = "" if key is None else f" (under {key!r})"
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"publish: expected a Tensor or a dict of them, not {type(tensor).__name__}{which}"
            )
        if tensor.is_sparse:
            raise TypeError(
                f"publish: a sparse tensor cannot be published{which}; publish a dict of its "
                "indices() and values()"
            )
    return tensors


def _tabulate(workers: Workers, tensors: Mapping[str | None, Tensor]) -> tuple[p.Contents, _Parts]:
    parts: _Parts = {}
    ranks: dict[Device, int] = {}
    items = []
    for key, tensor in tensors.items():
        data, own = tensor._data, []
        for part in data.parts:
            assert isinstance(part, Dense)
            if part.device not in workers.sessions:
                raise ValueError(
                    f"publish: {part.device} is of another cluster; move its tensor with .to()"
                )
            part.storage.session.raise_if_lost()
            parts.setdefault(part.device, []).append(p.Part(part.storage.id, part.layout))
            own.append(ranks.setdefault(part.device, len(ranks)))
        items.append(p.Item(key, data.layout, isinstance(data, Sharded), data.sharded_dim, (*own,)))
    contents = p.Contents(tuple(items), tuple(device.address for device in parts))
    size = max(len(codec.pack(table)) for table in (contents, *parts.values()))
    if size > p.MAX_TABLE_BYTES:
        raise ValueError(
            f"publish: the keys and shapes of {len(items)} tensors take "
            f"{limits.format_size(size)}, and {limits.format_size(p.MAX_TABLE_BYTES)} is the most "
            "for one name"
        )
    return contents, parts


def _replace(
    workers: Workers,
    name: str,
    contents: p.Contents,
    parts: _Parts,
    check: Callable[[Survey], None],
) -> None:
    """`check` raises if the name, as it stands, must not be replaced."""
    for _ in _attempts():
        survey = look(workers, name)
        check(survey)
        id = time.time_ns().to_bytes(8, "big") + secrets.token_bytes(p.ID_BYTES - 8)
        version = None
        try:
            _stage(workers, name, id, parts)
            number, survey = _claim(workers, survey, id, check)
            version = _commit(workers, survey, number, id, contents, list(parts))
        finally:
            if version is None:
                workers.tell_all(p.WithdrawVersion(name, id))
        if version:
            survey.finish(workers, version)
            return


def _attempts() -> Iterator[None]:
    for attempt in itertools.count():
        yield
        time.sleep(_jitter.uniform(0, _FIRST_PAUSE_SECONDS * 2 ** min(attempt, _DOUBLINGS)))


def _stage(workers: Workers, name: str, id: bytes, parts: _Parts) -> None:
    requests: dict[Device, p.Request] = {
        device: p.StageVersion(name, id, tuple(own)) for device, own in parts.items()
    }
    while requests:
        answers = workers.ask_each(requests).items()
        requests = {d: p.StoreVersion(name, id) for d, a in answers if type(a) is p.VersionPending}


def _claim(
    workers: Workers, survey: Survey, id: bytes, check: Callable[[Survey], None]
) -> tuple[int, Survey]:
    attempts, name = _attempts(), survey.name
    next(attempts)
    while True:
        number = survey.highest + 1
        answers = workers.ask_all(p.ClaimName(name, id, number))
        if all(type(answer) is p.NameList for answer in answers.values()):
            survey = Survey.of(name, answers)
            check(survey)
            return number, survey
        next(attempts)
        survey = look(workers, name)
        check(survey)


def _commit(
    workers: Workers,
    survey: Survey,
    number: int,
    id: bytes,
    contents: p.Contents,
    holders: list[Device],
) -> p.Version | None:
    """Returns the version once it is in effect, or None if another publisher got ahead."""
    earlier = [device for device, state in survey.states.items() if state.commitments]
    members = list(dict.fromkeys([*holders, *earlier]))
    sweeps = all(
        not each.by_rank or (each.version.sweeps and survey.reaches(each.version))
        for each in survey.versions
    )
    version = p.Version(number, id, tuple(survey.ids[d] for d in members), len(holders), sweeps)
    requests = {
        d: p.CommitVersion(survey.name, version, r, contents) for r, d in enumerate(members)
    }
    answers = workers.try_each(requests).values()
    is_refused = any(isinstance(answer, p.VersionOvertaken | RemoteError) for answer in answers)
    if is_refused:  # A worker that is only out of reach may have committed it.
        workers.tell_all(p.DropVersion(survey.name, id))
    raise_first(answers)
    return None if is_refused else version
