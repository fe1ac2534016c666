"""The source's end of a copy between workers."""

import hmac
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, Packet
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.passage import Slot
from teletensor_worker.errors import new_failure
from teletensor_worker.runtime.memory import Block

_MAX_RECEIVERS = 1024
_MAX_CHUNKS = 1 << 17  # For each receiver.
_SILENT_SECONDS = 0.6  # One that wants a chunk has pulled twice by then.

# Takes a route, and returns whether the packet has gone.
Send: TypeAlias = Callable[[bytes, Packet], bool]


class Postponed(NamedTuple):
    """A chunk that is still in its tensor. That costs nothing until the tensor is written to."""

    block: Block
    layout: Layout


# A chunk as it is held: its messages, or the slot that it lies in, or not read yet.
HeldVersion: TypeAlias = list[Packet] | Slot | Postponed
Read: TypeAlias = Callable[[int, Postponed], list[Packet]]


def messages_of(number: int, result: m.Data | m.Failure, payload: Frame = b"") -> list[Packet]:
    """More than one only for a chunk that was cut for a passage, and found no slot in it."""
    parts: list[Packet] = []
    while len(payload) > limits.MAX_PAYLOAD_BYTES:
        head, payload = codec.encode(m.ChunkPart(number, len(parts))), memoryview(payload)
        parts.append(codec.attach(head, payload[: limits.MAX_PAYLOAD_BYTES]))
        payload = payload[limits.MAX_PAYLOAD_BYTES :]
    return [*parts, codec.attach(codec.encode(m.Chunk(number, result)), payload)]


def _undeliverable(ticket: m.Ticket, reason: str) -> Packet:
    return codec.encode(m.Chunk(ticket.number, new_failure("transfer", "lost", reason)))


def refuse_pull(route: bytes, pull: m.Pull, reason: str, send: Send) -> None:
    for ticket in pull.wanted[: limits.PULLED_CHUNKS]:
        send(route, _undeliverable(ticket, reason))


def _cost(chunk: HeldVersion) -> int:
    return sum(map(len, chunk)) + limits.FRAME_COST if isinstance(chunk, list) else 0


@dataclass
class _Receiver:
    patience: float
    heard_at: float | None = None  # None until the next tick, which has a clock.
    is_silent: bool = False
    is_stalled: bool = False  # It has been so for its patience, or waits for a worker that has.
    route: bytes = b""
    taken: int = 0  # It wants no ticket up to this, which may be one that is still to be offered.
    wanted: tuple[m.Ticket, ...] = ()
    sent: set[int] = field(default_factory=set)  # Over `route`.
    held: dict[int, tuple[bytes, HeldVersion]] = field(default_factory=dict)  # With secrets.
    cost: int = 0
    slots: int = 0


