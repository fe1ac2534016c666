"""What a session's queue holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from teletensor_protocol import messages as m
from teletensor_protocol.codec import Header
from teletensor_worker.executor.express import Run
from teletensor_worker.executor.workspace import Outcome, Payload

if TYPE_CHECKING:
    from teletensor_worker.executor.session import Session

TRANSFERS = (m.Offer, m.Take)


class Passed(NamedTuple):
    """What is kept of a job that has given up its place in the queue and in the window."""

    caller: int | None
    cost: int


@dataclass(slots=True)
class Job:
    """A command that has been accepted."""

    session: "Session"
    command: m.Command
    payload: Payload
    cost: int
    passed: Passed | None = None

    def run(self) -> Outcome:
        return self.session.workspace.run(self.command, self.payload)


@dataclass(slots=True)
class Streak:
    """One message's commands, which are checked as they run. Only the last has a reply."""

    session: "Session"
    headers: Sequence[Header]
    cost: int

    def run(self) -> Run:
        return self.session.express.run(self.headers, True)


class Transfers(Protocol):
    """What a session's order needs of its copies to and from other workers."""

    has_late_takes: bool
    open_takes: int  # Those that have been accepted, and have not had their turn.

    def expect(self, take: m.Take) -> None:
        """The command has been accepted."""

    def admit(self, job: Job) -> Job | None:
        """What to run for the job, or None while it waits for another worker."""

    def note_passed(self, command: m.Command) -> None:
        """Later commands may run before this one."""

    def end_wait(self, seq: int) -> None:
        """A passed offer, or a passed command with a reply, has run."""

    def finish(self, command: m.Command, job: Job, outcome: Outcome) -> Outcome:
        """Turns the outcome of what `admit` chose into that of the offer or the take."""
