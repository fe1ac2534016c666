"""What the master remembers of its state on one worker. No sockets and no locks.

KeyboardInterrupt can arrive between any two lines. So every change here takes effect in one step,
or may be repeated: a command exists once it is in the log, and its number comes from the log.
"""

import copy
import itertools
import secrets
import weakref
from collections import deque
from typing import NamedTuple

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, HostArray


class _Entry(NamedTuple):
    seq: int
    frame: Frame
    total_cost: int  # Of all commands up to this one.


class Pending:
    """A reply on its way."""

    __slots__ = ("answer", "since")

    def __init__(self, since: float) -> None:
        self.since = since  # The timeout counts from here, so that waits for many workers overlap.
        self.answer: tuple[m.Result, Frame] | None = None


class _Watch(weakref.ref["Storage"]):
    __slots__ = ("id",)
    id: int


class Storage:
    """Bytes on a worker. They are freed after this object has been collected."""

    __slots__ = ("__weakref__", "capacity", "id", "nbytes", "session")

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.nbytes = 0  # What views may reach.
        self.capacity = 0  # What the worker has reserved, and zeroed past `nbytes`.
        self.id = next(session.ids)
        # The callback is a C function, so it can neither take a lock nor swallow a Ctrl-C.
        watch = _Watch(self, session.collected.append)
        watch.id = self.id
        session.watches[self.id] = watch


class Session:
    """All of it is lost together, when the worker restarts or the lease runs out."""

    def __init__(self) -> None:
        self.key = secrets.token_bytes(limits.SECRET_BYTES)
        self.incarnation: bytes | None = None  # The worker's, once it has welcomed us.
        self.lost: Exception | None = None
        self.told = False  # `lost` has been raised.
        self.ids = itertools.count(1)
        self.watches: dict[int, _Watch] = {}
        self.collected: list[_Watch] = []
        self.pending: dict[int, Pending] = {}  # By seq, in order.
        self.unacknowledged_cost = 0  # Of the replies since we last sent an ack.
        # The last command known to have run, then all that may have to be sent again.
        self._log = deque([_Entry(0, b"", 0)])

    @property
    def cost_in_flight(self) -> int:
        return self._log[-1].total_cost - self._log[0].total_cost

    def take_ack(self) -> int:
        """The number up to which we have every reply. The caller must send it."""
        self.unacknowledged_cost = 0
        return next(iter(self.pending)) - 1 if self.pending else self._log[-1].seq

    def append(self, request: m.Request, payload: HostArray | None, reply: Pending | None) -> Frame:
        """Numbers and logs a command, which also frees what has been collected."""
        last = self._log[-1]
        seq = last.seq + 1
        dead = self.collected[: limits.MAX_LIST_LENGTH]
        # A watch has no id if Ctrl-C cut its making short. Freeing an unknown id does nothing.
        freed = tuple([getattr(watch, "id", 0) for watch in dead]) if dead else ()
        command = m.Command(seq, self.take_ack(), reply is not None, freed, request)
        frame = codec.encode(command, payload)
        if reply is not None:
            self.pending[seq] = reply
        self._log.append(_Entry(seq, frame, last.total_cost + len(frame) + limits.FRAME_COST))
        if dead:
            for number in freed:
                self.watches.pop(number, None)
            del self.collected[: len(dead)]
        return frame

    def repair(self) -> None:
        """Forgets a reply to a command that an interrupted `append` never logged."""
        self.pending.pop(self._log[-1].seq + 1, None)

    def frames_after(self, seq: int) -> list[Frame]:
        return [entry.frame for entry in self._log if entry.seq > seq]

    def note_done(self, done: int) -> None:
        while self._log[0].seq < done and len(self._log) > 1:
            self._log.popleft()
        self._log[0] = self._log[0]._replace(frame=b"")

    def note_reply(self, reply: m.Reply, payload: Frame) -> None:
        self.unacknowledged_cost += len(payload) + 2 * limits.FRAME_COST
        if pending := self.pending.get(reply.seq):
            pending.answer = reply.result, payload
            del self.pending[reply.seq]
        self.note_done(reply.seq)

    def raise_if_lost(self) -> None:
        if self.lost:
            self.told = True
            raise copy.copy(self.lost)

    def lose(self, error: Exception) -> None:
        self.lost = self.lost or error
        self.note_done(self._log[-1].seq)
        self.watches.clear()