class Outlet:
    """What one session has offered to other workers, until they have taken it."""

    def __init__(self, send: Send, free_slots: list[Slot]) -> None:
        self.passed: set[int] = set()  # Tickets still to be offered, although later ones may be.
        self._send = send
        self._free_slots = free_slots
        self._cost = 0
        self._latest = 0
        self._receivers: dict[bytes, _Receiver] = {}
        # Work for `catch_up`, since memory may be touched only between commands.
        self._behind: set[bytes] = set()
        self._spent: list[Block] = []

    @property
    def is_full(self) -> bool:
        return self._cost >= limits.WINDOW_BYTES

    @property
    def is_stalled(self) -> bool:
        """Whether waiting for room would be waiting for a worker that may never come back."""
        stuck = sum(receiver.cost for receiver in self._receivers.values() if receiver.is_stalled)
        return stuck >= limits.WINDOW_BYTES // 2

    @property
    def expects_a_slot(self) -> bool:
        """Whether one is held for a receiver that will soon be done with it."""
        return any(each.slots and not each.is_stalled for each in self._receivers.values())

    @property
    def is_behind(self) -> bool:
        return bool(self._behind or self._spent)

    def is_worth_waiting(self, offer: m.Offer) -> bool:
        """Whether it should wait for room, rather than go past the limit by its one chunk.

        Not for a silent stranger, nor for later offers, whose takes may be waiting for this one.
        """
        own, number = self._receivers.get(offer.receiver), offer.ticket.number
        return any(
            (each is own or not each.is_silent) and next(iter(each.held), number) < number
            for each in self._receivers.values()
        )

    def hold(self, offer: m.Offer, chunk: HeldVersion) -> None:
        self.passed.discard(offer.ticket.number)
        self._latest = max(self._latest, offer.ticket.number)
        receiver = self._receiver(offer.receiver, offer.patience)
        is_new = offer.ticket.number > receiver.taken and offer.ticket.number not in receiver.held
        if is_new and len(receiver.held) < _MAX_CHUNKS:
            receiver.held[offer.ticket.number] = offer.ticket.secret, chunk
            self._charge(receiver, _cost(chunk))
            if isinstance(chunk, Postponed):
                chunk.block.hold()
            elif isinstance(chunk, Slot):
                self._free_slots.remove(chunk)
                receiver.slots += 1
        self._flush(offer.receiver)

    def pull(self, route: bytes, pull: m.Pull) -> None:
        receiver = self._receiver(pull.receiver, pull.patience)
        receiver.wanted, receiver.heard_at = pull.wanted[: limits.PULLED_CHUNKS], None
        receiver.is_silent, receiver.is_stalled = False, pull.is_held_up
        numbers = {ticket.number for ticket in receiver.wanted}
        receiver.sent = receiver.sent & numbers if route == receiver.route else set()
        receiver.route, receiver.taken = route, max(receiver.taken, pull.taken)
        spent = list(itertools.takewhile(lambda n: n <= pull.taken, receiver.held))
        self._free_slots += self._drop(receiver, spent)
        self._flush(pull.receiver)

    def catch_up(self, read: Read) -> None:
        """Sends the postponed chunks that are wanted. `read` takes one's ticket number too."""
        while self._spent:
            self._spent.pop().drop()
        while self._behind:
            if (name := self._behind.pop()) in self._receivers:
                self._flush(name, read)

    def tick(self, now: float, lease: float, progress: m.Progress) -> None:
        """Shows those who wait that we are alive, and forgets those who have been gone too long."""
        for name, receiver in list(self._receivers.items()):
            if receiver.heard_at is None:
                receiver.heard_at = now
            receiver.is_silent = now - receiver.heard_at > _SILENT_SECONDS
            overdue = now - receiver.heard_at - receiver.patience
            if overdue <= 0:
                if receiver.wanted:
                    self._send(receiver.route, codec.encode(progress))
            elif (receiver.held or receiver.taken > self._latest) and overdue <= lease:
                receiver.is_stalled = True
            else:
                self._forget(name)

    def close(self) -> None:
        for name in list(self._receivers):
            self._forget(name)
        while self._spent:
            self._spent.pop().drop()

    def _flush(self, name: bytes, read: Read | None = None) -> None:
        """Sends a receiver what it wants and we have. What fails to go is sent on its next pull."""
        receiver = self._receivers[name]
        for ticket in receiver.wanted:
            is_to_come = ticket.number > self._latest or ticket.number in self.passed
            if is_to_come or ticket.number in receiver.sent:
                continue
            secret, chunk = receiver.held.get(ticket.number, (None, []))
            if secret is None or not hmac.compare_digest(secret, ticket.secret):
                chunk = [_undeliverable(ticket, "the ticket is wrong, used or expired")]
            if isinstance(chunk, Postponed):
                if read is None:
                    self._behind.add(name)
                    return
                chunk = read(ticket.number, chunk)
            elif isinstance(chunk, Slot):
                chunk = [codec.encode(m.ChunkInPassage(ticket.number, chunk.number))]
            if not all(self._send(receiver.route, packet) for packet in chunk):
                return
            receiver.sent.add(ticket.number)

    def _receiver(self, name: bytes, patience: float) -> _Receiver:
        if name not in self._receivers:
            if len(self._receivers) >= _MAX_RECEIVERS:
                self._forget(next(iter(self._receivers)))
            self._receivers[name] = _Receiver(patience)
        return self._receivers[name]

    def _forget(self, name: bytes) -> None:
        """Its slots are never used again, since it may yet wake up and read them."""
        receiver = self._receivers.pop(name)
        self._drop(receiver, list(receiver.held))

    def _drop(self, receiver: _Receiver, numbers: list[int]) -> list[Slot]:
        slots = []
        for number in numbers:
            _, chunk = receiver.held.pop(number)
            self._charge(receiver, -_cost(chunk))
            if isinstance(chunk, Postponed):
                self._spent.append(chunk.block)
            elif isinstance(chunk, Slot):
                slots.append(chunk)
        receiver.slots -= len(slots)
        return slots

    def _charge(self, receiver: _Receiver, cost: int) -> None:
        receiver.cost += cost
        self._cost += cost
