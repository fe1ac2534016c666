"""One client's place in the order of things: what it has sent, and what it is still owed."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from teletensor_protocol import auth, codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame
from teletensor_protocol.schema import MalformedError
from teletensor_worker.errors import new_failure
from teletensor_worker.transfer import Inlet, Line, Outlet
from teletensor_worker.workspace import Outcome, Workspace

_PROGRESS_BYTES = limits.WINDOW_BYTES // 16
_MAX_INLETS = 256
_IDLE_INLET_SECONDS = 60.0


class Queued(NamedTuple):
    command: m.Command
    payload: Frame | m.Failure
    cost: int


class Session:
    """Commands run in order and once; replies are kept until acknowledged; both are bounded."""

    def __init__(
        self, key: bytes, name: str, workspace: Workspace, dial: Callable[[m.Source], Line | None]
    ) -> None:
        self.key = key
        self.public_name = auth.public_name(key)
        self.name = name  # For the log, since the key is a secret.
        self.workspace = workspace
        self._allocator = workspace.storages.allocator
        self.route = b""
        self.lease = 0.0
        self.gone_since: float | None = None
        self.received = 0
        self.done = 0
        self.outbox: deque[Frame] = deque()  # Not yet taken by the current connection.
        self.queue: deque[Queued] = deque()  # The first stays here while it runs.
        self.outlet = Outlet()
        self.inlets: dict[m.Source, Inlet] = {}
        self._dial = dial
        self._queued_cost = 0
        self._unannounced_cost = 0
        self._replies: deque[tuple[int, Frame]] = deque()
        self._replies_cost = 0

    def resume(self, route: bytes, welcome: Frame) -> None:
        self.route = route
        self.gone_since = None
        self.outbox = deque([welcome, *(frame for _, frame in self._replies)])

    def accept(self, command: m.Command, payload: Frame, frame_bytes: int) -> None:
        """Queues the next command. A repeat, or one after a gap, is dropped without complaint."""
        if command.seq != self.received + 1:
            return
        if self._queued_cost >= limits.WINDOW_BYTES:
            raise MalformedError("more commands are unacknowledged than the window allows")
        if type(command.request) is m.Take:
            self._inlet(command.request.source).want(command.request.ticket)
        cost = frame_bytes + limits.FRAME_COST
        self.queue.append(Queued(command, payload, cost))
        self._queued_cost += cost
        self.received = command.seq

    def acknowledge(self, ack: int) -> None:
        while self._replies and self._replies[0][0] <= ack:
            self._replies_cost -= len(self._replies.popleft()[1]) + limits.FRAME_COST

    def next_command(self) -> Queued | None:
        """None while it waits for data, or for its replies or offers to be taken."""
        if not self.queue or self._replies_cost >= limits.WINDOW_BYTES or self.outbox:
            return None
        queued = self.queue[0]
        request = queued.command.request
        if type(request) is m.Take:
            chunk = self.inlets[request.source].peek(request.ticket)
            return None if chunk is None else queued._replace(payload=chunk)
        if type(request) is m.Offer and self.outlet.cost >= limits.WINDOW_BYTES:
            return None
        return queued

    def tend_inlets(self, now: float) -> None:
        for source, inlet in list(self.inlets.items()):
            inlet.tick(now)
            if inlet.idle_since is not None and now - inlet.idle_since > _IDLE_INLET_SECONDS:
                self.inlets.pop(source).close()

    def _inlet(self, source: m.Source) -> Inlet:
        if source not in self.inlets:
            if len(self.inlets) >= _MAX_INLETS or not source.patience >= 0:
                raise MalformedError(f"at most {_MAX_INLETS} sources, none of negative patience")
            self.inlets[source] = Inlet(source, self._dial(source))
        return self.inlets[source]

    @property
    def is_vacant(self) -> bool:
        """Its client is gone, and has left neither bytes nor work."""
        return self.gone_since is not None and not self.queue and not self._allocator.client.used

    def finish(self, outcome: Outcome) -> None:
        command, _, cost = self.queue.popleft()
        self._queued_cost -= cost
        self._unannounced_cost += cost
        self.done = command.seq
        request = command.request
        if type(request) is m.Take:
            self.inlets[request.source].done(request.ticket)
        elif type(request) is m.Offer:
            self.outlet.hold(request, self._encode(m.Chunk, request.ticket.number, outcome))
            outcome = Outcome(m.Done()) if outcome.payload is not None else outcome
        if command.wants_reply:
            frame = self._encode(m.Reply, command.seq, outcome)
            self._replies.append((command.seq, frame))
            self._replies_cost += len(frame) + limits.FRAME_COST
            self._unannounced_cost = 0
            self.outbox.append(frame)
        elif self._unannounced_cost >= _PROGRESS_BYTES:
            self.announce_progress()

    def announce_progress(self) -> None:
        self._unannounced_cost = 0
        self.outbox.append(codec.encode(m.Progress(self.done)))

    def _encode(
        self, answer: Callable[..., m.Reply | m.Chunk], number: int, outcome: Outcome
    ) -> Frame:
        try:
            return codec.encode(answer(number, outcome.result), outcome.payload)
        except MemoryError as error:
            failure = new_failure("read", "memory", str(self._allocator.explain(error)))
            return codec.encode(answer(number, failure))
