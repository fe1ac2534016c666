"""Lets a client's other threads go on while one of its commands waits for another worker.

That command is *passed*: it leaves the queue, and a noop takes its place, so that the window moves
on. So are the later commands of its caller, and any that clash with a passed one. They all return
to the front of the queue, in order, once the wait is over.

Results are those of the order of sending. Each caller's commands also keep their own order, or a
loop would run ahead of its frees and take more memory than it was written for.
"""

from collections import deque
from dataclasses import replace

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.messages import programs
from teletensor_protocol.schema import MalformedError, tag
from teletensor_worker.executor.footprint import CATALOG, Footprint, footprint
from teletensor_worker.executor.jobs import Job, Passed, Streak, Transfers
from teletensor_worker.executor.workspace import Workspace

# Other callers build on these, and they take no memory that counts.
_OF_NO_CALLER = (m.Caller, m.Dismiss, programs.DefineProgram, programs.ExtendProgram)


class Overtaking:
    def __init__(
        self, queue: deque[Job | Streak], workspace: Workspace, transfers: Transfers
    ) -> None:
        self.passed: list[Job] = []
        self._queue = queue
        self._workspace = workspace
        self._transfers = transfers
        self._waiting: list[Job] = []  # The passed ones that wait for a worker themselves.
        self._callers: set[int | None] = set()
        self._footprint = Footprint(set(), set())
        self._cost = 0
        # The first job, if it was waiting: when last tried, at the last tick, and for long enough.
        self._stuck: Job | None = None
        self._stuck_at_tick: Job | None = None
        self._overdue: Job | None = None

    def tick(self) -> None:
        """Most waits are short, and the queue is quickest left alone."""
        if not self._queue or self._queue[0] is not self._stuck:
            self._stuck = self._overdue = None
        job = self._stuck
        if job and job is self._stuck_at_tick and self._has_other_callers(job):
            self._overdue = job
        self._stuck_at_tick = job

    def admit(self, job: Job) -> Job | None:
        """What to run for the first job, which may have to wait for another worker."""
        admitted = self._transfers.admit(job)
        if admitted is None and job is self._overdue and (admitted := self._pass(job)):
            self._waiting.append(self.passed[-1])
        self._stuck = None if admitted else job
        return admitted

    def next_job(self) -> Job | Streak | None:
        """For as long as any are passed."""
        if any(map(self._transfers.admit, self._waiting)):
            self._restore()
        if not self._queue or not (job := self._first_job()):
            return None
        request = job.command.request
        if self._must_follow(job):
            return None if type(request) is m.Dismiss else self._pass(job)
        if any(map(self._is_in_use, job.command.freed)):
            if self._cost >= limits.WINDOW_BYTES:
                return None
            job = self._queue[0] = self._put_off_frees(job)
        return self.admit(job)

    def _first_job(self) -> Job | None:
        """Takes a streak apart. One that is malformed must wait, and ends the session then."""
        first = self._queue[0]
        if isinstance(first, Job):
            return first
        try:
            commands = [codec.parse_command(header) for header in first.headers]
        except MalformedError:
            return None
        jobs = [Job(first.session, command, b"", limits.FRAME_COST) for command in commands]
        jobs[0].cost += first.cost - len(jobs) * limits.FRAME_COST
        self._queue.popleft()
        self._queue.extendleft(reversed(jobs))
        return jobs[0]

    def _caller(self, job: Job) -> int | None:
        return job.passed.caller if job.passed else self._workspace.caller

    def _has_other_callers(self, first: Job) -> bool:
        caller = self._caller(first)
        for job in self._queue:
            if isinstance(job, Streak):
                if any(request[0] == tag(m.Caller) for *_, request in job.headers):
                    return True
            elif type(job.command.request) is m.Caller or self._caller(job) not in (caller, None):
                return True
        return False

    def _must_follow(self, job: Job) -> bool:
        request, workspace = job.command.request, self._workspace
        if type(request) is m.Synchronize:
            return bool(self.passed)
        if type(request) is m.Dismiss:  # It is never passed: it would clear what stalls meanwhile.
            return any(map(self._is_in_use, workspace.storages.stalled_by(request.origin)))
        if type(request) is m.Noop and not job.command.wants_reply:
            return False
        if not isinstance(request, _OF_NO_CALLER) and self._caller(job) in self._callers:
            return True
        return footprint(request, workspace.programs).clashes_with(self._footprint)

    def _is_in_use(self, number: int) -> bool:
        reads, writes = self._footprint
        storage = self._workspace.storages.by_id.get(number)
        may_withdraw_a_version = storage is not None and storage.loan is not None
        return number in reads or number in writes or (may_withdraw_a_version and CATALOG in reads)

    def _put_off_frees(self, job: Job) -> Job:
        """Returns the job with only those frees that no passed command stands in the way of."""
        seq, ack, _, freed, _ = job.command
        if late := tuple(filter(self._is_in_use, freed)):
            cost = limits.FRAME_COST + 8 * len(late)
            noop = m.Command(seq, ack, False, late, m.Noop())
            self.passed.append(Job(job.session, noop, b"", 0, Passed(None, cost)))
            self._footprint.writes.update(late)
            self._cost += cost
        early = tuple(set(freed).difference(late))
        return replace(job, command=job.command._replace(freed=early))

    def _pass(self, job: Job) -> Job | None:
        """Returns the noop in its place, or None if there is no room for more."""
        if self._cost >= limits.WINDOW_BYTES:
            return None
        job = self._put_off_frees(job)
        command, payload, passed = job.command, job.payload, job.passed
        if passed is None:
            shared = self._workspace.copy_shared(command.request)
            payload, passed = shared or payload, Passed(self._caller(job), job.cost + len(shared))
            self._transfers.note_passed(command)
        self.passed.append(Job(job.session, command._replace(freed=()), payload, 0, passed))
        self._callers.add(passed.caller)
        self._footprint.add(footprint(command.request, self._workspace.programs))
        self._cost += passed.cost
        noop = command._replace(wants_reply=False, request=m.Noop())
        self._queue[0] = stand_in = Job(job.session, noop, b"", job.cost, job.passed)
        return stand_in

    def _restore(self) -> None:
        self._queue.extendleft(reversed(self.passed))
        for kept in (self.passed, self._waiting, self._callers, *self._footprint):
            kept.clear()
        self._cost = 0
