"""The two ends of a copy between workers. No sockets.

The master cuts a tensor into chunks, and for each sends the source an `Offer` and the destination a
`Take`, with the same ticket. An offer is a read whose result waits in the session's `Outlet`, and a
take is a write whose payload comes through an `Inlet`. Both run in their session's order, so the
source's later writes come after its offers, and a failure travels in place of the data.

Nothing can deadlock: only a session waits, never a worker, and a master issues each offer and take
as a pair, so the oldest unfinished pair can always go on.

A `Pull` says all that its sender still wants, so it can be repeated, and the source sends each
chunk once for each connection. That is the whole of recovery from a dropped connection.
"""

import hmac
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, Packet
from teletensor_protocol.schema import MalformedError
from teletensor_worker.errors import new_failure

AHEAD = 8  # How many chunks a destination asks for at a time.
_MAX_RECEIVERS = 1024
_MAX_INLETS = 256
_IDLE_INLET_SECONDS = 60.0


def undeliverable(ticket: m.Ticket, reason: str) -> Frame:
    return codec.encode(m.Chunk(ticket.number, new_failure("transfer", "lost", reason)))


@dataclass
class _Receiver:
    patience: float
    heard_at: float | None = None  # None until the next tick, which has a clock.
    route: bytes = b""
    wanted: tuple[m.Ticket, ...] = ()
    sent: set[int] = field(default_factory=set)  # Over `route`.
    held: dict[int, tuple[bytes, Packet]] = field(default_factory=dict)  # Secret and chunk.


class Outlet:
    """What one session has offered to other workers, until they have taken it."""

    def __init__(self) -> None:
        self.cost = 0
        self._latest = 0
        self._receivers: dict[bytes, _Receiver] = {}

    def hold(self, offer: m.Offer, chunk: Packet) -> None:
        self._latest = max(self._latest, offer.ticket.number)
        receiver = self._receiver(offer.receiver, offer.patience)
        if offer.ticket.number not in receiver.held:
            receiver.held[offer.ticket.number] = offer.ticket.secret, chunk
            self.cost += len(chunk) + limits.FRAME_COST

    def pull(self, route: bytes, pull: m.Pull) -> None:
        receiver = self._receiver(pull.receiver, pull.patience)
        receiver.wanted, receiver.heard_at = pull.wanted[:AHEAD], None
        numbers = {ticket.number for ticket in receiver.wanted}
        receiver.sent = receiver.sent & numbers if route == receiver.route else set()
        receiver.route = route
        self._drop(receiver, list(itertools.takewhile(lambda n: n <= pull.taken, receiver.held)))

    def flush(self, name: bytes, send: Callable[[bytes, Packet], bool]) -> None:
        """Sends a receiver what it wants and we have. What fails to go is sent on its next pull."""
        receiver = self._receivers[name]
        for ticket in receiver.wanted:
            if ticket.number <= self._latest and ticket.number not in receiver.sent:
                secret, chunk = receiver.held.get(ticket.number, (None, b""))
                if secret is None or not hmac.compare_digest(secret, ticket.secret):
                    chunk = undeliverable(ticket, "the ticket is wrong, used or expired")
                if not send(receiver.route, chunk):
                    return
                receiver.sent.add(ticket.number)

    def tick(self, now: float) -> Iterator[bytes]:
        """Gives up on silent receivers if they hold the session up. Yields the waiting routes."""
        full = self.cost >= limits.WINDOW_BYTES
        for name, receiver in list(self._receivers.items()):
            if receiver.heard_at is None:
                receiver.heard_at = now
            if now - receiver.heard_at <= receiver.patience:
                if receiver.wanted:
                    yield receiver.route
            elif full or not receiver.held:
                self._drop(receiver, list(receiver.held))
                if not full:  # Else we remember its silence, and do not wait for it again.
                    del self._receivers[name]

    def _receiver(self, name: bytes, patience: float) -> _Receiver:
        if name not in self._receivers:
            if len(self._receivers) >= _MAX_RECEIVERS:
                oldest = self._receivers.pop(next(iter(self._receivers)))
                self._drop(oldest, list(oldest.held))
            self._receivers[name] = _Receiver(patience)
        return self._receivers[name]

    def _drop(self, receiver: _Receiver, numbers: list[int]) -> None:
        for number in numbers:
            self.cost -= len(receiver.held.pop(number)[1]) + limits.FRAME_COST


class PeerConnection(Protocol):
    """A connection to another worker, which mends itself."""

    def send(self, frame: Frame) -> None: ...
    def receive(self) -> Packet | None: ...
    def is_lost(self, silent_seconds: float) -> bool: ...
    def close(self) -> None: ...


