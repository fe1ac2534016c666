"""Fits one session's offers and takes into the order of its commands."""

import bisect
from collections import deque
from dataclasses import replace

from teletensor_protocol import messages as m
from teletensor_protocol.codec import Packet
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.programs import RunProgram
from teletensor_protocol.schema import MalformedError
from teletensor_worker.backends.passage import Slot
from teletensor_worker.errors import InvalidError, new_failure
from teletensor_worker.executor.jobs import Job
from teletensor_worker.executor.plan import Planner
from teletensor_worker.executor.workspace import Outcome, Workspace
from teletensor_worker.services.transfers.inlet import Dial, Inlet
from teletensor_worker.services.transfers.late import LateTakes
from teletensor_worker.services.transfers.outlet import Outlet, Postponed, Send, messages_of
from teletensor_worker.services.transfers.passages import Passages

_MAX_INLETS = 256
_IDLE_INLET_SECONDS = 60.0


class SessionTransfers:
    """One session's outlet and inlets."""

    def __init__(
        self, workspace: Workspace, planner: Planner, passages: Passages, dial: Dial, send: Send
    ) -> None:
        self.outlet = Outlet(send, passages.free_slots)
        self._passages = passages
        self.has_late_takes = False
        self.open_takes = 0
        self._storages = workspace.storages
        self._planner = planner
        self._dial = dial
        self._inlets: dict[m.Source, Inlet] = {}
        self._late = LateTakes(workspace)
        self._now = 0.0
        self._waits: deque[tuple[int, float]] = deque()  # Who waits for which command, since when.
        self._passed_waits: deque[tuple[int, float]] = deque()  # Likewise.
        self._blockers: dict[int, Inlet] = {}  # What commands wait for, by their numbers.

    def expect(self, take: m.Take) -> None:
        source = take.source
        if source not in self._inlets:
            if len(self._inlets) >= _MAX_INLETS or not source.patience >= 0:
                raise MalformedError(f"at most {_MAX_INLETS} sources, none of negative patience")
            self._inlets[source] = Inlet(source, self._dial(source), self._passages.entered)
        self._inlets[source].want(take.ticket)
        self.open_takes += 1

    def admit(self, job: Job) -> Job | None:
        command, request = job.command, job.command.request
        self._blockers.pop(command.seq, None)
        if type(request) is m.Take:
            inlet = self._inlets[request.source]
            chunk = inlet.peek(request.ticket)
            if chunk is None and self._must_wait(command, inlet):
                return None
            if chunk is None or self._late.affects([request.storage]):
                return replace(job, command=command._replace(request=m.Noop()))
            return replace(job, payload=chunk)
        is_affected = self.has_late_takes and self._needs_late_takes(request)
        if is_affected and any(self._must_wait(command, each) for each in self._late.by_inlet):
            return None
        return self._admit_offer(job, request) if type(request) is m.Offer else job

    def _admit_offer(self, job: Job, request: m.Offer) -> Job | None:
        if request.by_passage:
            if free := self._passages.free_slots:
                return replace(job, payload=free[-1])
            if self.outlet.expects_a_slot and self.outlet.is_worth_waiting(request):
                return None
        if self.outlet.is_full and self.outlet.is_worth_waiting(request):
            if not self.outlet.is_stalled:
                return None
            # Reading nothing still finds out whether the storage is spoiled.
            nothing = request._replace(layout=Layout.contiguous(request.layout.dtype, (0,)))
            return replace(job, command=job.command._replace(request=nothing))
        return job

    def note_passed(self, command: m.Command) -> None:
        if type(command.request) is m.Offer:
            self.outlet.passed.add(command.request.ticket.number)
        if command.wants_reply or type(command.request) is m.Offer:
            self._passed_waits.append((command.seq, self._awaited_since(command) or self._now))

    def end_wait(self, seq: int) -> None:
        del self._passed_waits[bisect.bisect_left(self._passed_waits, (seq,))]

    def finish(self, command: m.Command, job: Job, outcome: Outcome) -> Outcome:
        request, ran, result = command.request, job.command.request, outcome.result
        if type(request) is m.Take:
            inlet = self._inlets[request.source]
            self.open_takes -= 1
            if ran is request:
                inlet.done(request.ticket)
                return outcome
            self.has_late_takes = True
            return Outcome(self._late.add(inlet, command, request))
        assert type(request) is m.Offer and isinstance(result, m.Data | m.Failure)
        if type(job.payload) is Slot and type(result) is m.Data:
            self.outlet.hold(request, job.payload)
        elif ran is request or type(result) is m.Failure:
            self.outlet.hold(request, messages_of(request.ticket.number, result, outcome.payload))
        else:
            block = self._storages.share(request.storage)
            self.outlet.hold(request, Postponed(block, request.layout))
            block.drop()
        return outcome if type(result) is m.Failure else Outcome(m.Done())

    @property
    def is_behind(self) -> bool:
        return self.has_late_takes or self.outlet.is_behind

    def catch_up(self) -> None:
        """Goes on with late takes and postponed offers. No job may be running."""
        self._late.catch_up()
        self.has_late_takes = bool(self._late.by_inlet)
        self.outlet.catch_up(self._read)

    def note_absence(self, session: bytes) -> None:
        for source, inlet in self._inlets.items():
            if source.session == session:
                inlet.note_absence()

    def tidy(self) -> None:
        """For idle moments."""
        for slot in tuple(self._passages.free_slots):
            slot.passage.give_back(slot.number)

    def receive(self) -> None:
        for inlet in self._inlets.values():
            inlet.receive()

    def tick(self, now: float, settled: int, done: int, awaited: int) -> None:
        """Somebody waits for the command numbered `awaited`, unless it is `done`."""
        self._now, waits = now, self._waits
        self._blockers = {seq: inlet for seq, inlet in self._blockers.items() if seq > settled}
        while waits and waits[0][0] <= done:
            waits.popleft()
        if awaited > (waits[-1][0] if waits else done):
            waits.append((awaited, now))
        for source, inlet in list(self._inlets.items()):
            inlet.is_held_up = any(blocker.is_away for blocker in self._blockers.values())
            inlet.tick(now)
            if inlet.idle_since is not None and now - inlet.idle_since > _IDLE_INLET_SECONDS:
                self._inlets.pop(source).close()

    def hang_up(self) -> None:
        for inlet in self._inlets.values():
            inlet.close()

    def _must_wait(self, command: m.Command, inlet: Inlet) -> bool:
        """Going on spoils what depends on the chunk. So a caller must be out of patience."""
        since = self._awaited_since(command)
        if inlet.is_away and since is not None and self._now - since >= inlet.source.patience:
            return False
        self._blockers[command.seq] = inlet
        return True

    def _awaited_since(self, command: m.Command) -> float | None:
        """For how long somebody has waited for it, or for one that is behind it."""
        passed = self._passed_waits
        first = bisect.bisect_left(passed, (command.seq,))
        waits = [passed[first]] if first < len(passed) else self._waits
        return next((since for seq, since in waits if seq >= command.seq), None)

    def _needs_late_takes(self, request: m.Request) -> bool:
        if isinstance(request, m.Call | m.ShiftedCall | RunProgram):
            return self._late.affects((*request.inputs, *request.outputs))
        named = getattr(request, "storage", None)
        return type(request) is m.Synchronize or self._late.affects([named])

    def _read(self, number: int, chunk: Postponed) -> list[Packet]:
        try:
            view = self._planner.chunk_view(chunk.layout, self._planner.transfer_bytes)
            if view.needs > chunk.block.nbytes:
                raise InvalidError("the view reaches beyond its storage")
            payload = self._planner.backend.snapshot(view.over(chunk.block.buffer))
        except (InvalidError, MemoryError) as error:
            kind: m.FailureKind = "invalid" if isinstance(error, InvalidError) else "memory"
            return messages_of(number, new_failure("offer", kind, str(error)))
        return messages_of(number, m.Data(chunk.layout.dtype), payload)
