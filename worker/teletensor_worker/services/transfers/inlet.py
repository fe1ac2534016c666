"""The destination's end of a copy between workers."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeAlias

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, Packet
from teletensor_protocol.schema import MalformedError
from teletensor_worker.backends.passage import Passage, Slot
from teletensor_worker.errors import new_failure
from teletensor_worker.executor.workspace import Payload

_MAX_PARTS = limits.MAX_PASSAGE_BYTES // limits.MAX_PAYLOAD_BYTES
_ABSENT_TICKS = 3  # For how many ticks an `Absent` holds. It is repeated while it is true.


class PeerConnection(Protocol):
    """A connection to another worker, which mends itself."""

    @property
    def is_refused(self) -> bool:
        """Whether it will never come up, as of the last `is_lost`."""

    def send(self, frame: Frame) -> None: ...
    def receive(self) -> Packet | None: ...
    def is_lost(self, silent_seconds: float) -> bool: ...
    def close(self) -> None: ...


_Answer: TypeAlias = m.Chunk | m.ChunkPart | m.ChunkInPassage
Dial: TypeAlias = Callable[[m.Source], PeerConnection | None]


class Inlet:
    """What one session is to take from one other worker, in order."""

    def __init__(
        self, source: m.Source, connection: PeerConnection | None, passages: Mapping[bytes, Passage]
    ) -> None:
        self.source = source
        self.wanted: dict[int, m.Ticket] = {}
        self.idle_since: float | None = None
        self.is_held_up = False  # The session waits for another source, which is away.
        self._connection = connection
        self._arrived: dict[int, Payload] = {}
        self._parts: dict[int, dict[int, Frame]] = {}  # Of long chunks, by number and place.
        self._passages = passages
        self._latest = 0
        self._heard_at: float | None = None  # None until the next tick, which has a clock.
        self._is_lost = False
        self._is_refused = connection is None
        self._absent_ticks = 0

    @property
    def is_away(self) -> bool:
        """Whether we or the master have lost touch with the source. It may yet come back."""
        return self._is_lost or self._absent_ticks > 0

    def new_failure(self, site: int = 0) -> m.Failure:
        name, endpoint = self.source.name, self.source.endpoint
        why = "is cut off from us" if self._absent_ticks else f"cannot be reached at {endpoint}"
        return new_failure("transfer", "lost", f"the worker at {name} {why}", site)

    def note_absence(self) -> None:
        self._absent_ticks = _ABSENT_TICKS

    def want(self, ticket: m.Ticket) -> None:
        if ticket.number <= self._latest:
            raise MalformedError("the numbers of tickets must rise")
        if not self.wanted:
            self._heard_at = None
        self.wanted[ticket.number], self._latest, self.idle_since = ticket, ticket.number, None
        if len(self.wanted) <= limits.PULLED_CHUNKS:
            self._ask()

    def peek(self, ticket: m.Ticket) -> Payload | None:
        """The chunk's bytes, or why there will be none, or None if it is still to come."""
        if ticket.number not in self._arrived and self._is_refused:
            self._arrived[ticket.number] = self.new_failure()
        return self._arrived.get(ticket.number)

    def done(self, ticket: m.Ticket) -> None:
        """We want it no longer, whether or not it has come."""
        del self.wanted[ticket.number]
        self._arrived.pop(ticket.number, None)
        self._parts.pop(ticket.number, None)
        if not self.wanted and self._connection is not None:
            self._is_lost = self._is_refused = False  # A later transfer gets a new chance.
        self._ask()

    def receive(self) -> None:
        while self._connection and (frame := self._connection.receive()) is not None:
            self._heard_at, self._is_lost = None, False
            try:
                message, payload = codec.decode_to_master(frame)
            except MalformedError:
                continue
            if type(message) is m.Absent:
                self.note_absence()
            elif isinstance(message, _Answer) and message.number in self._next_numbers():
                self._absent_ticks = 0
                self._note(message, payload)

    def tick(self, now: float) -> None:
        if self._heard_at is None:
            self._heard_at = now
        self._absent_ticks = max(self._absent_ticks - 1, 0)
        is_lost = self._connection is None or self._connection.is_lost(now - self._heard_at)
        if self.wanted:
            self._is_lost = is_lost
            self._is_refused = self._connection is None or self._connection.is_refused
            self._ask()
        elif self.idle_since is None:
            self.idle_since = now

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _note(self, answer: _Answer, payload: Frame) -> None:
        number = answer.number
        if isinstance(answer, m.ChunkPart):
            if 0 <= answer.place < _MAX_PARTS:
                self._parts.setdefault(number, {})[answer.place] = payload
        elif isinstance(answer, m.ChunkInPassage):
            passage = self._passages.get(self.source.receiver)
            if passage is not None and 0 <= answer.slot < passage.slots:
                self._arrived[number] = Slot(passage, answer.slot)
            else:
                self._arrived[number] = new_failure("transfer", "invalid", "there is no such slot")
        elif isinstance(failure := answer.result, m.Failure):
            self._arrived[number] = failure._replace(worker=failure.worker or self.source.name)
        elif parts := self._parts.pop(number, None):
            self._arrived[number] = b"".join([*map(parts.__getitem__, sorted(parts)), payload])
        else:
            self._arrived[number] = payload

    def _next_numbers(self) -> Iterator[int]:
        return (ticket.number for ticket in self._next())

    def _next(self) -> Iterator[m.Ticket]:
        ahead = itertools.islice(self.wanted.values(), limits.PULLED_CHUNKS)
        return (ticket for ticket in ahead if ticket.number not in self._arrived)

    def _ask(self) -> None:
        if self._connection:
            source, taken = self.source, next(iter(self.wanted), self._latest + 1) - 1
            pull = m.Pull(
                *(source.session, source.receiver, taken, tuple(self._next()), source.patience),
                can_wait=True,
                is_held_up=self.is_held_up,
            )
            self._connection.send(codec.encode(pull))
