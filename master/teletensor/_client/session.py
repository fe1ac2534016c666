"""What the master remembers of its state on one worker. No sockets and no locks.

KeyboardInterrupt can arrive between any two lines. So every change here takes effect in one step,
or may be repeated: a command exists once it is in the log, and its number comes from the log.
"""

import copy
import itertools
import secrets
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from teletensor._client.shared import SharedMemory, Slot
from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, Packet

# What a command carries besides its request: a payload, or the shared memory that it names.
Attachment: TypeAlias = Frame | Slot | None

# A command's number, the cost of all up to it, its packet, and an attachment to keep as long.
_Entry: TypeAlias = tuple[int, int, Packet, Attachment]


class Pending:
    """A reply on its way."""

    __slots__ = ("answer", "into", "since", "slot")

    def __init__(self, since: float) -> None:
        self.since = since  # The timeout counts from here, so that waits for many workers overlap.
        self.into: Frame | None = None  # Where a long payload may be put as it is received.
        self.slot: Slot | None = None  # For a read, which may run after later commands are done.
        self.answer: tuple[m.Result, Frame] | None = None

    def is_answered(self) -> bool:
        return self.answer is not None


class _Watch(weakref.ref["Storage"]):
    __slots__ = ("follows", "id")
    follows: bool  # Set only if true. See `_core.following`.
    id: int


class Storage:
    """Bytes on a worker. They are freed after this object has been collected."""

    __slots__ = ("__weakref__", "capacity", "id", "nbytes", "session")

    def __init__(self, session: "Session", nbytes: int = 0) -> None:
        self.session = session
        self.nbytes = nbytes  # What views may reach.
        self.capacity = nbytes  # What the worker has reserved, and zeroed past `nbytes`.
        self.id = number = next(session.ids)
        # The callback is a C function, so it can neither take a lock nor swallow a Ctrl-C.
        watch = _Watch(self, session.collected.append)
        watch.id = number
        session.watches[number] = watch


class ProgramId(Storage):
    """A program on a worker, which is dropped in the way that a storage is freed."""

    __slots__ = ()


class Session:
    """All of it is lost together, when the worker restarts or the lease runs out."""

    def __init__(self, shared: SharedMemory | None = None) -> None:
        self.key = secrets.token_bytes(limits.SECRET_BYTES)
        self.incarnation: bytes | None = None  # The worker's, once it has welcomed us.
        self.lost: Exception | None = None
        self.told = False  # `lost` has been raised.
        self.ids = itertools.count(1)
        self.watches: dict[int, _Watch] = {}
        self.has_followers = False
        self.collected: list[_Watch] = []
        self.pending: dict[int, Pending] = {}  # By seq, in order.
        self.unacknowledged_cost = 0  # Of the replies since we last sent an ack.
        self.early_replies: list[int] = []  # Those ahead of an earlier one, which no ack covers.
        self.early_cost = 0
        self.first_caller = self.caller = 0  # See `callers`.
        self.window = limits.WINDOW_BYTES
        self.shared = shared
        # The last command known to have run, then all that may have to be sent again.
        self._log: deque[_Entry] = deque([(0, 0, b"", None)])

    @property
    def cost_in_flight(self) -> int:
        return self._log[-1][1] - self._log[0][1]

    @property
    def has_tensors(self) -> bool:
        return any(type(watch()) is not ProgramId for watch in list(self.watches.values()))

    @property
    def done(self) -> int:
        return self._log[0][0]

    @property
    def latest(self) -> int:
        return self._log[-1][0]

    def has_room(self) -> bool:
        return self._log[-1][1] - self._log[0][1] < self.window and not self.lost

    def take_ack(self) -> int:
        """The number up to which we have every reply. The caller must send it."""
        self.unacknowledged_cost = 0
        return next(iter(self.pending)) - 1 if self.pending else self._log[-1][0]

    def take_early_replies(self) -> tuple[int, ...]:
        """The caller must send them."""
        early, self.early_replies, self.early_cost = self.early_replies, [], 0
        return tuple(early)

    def append(
        self, request: m.Request, attachment: Attachment, reply: Pending | None
    ) -> Packet | None:
        """Numbers and logs a command if there is room. It also frees what has been collected."""
        seq, cost, _, _ = self._log[-1]
        if cost - self._log[0][1] >= self.window:
            return None
        ack = next(iter(self.pending)) - 1 if self.pending else seq
        seq += 1
        self.unacknowledged_cost = 0
        freed = []
        for watch in self.collected[: limits.MAX_LIST_LENGTH] if self.collected else ():
            # A watch has no id if Ctrl-C cut its making short. Freeing an unknown id does nothing.
            freed.append(getattr(watch, "id", 0))
        packet: Packet
        packet = head = codec.encode_command(seq, ack, reply is not None, freed, request)
        if attachment is None:
            pass
        elif isinstance(attachment, Slot):
            cost += len(attachment.data)
        else:
            packet = codec.attach(head, attachment)
        if reply is not None:
            self.pending[seq] = reply
        self._log.append((seq, cost + len(packet) + limits.FRAME_COST, packet, attachment))
        if freed:
            for number in freed:
                self.watches.pop(number, None)
            del self.collected[: len(freed)]
        return packet

    def append_all(self, requests: Sequence[m.Request], longest: int) -> list[bytes] | None:
        """Numbers and logs all of them, or none if they lack room or one is over `longest`."""
        seq, cost, _, _ = self._log[-1]
        ack = next(iter(self.pending)) - 1 if self.pending else seq
        packets, entries = codec.encode_commands(seq + 1, ack, requests), []
        for packet in packets:
            if (length := len(packet)) > longest:
                return None
            seq += 1
            cost += length + limits.FRAME_COST
            entries.append((seq, cost, packet, None))
        if cost - self._log[0][1] >= self.window:
            return None
        self.unacknowledged_cost = 0
        self._log.extend(entries)
        return packets

    def mark_followers(self, numbers: Iterable[int]) -> None:
        self.has_followers = True
        for watch in filter(None, map(self.watches.get, numbers)):
            watch.follows = True

    def has_follower(self, operands: Iterable[object]) -> bool:
        """Among storages' ids, and scalars."""
        watches = (self.watches.get(x) for x in operands if type(x) is int)
        return self.has_followers and any(hasattr(watch, "follows") for watch in watches)

    def repair(self) -> None:
        """Forgets a reply to a command that an interrupted `append` never logged."""
        self.pending.pop(self._log[-1][0] + 1, None)

    def packets_after(self, received: int) -> list[Packet]:
        """`received` may be out of date, since replies by the lane can overtake a welcome."""
        last = max(received, self.done)
        return [packet for seq, _, packet, _ in self._log if seq > last]

    def note_done(self, done: int) -> None:
        log = self._log
        while log[0][0] < done and len(log) > 1:
            log.popleft()
        log[0] = log[0][0], log[0][1], b"", None

    def note_reply(self, reply: m.Reply, payload: Frame) -> None:
        self.unacknowledged_cost += (cost := len(payload) + 2 * limits.FRAME_COST)
        if pending := self.pending.get(reply.seq):
            pending.answer = reply.result, payload
            del self.pending[reply.seq]
        if self.pending and next(iter(self.pending)) < reply.seq:
            self.early_replies.append(reply.seq)
            self.early_cost += cost
        self.note_done(reply.seq)

    def raise_if_lost(self) -> None:
        if self.lost:
            self.told = True
            raise copy.copy(self.lost)

    def lose(self, error: Exception) -> None:
        self.lost = self.lost or error
        self.note_done(self._log[-1][0])
        self.shared = None
        self.watches.clear()
