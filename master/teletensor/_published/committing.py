"""How any new version comes into effect: stage, claim, commit, settle.

A claim of a number, on every worker, shuts out all lower numbers and shows what is there. So of two
writers, either one sees the other's version in effect, or one fails to commit and starts again.
Nobody waits for a claim to end, and so a writer that has vanished holds up no one.
"""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from teletensor._base.errors import Error, RemoteError, VersionConflict, WorkerLostError
from teletensor._published.survey import NameSurvey, look
from teletensor._published.workers import Answer, ScopedId, Workers, raise_first
from teletensor_protocol import messages as m
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device

_FIRST_PAUSE_SECONDS = 0.002
_DOUBLINGS = 9
_jitter = random.SystemRandom()  # Programs that race may all have seeded `random` alike.


class Draft(NamedTuple):
    """A version that is yet to be staged."""

    contents: p.Contents
    holders: Sequence[Device]  # In order of rank.
    stage: Callable[[Device, bytes], p.Request]  # For a holder, given the version's id.
    # Whether it may replace what a survey shows. It may also raise.
    fits: Callable[[NameSurvey], bool]


def attempts() -> Iterator[int]:
    """Pauses between them, for longer each time."""
    for attempt in itertools.count():
        yield attempt
        time.sleep(_jitter.uniform(0, _FIRST_PAUSE_SECONDS * 2 ** min(attempt, _DOUBLINGS)))


def check_version(workers: Workers, name: str, number: int, wanted: int | None) -> None:
    """A name that is not published counts as version 0."""
    if wanted is not None and number != wanted:
        state = f"is at version {number}" if number else "is not published"
        raise VersionConflict(f"{workers.call}: {name!r} {state}, and if_version is {wanted}")


def bring_in(workers: Workers, survey: NameSurvey, draft: Draft) -> int | None:
    """Returns the version's number once it is in effect, or None if another writer got ahead."""
    with ScopedId(workers, survey.name) as id:
        if not _stage(workers, survey.name, id, draft):
            return None
        claimed = _claim(workers, survey, id, draft)
        if claimed is None:
            return None
        number, survey = claimed
        version = _commit(workers, survey, number, id, draft)
        if version is None:
            return None
        try:
            survey.finish(workers, version)
        except Error as error:
            raise _unknown(workers, survey.name, number, error) from None
        return number


def _stage(workers: Workers, name: str, id: bytes, draft: Draft) -> bool:
    requests = {device: draft.stage(device, id) for device in draft.holders}
    while requests:
        answers = workers.ask_each(requests)
        if any(type(answer) is p.VersionOvertaken for answer in answers.values()):
            return False
        requests = {
            d: p.StoreVersion(name, id) for d, a in answers.items() if type(a) is not m.Done
        }
    return True


def _claim(
    workers: Workers, survey: NameSurvey, id: bytes, draft: Draft
) -> tuple[int, NameSurvey] | None:
    name = survey.name
    for attempt in attempts():
        if attempt and not draft.fits(survey := look(workers, name)):
            break
        number = survey.highest + 1
        answers = workers.ask_all(p.ClaimName(name, id, number))
        if not answers.keys() >= set(draft.holders):
            raise_first([workers.loss])
        if all(type(answer) is p.NameList for answer in answers.values()):
            survey = NameSurvey.of(name, answers)
            return (number, survey) if draft.fits(survey) else None
    return None


def _commit(
    workers: Workers, survey: NameSurvey, number: int, id: bytes, draft: Draft
) -> p.Version | None:
    name, holders = survey.name, draft.holders
    earlier = [device for device, state in survey.states.items() if state.commitments]
    members = list(dict.fromkeys([*holders, *earlier]))
    sweeps = all(
        not each.by_rank or (each.version.sweeps and survey.reaches(each.version))
        for each in survey.versions
    )
    version = p.Version(number, id, tuple(survey.ids[d] for d in members), len(holders), sweeps)
    requests = {d: p.CommitVersion(name, version, r, draft.contents) for r, d in enumerate(members)}
    answers = workers.try_each(requests)
    is_refused = any(isinstance(a, p.VersionOvertaken | RemoteError) for a in answers.values())
    if is_refused:
        workers.tell_all(p.DropVersion(name, id))
    _raise_if_lost(
        workers, name, number, answers
    )  # A worker that is only out of reach may have it.
    if is_refused:
        # Until every copy is gone, a rebalance that lacks the refuser would take it for good.
        took = [device for device, answer in answers.items() if type(answer) is m.Done]
        dropped = workers.try_each(dict.fromkeys(took, p.LookUpName(name)))
        _raise_if_lost(workers, name, number, dropped)
    raise_first(answers.values())
    return None if is_refused else version


def _raise_if_lost(
    workers: Workers, name: str, number: int, answers: Mapping[Device, Answer]
) -> None:
    for answer in answers.values():
        if isinstance(answer, WorkerLostError):
            raise _unknown(workers, name, number, answer) from None


def _unknown(workers: Workers, name: str, number: int, cause: Error) -> Error:
    return type(cause)(
        f"{workers.call}: the outcome is unknown, since during the commit {cause}. Version "
        f"{number} of {name!r} takes full effect or none, and a retry with if_version applies it "
        "at most once"
    )
