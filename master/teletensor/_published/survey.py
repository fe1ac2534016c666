"""What the workers say of one name, and what follows from it.

- A version takes effect when the last of its members commits it. The members are the workers that
  hold its data, and those that had any earlier version. The newest in effect is the current one.
- Only then is it settled, which is what makes a worker forget the earlier ones.
- To unpublish is to publish a version that has no data.
- A publisher may vanish at any point, so whoever looks at a name finishes or clears up after it.

The workers do not answer at the same instant. A commitment that one shows is a fact, but its
absence may be out of date, unless it was asked for after the fact that it is compared with.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from teletensor._base.errors import Error, WorkerLostError
from teletensor._published.workers import Workers, raise_first
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device

_SETTLING_SECONDS = 1.0


@dataclass
class CommittedVersion:
    """One version, and the workers that have committed it."""

    version: p.Version
    commitments: dict[Device, p.Commitment]

    @property
    def by_rank(self) -> dict[int, Device]:
        return {each.rank: device for device, each in self.commitments.items() if not each.damage}

    @property
    def missing(self) -> list[int]:
        """The ranks of the holders that have not shown it."""
        return sorted(set(range(self.version.holders)) - set(self.by_rank))

    def copies(self, contents: p.Contents, *, readable: bool = False) -> int:
        """The fewest that any part has. With `readable`, those known to be damaged do not count."""
        here = {
            rank
            for rank, device in self.by_rank.items()
            if not (readable and self.commitments[device].is_unreadable)
        }
        return min((len(here.intersection(ranks)) for ranks in contents.owners()), default=0)

    @property
    def is_complete(self) -> bool:
        return 0 < len(self.version.members) == len(self.by_rank)

    @property
    def is_in_effect(self) -> bool:
        return self.is_complete or any(each.is_settled for each in self.commitments.values())

    @property
    def damage(self) -> str:
        found = (f"{d.address}: {c.damage}" for d, c in self.commitments.items() if c.damage)
        return next(found, "")

    @property
    def unpublishes(self) -> bool:
        return bool(self.by_rank) and not self.version.holders


@dataclass
class NameSurvey:
    name: str
    ids: dict[Device, bytes]
    states: dict[Device, p.NameState]

    @classmethod
    def of(cls, name: str, answers: Mapping[Device, p.NameList]) -> Self:
        ids = {device: answer.worker for device, answer in answers.items()}
        return cls(name, ids, {device: answer.states[0] for device, answer in answers.items()})

    @property
    def highest(self) -> int:
        return max(state.highest for state in self.states.values())

    @property
    def versions(self) -> list[CommittedVersion]:
        """The newest first. Ids start with the time, for publishers who shared no worker."""
        by_id: dict[bytes, CommittedVersion] = {}
        for device, state in self.states.items():
            for each in state.commitments:
                committed = by_id.setdefault(each.version.id, CommittedVersion(each.version, {}))
                committed.commitments[device] = each
                if not each.damage:
                    committed.version = each.version
        return sorted(by_id.values(), key=lambda each: each.version[:2], reverse=True)

    @property
    def newest(self) -> CommittedVersion | None:
        """In effect, or damaged: an older version must not stand in for one that may have been."""
        return next((each for each in self.versions if each.is_in_effect or each.damage), None)

    @property
    def current(self) -> CommittedVersion | None:
        newest = self.newest
        return None if newest is None or newest.unpublishes else newest

    @property
    def undecided(self) -> list[CommittedVersion]:
        versions, newest = self.versions, self.newest
        return versions[: versions.index(newest)] if newest else versions

    @property
    def doubtful(self) -> CommittedVersion | None:
        """The newest that every member here has committed. Only those elsewhere know the rest."""
        for each in self.undecided:
            here = (device for device, id in self.ids.items() if id in each.version.members)
            if all(device in each.commitments for device in here):
                return each
        return None

    @property
    def superseded(self) -> list[CommittedVersion]:
        """What a publisher who lacked some workers has replaced, and left on them. Oldest first.

        A version none of whose members has a later one was published apart, and is kept.
        """
        found: list[CommittedVersion] = []
        later: set[bytes] = set()
        for each in self.versions:
            if later.intersection(each.version.members):
                found.insert(0, each)
            if each.is_in_effect:
                later.update(self.ids[device] for device in each.commitments)
        return found

    @property
    def needs_mending(self) -> bool:
        return bool(self.undecided or self.superseded or self.unfinished)

    def reaches(self, version: p.Version) -> bool:
        """Whether all of its members are here. A state dir that is moved changes its id."""
        return set(version.members) <= set(self.ids.values()) or any(
            each.version == version and each.is_complete for each in self.versions
        )

    def is_dead(self, version: p.Version) -> bool:
        """Whether a member never will commit it. Another must have done so before this survey."""
        return any(
            self.ids[device] in version.members
            and not (state.is_claimed and state.highest == version.number)
            and all(each.version.id != version.id for each in state.commitments)
            for device, state in self.states.items()
        )

    @property
    def unfinished(self) -> CommittedVersion | None:
        """The newest version, if its publisher has not got to the end of `finish`."""
        newest = self.newest
        if newest is None or newest.damage:
            return None
        is_tidy = all(
            each.is_settled and self.states[device].commitments[0] == each
            for device, each in newest.commitments.items()
        )
        return None if is_tidy and not self._is_spent(newest.version) else newest

    def _is_spent(self, version: p.Version) -> bool:
        """Whether it only unpublishes, and no worker is left whose old version it must hide."""
        return not version.holders and version.sweeps and self.reaches(version)

    def finish(self, workers: Workers, version: p.Version) -> None:
        """For a version that is in effect."""
        answers = workers.try_each(
            dict.fromkeys(self.states, p.SettleVersion(self.name, version.id))
        )
        raise_first(
            answer
            for device, answer in answers.items()
            if device in workers.sessions or self.ids[device] in version.members
        )
        if self._is_spent(version):
            workers.ask_each(dict.fromkeys(self.states, p.DropVersion(self.name, version.id)))


def await_certainty(workers: Workers, name: str) -> None:
    """Gives the writer of a doubtful version a moment to settle it."""
    first, deadline = look(workers, name).doubtful, time.monotonic() + _SETTLING_SECONDS
    while first and look(workers, name).doubtful == first:
        if time.monotonic() > deadline and not workers.wait_for_skipped():
            raise_first([workers.loss])
            raise WorkerLostError(
                f"{workers.call}: version {first.version.number} of {name!r} may be in effect, and "
                "only a worker that this cluster lacks can tell; connect to all of the name's "
                "workers, or rebalance it without that one"
            )
        time.sleep(_SETTLING_SECONDS / 50)


def look(workers: Workers, name: str, hold: bytes = b"") -> NameSurvey:
    """Mends what it can. A worker that cannot be mended is no reason to fail."""

    def ask() -> NameSurvey:
        request = p.HoldName(name, hold) if hold else p.LookUpName(name)
        return NameSurvey.of(name, workers.ask_all(request))

    def drop(versions: list[CommittedVersion]) -> None:
        workers.exchange(
            (device, p.DropVersion(name, each.version.id))
            for each in versions
            for device in each.commitments
        )

    survey = ask()
    if doubtful := {each.version.id for each in survey.undecided}:
        survey = ask()
        dead = [
            each
            for each in survey.undecided
            if each.version.id in doubtful and survey.is_dead(each.version)
        ]
        if dead:
            drop(dead)
            survey = ask()
    if unfinished := survey.unfinished:
        with contextlib.suppress(Error):
            survey.finish(workers, unfinished.version)
    drop(survey.superseded)
    return survey
