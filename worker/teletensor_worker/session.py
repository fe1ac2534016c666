"""One client's place in the order of things: what it has sent, and what it is still owed."""

from collections import deque
from typing import NamedTuple

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame
from teletensor_protocol.schema import MalformedError
from teletensor_worker.memory import Allocator
from teletensor_worker.plan import Planner
from teletensor_worker.workspace import Outcome, Workspace

_PROGRESS_BYTES = limits.WINDOW_BYTES // 16


class Queued(NamedTuple):
    command: m.Command
    payload: Frame
    cost: int


class Session:
    """Commands run in order and once; replies are kept until acknowledged; both are bounded."""

    def __init__(self, key: bytes, name: str, planner: Planner, allocator: Allocator) -> None:
        self.key = key
        self.name = name  # For the log, since the key is a secret.
        self.workspace = Workspace(planner, allocator)
        self._allocator = allocator
        self.route = b""
        self.lease = 0.0
        self.gone_since: float | None = None
        self.received = 0
        self.done = 0
        self.outbox: deque[Frame] = deque()  # Not yet taken by the current connection.
        self.queue: deque[Queued] = deque()  # The first stays here while it runs.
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
        cost = frame_bytes + limits.FRAME_COST
        self.queue.append(Queued(command, payload, cost))
        self._queued_cost += cost
        self.received = command.seq

    def acknowledge(self, ack: int) -> None:
        while self._replies and self._replies[0][0] <= ack:
            self._replies_cost -= len(self._replies.popleft()[1]) + limits.FRAME_COST

    @property
    def runnable(self) -> bool:
        """A client that does not take its replies is parked, and holds up nobody else."""
        return bool(self.queue) and self._replies_cost < limits.WINDOW_BYTES and not self.outbox

    @property
    def is_vacant(self) -> bool:
        """Its client is gone, and has left neither bytes nor work."""
        return self.gone_since is not None and not self.queue and not self._allocator.client.used

    def finish(self, outcome: Outcome) -> None:
        command, _, cost = self.queue.popleft()
        self._queued_cost -= cost
        self._unannounced_cost += cost
        self.done = command.seq
        if command.wants_reply:
            frame = self._encode_reply(command.seq, outcome)
            self._replies.append((command.seq, frame))
            self._replies_cost += len(frame) + limits.FRAME_COST
            self._unannounced_cost = 0
            self.outbox.append(frame)
        elif self._unannounced_cost >= _PROGRESS_BYTES:
            self.announce_progress()

    def announce_progress(self) -> None:
        self._unannounced_cost = 0
        self.outbox.append(codec.encode(m.Progress(self.done)))

    def _encode_reply(self, seq: int, outcome: Outcome) -> Frame:
        try:
            return codec.encode(m.Reply(seq, outcome.result), outcome.payload)
        except MemoryError as error:
            failure = m.Failure(seq, 0, "read", "memory", str(self._allocator.explain(error)))
            return codec.encode(m.Reply(seq, failure))
