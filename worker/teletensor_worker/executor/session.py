"""One client's place in the order of things: what it has sent, and what it is still owed."""

import bisect
import contextlib
from collections import deque
from collections.abc import Sequence

from teletensor_protocol import auth, codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, Header, Packet
from teletensor_protocol.lane import Lane
from teletensor_protocol.schema import MalformedError
from teletensor_worker.executor.express import Express
from teletensor_worker.executor.jobs import TRANSFERS, Job, Streak, Transfers
from teletensor_worker.executor.overtaking import Overtaking
from teletensor_worker.executor.workspace import Outcome, Workspace

_PROGRESS_BYTES = limits.WINDOW_BYTES // 16
_AWAITED = (m.Offer, m.SharedWrite)  # By another worker, and for its place in the window.
_LONGEST_STREAK = 256
_NEVER_IN_STREAKS = frozenset(["offer", "take", "sharedwrite", "status"])


class Session:
    """Commands run in order and once; replies are kept until acknowledged; both are bounded."""

    def __init__(
        self, key: bytes, name: str, workspace: Workspace, express: Express, transfers: Transfers
    ) -> None:
        self.key = key
        self.public_name = auth.public_name(key)
        self.name = name  # For the log, since the key is a secret.
        self.workspace = workspace
        self.express = express
        self.has_ended = False
        self.is_aside = False  # One of its commands has started, and waits while others run.
        self.route = b""
        self.lane: Lane | None = None
        self.lease = 0.0
        self.gone_since: float | None = None
        self.received = 0
        self.done = 0  # Each command up to here has run, or has been passed.
        self.outbox: deque[Packet] = deque()  # Not yet taken by the current connection.
        self.queue: deque[Job | Streak] = deque()  # The first stays here while it runs.
        self.overtaking = Overtaking(self.queue, workspace, transfers)
        self._transfers = transfers
        self._awaited = 0
        self._queued_cost = 0
        self._unannounced_cost = 0
        self._replies: deque[tuple[int, Packet]] = deque()
        self._replies_cost = 0

    def resume(self, route: bytes, welcome: Frame) -> None:
        self.route = route
        self.gone_since = None
        self.outbox = deque([welcome, *(frame for _, frame in self._replies)])

    def accept(self, messages: Sequence[m.Command | m.Ack], payload: Frame, nbytes: int) -> None:
        """Queues commands that came together, in `nbytes`, which the first one is charged for.

        A repeat, or one after a gap, is dropped without complaint.
        """
        is_full = self._queued_cost >= limits.WINDOW_BYTES
        for message in messages:
            if self._replies:
                self.acknowledge(message.ack, message.also if type(message) is m.Ack else ())
            if type(message) is not m.Command or message.seq != self.received + 1:
                continue
            if is_full:
                raise MalformedError("more commands are unacknowledged than the window allows")
            if type(request := message.request) is m.Take:
                self._transfers.expect(request)
            if message.wants_reply or type(request) in _AWAITED:
                self._awaited = message.seq
            cost, nbytes = nbytes + limits.FRAME_COST, 0
            self.queue.append(Job(self, message, payload, cost))
            self._queued_cost += cost
            self.received += 1

    def claim(self, header: Header) -> Sequence[Header]:
        """Accepts a message's commands as a streak, which the caller must run or `enqueue`.

        Returns none if the message is for `accept`.
        """
        if self._queued_cost >= limits.WINDOW_BYTES or self._transfers.open_takes:
            return ()
        seq, is_last = self.received, self._transfers.has_late_takes
        try:
            headers: Sequence[Header] = header[1] if header[0] == "batch" else (header,)
            if len(headers) > _LONGEST_STREAK:
                return ()
            for name, number, ack, wants_reply, _, request in headers:
                seq += 1
                if is_last or number != seq or name != "command" or request[0] in _NEVER_IN_STREAKS:
                    return ()
                if self._replies:
                    self.acknowledge(ack)
                is_last = wants_reply
        except (TypeError, ValueError, LookupError):
            return ()
        self.received = seq
        if is_last:
            self._awaited = seq
        return headers

    def enqueue(self, headers: Sequence[Header], nbytes: int, *, is_first: bool = False) -> None:
        streak = Streak(self, headers, nbytes + len(headers) * limits.FRAME_COST)
        self._queued_cost += streak.cost
        (self.queue.appendleft if is_first else self.queue.append)(streak)

    def dequeue(self) -> int:
        """Takes the first streak off the queue. Returns its bytes."""
        streak = self.queue.popleft()
        assert type(streak) is Streak
        self._queued_cost -= streak.cost
        return streak.cost - len(streak.headers) * limits.FRAME_COST

    def finish_streak(
        self, headers: Sequence[Header], nbytes: int, count: int, last: Outcome
    ) -> Packet | None:
        """Queues those after the first `count` again. Returns the reply, if one is wanted."""
        self.done += count
        self._unannounced_cost += nbytes + count * limits.FRAME_COST
        if count < len(headers):
            self.enqueue(headers[count:], 0, is_first=True)
        elif (wants_reply := headers[-1][3]) or self._unannounced_cost >= _PROGRESS_BYTES:
            return self._answer(self.done, wants_reply, last)
        return None

    @property
    def is_held_back(self) -> bool:
        """Whether it must run nothing until its client has taken more replies, or a build ends."""
        return self._replies_cost >= limits.WINDOW_BYTES or bool(self.outbox) or self.is_aside

    @property
    def next_request(self) -> m.Request | None:
        """Safe on any thread. None if there is none, or if it is part of a streak."""
        with contextlib.suppress(IndexError):
            if type(job := self.queue[0]) is Job:
                return job.command.request
        return None

    def acknowledge(self, ack: int, also: Sequence[int] = ()) -> None:
        if also:
            taken = set(also)
            self._replies = deque(reply for reply in self._replies if reply[0] not in taken)
            self._replies_cost = sum(len(packet) + limits.FRAME_COST for _, packet in self._replies)
        while self._replies and self._replies[0][0] <= ack:
            self._replies_cost -= len(self._replies.popleft()[1]) + limits.FRAME_COST

    def next_job(self) -> Job | Streak | None:
        """None while it waits for data or a compiler, or for replies or offers to be taken."""
        if not self.has_work or self.is_held_back:
            return None
        if (awaited := self.workspace.programs.awaited) and not awaited.done():
            return None
        if self.workspace.programs.paused:
            return self.queue[0]
        if self.overtaking.passed:
            return self.overtaking.next_job()
        job = self.queue[0]
        if type(job) is Job and (
            type(job.command.request) in TRANSFERS or self._transfers.has_late_takes
        ):
            return self.overtaking.admit(job)
        return job

    @property
    def has_work(self) -> bool:
        return bool(self.queue or self.overtaking.passed)

    @property
    def is_idle(self) -> bool:
        return self.done == self.received and not self.has_work

    @property
    def settled(self) -> int:
        """Each command up to here has run."""
        first = next(iter(self.overtaking.passed or self.queue), None)
        return first.command.seq - 1 if type(first) is Job and first.passed else self.done

    @property
    def awaited(self) -> int:
        """The last command that somebody may be waiting for, if only for room in the window."""
        return self.received if self._queued_cost >= limits.WINDOW_BYTES // 2 else self._awaited

    @property
    def is_vacant(self) -> bool:
        """Its client is gone, and has left neither bytes nor work."""
        held = self.workspace.storages.by_id.values()
        is_gone = self.gone_since is not None and self.is_idle
        return is_gone and not any(storage.nbytes for storage in list(held))

    def finish(self, ran: Job, outcome: Outcome) -> Packet | None:
        """Returns the reply, if one is wanted."""
        job = self.queue.popleft()
        assert type(job) is Job
        seq, _, wants_reply, _, request = job.command
        self._queued_cost -= job.cost
        self._unannounced_cost += job.cost
        if job.passed is None:  # Frees that were put off may run before their own command.
            self.done = seq
        elif wants_reply or type(request) is m.Offer:
            self._transfers.end_wait(seq)
        if type(request) in TRANSFERS:
            outcome = self._transfers.finish(job.command, ran, outcome)
        elif type(request) is m.SharedWrite:
            self._unannounced_cost += _PROGRESS_BYTES  # The master wants its memory back.
        return self._answer(seq, wants_reply, outcome)

    def _answer(self, seq: int, wants_reply: bool, outcome: Outcome) -> Packet | None:
        if wants_reply:
            packet = codec.encode_reply(seq, *outcome)
            if seq == self.done:
                self._replies.append((seq, packet))
            else:
                bisect.insort(self._replies, (seq, packet))
            self._replies_cost += len(packet) + limits.FRAME_COST
            self._unannounced_cost = 0
            return packet
        if self._unannounced_cost >= _PROGRESS_BYTES:
            self.announce_progress()
        return None

    def announce_progress(self) -> None:
        self._unannounced_cost = 0
        self.outbox.append(codec.encode(m.Progress(self.done)))