class Inlet:
    """What one session is to take from one other worker, in order."""

    def __init__(self, source: m.Source, connection: PeerConnection | None) -> None:
        self._connection = connection
        self.wanted: dict[int, m.Ticket] = {}
        self.idle_since: float | None = None
        self._source = source
        self._arrived: dict[int, Frame | m.Failure] = {}
        self._taken = 0
        self._heard_at: float | None = None  # None until the next tick, which has a clock.
        self._lost = connection is None

    def want(self, ticket: m.Ticket) -> None:
        if ticket.number <= next(reversed(self.wanted), self._taken):
            raise MalformedError("the numbers of tickets must rise")
        if not self.wanted and not self._lost:
            self._heard_at = None
        self.wanted[ticket.number], self.idle_since = ticket, None
        if len(self.wanted) <= AHEAD:
            self._ask()

    def peek(self, ticket: m.Ticket) -> Frame | m.Failure | None:
        """The chunk's bytes, or why there will be none, or None if it is still to come."""
        if ticket.number not in self._arrived and self._lost:
            source = self._source
            reason = f"the worker at {source.name} cannot be reached at {source.endpoint}"
            self._arrived[ticket.number] = new_failure("transfer", "lost", reason)
        return self._arrived.get(ticket.number)

    def done(self, ticket: m.Ticket) -> None:
        del self.wanted[ticket.number], self._arrived[ticket.number]
        self._taken = ticket.number
        if not self.wanted and self._connection is not None:
            self._lost, self._heard_at = False, None  # A later transfer gets a new chance.
        self._ask()

    def receive(self) -> None:
        while self._connection and (frame := self._connection.receive()) is not None:
            self._heard_at = None
            try:
                message, payload = codec.decode_to_master(frame)
            except MalformedError:
                continue
            if type(message) is m.Chunk and any(message.number == t.number for t in self._next()):
                result = message.result
                if isinstance(result, m.Failure):
                    failure = result._replace(worker=result.worker or self._source.name)
                    self._arrived[message.number] = failure
                else:
                    self._arrived[message.number] = payload

    def tick(self, now: float) -> None:
        if self._heard_at is None:
            self._heard_at = now
        lost = self._connection is None or self._connection.is_lost(now - self._heard_at)
        if self.wanted:
            self._lost = lost
            self._ask()
        elif self.idle_since is None:
            self.idle_since = now

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _next(self) -> Iterator[m.Ticket]:
        ahead = itertools.islice(self.wanted.values(), AHEAD)
        return (ticket for ticket in ahead if ticket.number not in self._arrived)

    def _ask(self) -> None:
        if self._connection:
            _, _, _, _, session, receiver, patience, _ = self._source
            pull = m.Pull(session, receiver, self._taken, tuple(self._next()), patience)
            self._connection.send(codec.encode(pull))


Dial: TypeAlias = Callable[[m.Source], PeerConnection | None]


class SessionTransfers:
    """One session's outlet and inlets."""

    def __init__(self, dial: Dial) -> None:
        self.outlet = Outlet()
        self._inlets: dict[m.Source, Inlet] = {}
        self._dial = dial

    def expect(self, take: m.Take) -> None:
        source = take.source
        if source not in self._inlets:
            if len(self._inlets) >= _MAX_INLETS or not source.patience >= 0:
                raise MalformedError(f"at most {_MAX_INLETS} sources, none of negative patience")
            self._inlets[source] = Inlet(source, self._dial(source))
        self._inlets[source].want(take.ticket)

    def arrived(self, take: m.Take) -> Frame | m.Failure | None:
        return self._inlets[take.source].peek(take.ticket)

    def taken(self, take: m.Take) -> None:
        self._inlets[take.source].done(take.ticket)

    def has_room(self) -> bool:
        return self.outlet.cost < limits.WINDOW_BYTES

    def hold(self, offer: m.Offer, chunk: Packet) -> None:
        self.outlet.hold(offer, chunk)

    def receive(self) -> None:
        for inlet in self._inlets.values():
            inlet.receive()

    def tick(self, now: float) -> Iterator[bytes]:
        """Yields the routes of the workers that wait for a chunk."""
        for source, inlet in list(self._inlets.items()):
            inlet.tick(now)
            if inlet.idle_since is not None and now - inlet.idle_since > _IDLE_INLET_SECONDS:
                self._inlets.pop(source).close()
        return self.outlet.tick(now)

    def close(self) -> None:
        for inlet in self._inlets.values():
            inlet.close()
