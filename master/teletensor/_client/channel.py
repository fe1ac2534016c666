"""Keeps a session going over one connection after another. No threads, and it never waits.

Invariants:

- Commands are sent only while `welcomed`. Each connection starts with a hello, and the welcome
  says where to go on from. So a command that is in the session's log cannot be lost.
- `in_use` is set for the length of each use. Finding it set means that Ctrl-C cut one short,
  perhaps losing a frame. That is mended as a dropped connection is: with a new hello.
- Commands take the `lane` only once those that went by the connection have run.
- `clock` leaves out the time in which this process was stopped.

A worker that serves us sends progress several times a second, so silence has one of three causes.
The worker is frozen or cut off: heartbeats notice that, or `is_clogged` where they cannot. It has
lost track of our connection: another hello mends that. Or an op holds its interpreter: no fault.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from teletensor._base.errors import (
    AuthenticationError,
    ConnectError,
    ProtocolError,
    WorkerLostError,
)
from teletensor._client import callers, contexts
from teletensor._client.connection import Connection
from teletensor._client.lookup import Lookup
from teletensor._client.session import Attachment, Pending, Session
from teletensor._client.shared import SharedMemory, Slot
from teletensor_protocol import auth, capabilities, codec, limits, polling
from teletensor_protocol import messages as m
from teletensor_protocol.auth import Keys
from teletensor_protocol.codec import Frame, Packet
from teletensor_protocol.lane import Lane
from teletensor_protocol.schema import MalformedError

TICK = 0.1
FAREWELL = 1.0
_GRACE = 0.6  # Seconds allowed past the timeout, and for a reconnect whenever it starts.
_LEAST_PATIENCE = 0.5  # Two of the worker's progress reports.
_MAX_REFUSALS = 3  # One failed handshake may be a dropped connection and not a wrong token.
BATCH_COMMANDS = 64  # Few enough that the worker starts on them while we issue more.
# A worker that has replied may well be idle. While it stays awake for us, it should start at once.
_FIRST_BATCH = 1 if polling.HAS_SPARE_CORES else BATCH_COMMANDS
_BATCH_BYTES = 1 << 12  # For each of them.


@dataclass(frozen=True)
class Target:
    endpoint: str
    keys: Keys | None
    timeout: float
    lease: float
    exited: Callable[[], str | None] = lambda: None  # For a child process: how it ended, if it has.
    shared: SharedMemory | None = None
    lane: Lane | None = None  # For one channel only, which closes it.
    numeric: str = ""  # The endpoint, with the address for which its host name stood.


class Channel:
    def __init__(self, target: Target) -> None:
        self.target = target
        # A later session does without the shared memory, which this one's commands may still touch.
        self.session = Session(target.shared)
        self.last_lost: Session | None = None
        self.welcome: m.Welcome | None = None  # The latest.
        self.ops: frozenset[str] = frozenset()
        self.lacks: frozenset[type] = frozenset()  # Optional requests that the worker has not.
        self.bytes_sent = self.bytes_received = 0
        self.welcomed = self.in_use = self.closed = False
        self.clock = 0.0
        self._patience = max(target.timeout, _LEAST_PATIENCE)
        self.batch: list[bytes] = []
        self._batch_limit = BATCH_COMMANDS
        self.lane = target.lane
        self._shown: bytes | None = None  # The latest from the board. It has been counted.
        self._last_by_connection = 0  # The number of a command.
        self._refusal: Exception | None = None  # Why the worker will not have us.
        self._failed_handshakes = 0
        self._heard_at = self._greeted_at = self._unclogged_at = 0.0
        self._down_at = self._retry_at = 0.0
        self._lookup = Lookup(target.endpoint, target.numeric)
        self._context = contexts.acquire()
        try:
            self.connection = self._connect()
        except BaseException:
            contexts.release(self._context)
            raise
        if self.lane:
            self.lane.send(self.session.key)
        self._greet()

    @property
    def lane_fds(self) -> tuple[int, ...]:
        """What a sleeper must watch besides the connection."""
        return (self.lane.fd,) if self.lane and self.lane.is_open else ()

    @property
    def is_on_lane(self) -> bool:
        return bool(self.lane_fds) and self.session.done >= self._last_by_connection

    def begin(self) -> None:
        """Starts a use. The caller clears `in_use` at its end."""
        in_use, self.in_use = self.in_use, True
        if in_use:
            self.connection.discard_payload()
            self._greet()

    def post(self, request: m.Request, attachment: Attachment, reply: Pending | None) -> bool:
        """Sends a command or adds it to the batch. Returns False if the window is full."""
        session = self.session
        while len(session.collected) > limits.MAX_LIST_LENGTH:
            if (packet := session.append(m.Noop(), None, None)) is None:
                return False
            self._send_alone(packet)
        if (packet := session.append(request, attachment, reply)) is None:
            return False
        if attachment is None and self.welcomed and len(packet) < _BATCH_BYTES:
            self.batch.append(packet)  # type: ignore[arg-type]
            if len(self.batch) >= self._batch_limit:
                self._batch_limit = min(2 * self._batch_limit, BATCH_COMMANDS)
                self.flush()
            return True
        self._send_alone(packet)
        if isinstance(attachment, Slot):  # It counts as traffic too.
            if type(request) is m.SharedRead:
                self.bytes_received += len(attachment.data)
            else:
                self.bytes_sent += len(attachment.data)
        return True

    def name_caller(self) -> None:
        """Goes before each call's commands, in a cluster whose workers may wait for each other."""
        session, caller = self.session, callers.current()
        if caller != session.caller and m.Caller not in self.lacks:
            session.first_caller = first = session.first_caller or caller
            if not session.caller or self.post(m.Caller(caller - first), None, None):
                session.caller = caller

    def post_all(self, requests: Sequence[m.Request]) -> bool:
        """Adds up to BATCH_COMMANDS short commands to the batch: all of them, or else none."""
        if (packets := self.session.append_all(requests, _BATCH_BYTES)) is None:
            return False
        if self.welcomed:
            if len(self.batch) + len(packets) > BATCH_COMMANDS:
                self.flush()
            self.batch += packets
            if len(self.batch) >= self._batch_limit:
                self._batch_limit = min(2 * self._batch_limit, BATCH_COMMANDS)
                self.flush()
        return True

    def flush(self) -> None:
        """Sends the batch."""
        if batch := self.batch:
            self.batch = []
            self._send_commands(batch[0] if len(batch) == 1 else codec.join(batch))

    def receive(self) -> bool:
        """Handles a message, if one has come."""
        frame: Frame | None
        if self.lane and (frame := self.lane.receive()):
            self._batch_limit = _FIRST_BATCH
        elif (frame := self.connection.receive()) is None:
            return False
        self._heard_at = self.clock
        if frame != self._shown:
            self.bytes_received += len(frame)
        self._handle(frame)
        session = self.session
        if session.unacknowledged_cost + session.early_cost >= session.window // 4:
            self._acknowledge()
        return True

    def note_shown(self, frame: bytes, reply: Pending) -> None:
        """For a frame from the board, which may be the answer to `reply`. It needs no lock."""
        message, payload = codec.decode_to_master(frame)
        if type(message) is m.Reply and self.session.pending.get(message.seq) is reply:
            self._shown, self._batch_limit = frame, _FIRST_BATCH
            self.bytes_received += len(frame)
            reply.answer = message.result, payload

    def maintain(self) -> None:
        """Replaces a dead connection, and sends what no command has carried. For every tick."""
        ended = self.connection.has_ended()
        if not self.welcomed and not self.connection.is_up:
            self._lookup.refresh()
            ended |= self._lookup.endpoint != self.connection.endpoint
        if not self.connection.is_clogged():
            self._unclogged_at = self.clock
        if not self.welcomed and (how := self.target.exited()):
            self.closed = True
            self.session.lose(WorkerLostError(f"the worker at {self.target.endpoint} {how}"))
        elif ended or self._refusal or self._silent_since(self._unclogged_at):
            while self.receive():
                pass  # The last words on this connection may say why it ended.
            self._fall()
            if self.clock >= self._retry_at:
                self._reconnect()
        elif self.connection.is_up and self._silent_since(self._greeted_at):
            self._send_hello()  # A hello that was late on an old connection can displace ours.
        elif self.welcomed and self.session.collected:
            self.post(m.Noop(), None, None)
        elif self.welcomed and (self.session.unacknowledged_cost or self.session.early_replies):
            self._acknowledge()

    @property
    def is_absent(self) -> bool:
        """Whether the worker has been out of reach for longer than a call would wait."""
        overdue_at = max(self._heard_at + self.target.timeout, self._down_at) + _GRACE
        return not self.welcomed and self.clock >= overdue_at

    def report_absence(self, other: "Channel") -> None:
        """Our worker may be waiting for a chunk whose offer has never reached the other."""
        if self.welcomed and m.Absent not in self.lacks:
            self._send(codec.encode(m.Absent(auth.public_name(other.session.key))))

    def reason_to_give_up(self, started: float) -> Exception | None:
        """Why a call that has wanted a welcome since `started` should give up, if it should."""
        endpoint, timeout = self.target.endpoint, self.target.timeout
        if self._refusal:
            return self._refusal
        if self.welcome is None and self._failed_handshakes >= _MAX_REFUSALS:
            return AuthenticationError(
                f"the worker at {endpoint} refused the token. Set token= or TELETENSOR_TOKEN to "
                "the one that the worker uses (by default, its ~/.config/teletensor/token)"
            )
        if self.clock < max(max(started, self._heard_at) + timeout, self._down_at) + _GRACE:
            return None
        if self.welcome is None:
            return ConnectError(
                f"{endpoint} did not answer as a teletensor worker in {timeout:g} s"
            )
        hint = (
            "; if it was restarted, its token may have changed" if self._failed_handshakes else ""
        )
        return WorkerLostError(f"the worker at {endpoint} has not answered for {timeout:g} s{hint}")

    def hang_up(self, sleep: Callable[[int], object]) -> None:
        """Gives the worker a moment to confirm our goodbye. `sleep` waits on a file descriptor."""
        self._send(codec.encode(m.Bye()))
        reachable = self.clock < self._heard_at + self.target.timeout and not self.target.exited()
        deadline = time.monotonic() + (FAREWELL if reachable and self.session.incarnation else 0)
        while time.monotonic() < deadline and not self._hears_goodbye():
            if self.connection.has_ended():
                self.connection.close()
                time.sleep(TICK)
                self.connection = self._connect()
                self._send_hello()
                self._send(codec.encode(m.Bye()))
            else:
                sleep(self.connection.fd)

    def release(self) -> None:
        self.connection.close()
        contexts.release(self._context)
        if self.target.lane:
            self.target.lane.close()

    def _send_alone(self, command: Packet) -> None:
        if self.welcomed:
            self.flush()
            self._send_commands(command)

    def _send_commands(self, packet: Packet) -> None:
        session = self.session
        if self.lane and session.done >= self._last_by_connection and self.lane.send(packet):
            self.bytes_sent += len(packet)
        else:
            self._last_by_connection = session.latest
            self._send(packet)

    def _send(self, packet: Packet) -> None:
        self.connection.send(packet)
        self.bytes_sent += len(packet)

    def _acknowledge(self) -> None:
        self._send(codec.encode(m.Ack(self.session.take_ack(), self.session.take_early_replies())))

    def _connect(self) -> Connection:
        # Pausing keeps us from spinning against a port that accepts and closes at once.
        self._retry_at = self.clock + TICK
        self._unclogged_at = self.clock
        return Connection(self._context, self._lookup.endpoint, self.target.keys, self._patience)

    def _reconnect(self) -> None:
        old, self.connection = self.connection, self._connect()
        self._failed_handshakes += old.refused
        self._refusal = None
        old.close()
        self._greet()

    def _fall(self) -> None:
        self.batch = []
        if self.welcomed:
            self.welcomed, self._down_at = False, self.clock

    def _greet(self) -> None:
        self._fall()
        if self.session.lost:
            self.lane, self.session = None, Session()
        self.session.repair()
        self._send_hello()

    def _send_hello(self) -> None:
        session, self._greeted_at = self.session, self.clock
        hello = m.Hello(
            limits.VERSIONS, session.key, session.incarnation, session.take_ack(), self.target.lease
        )
        self._send(codec.encode(hello))

    def _silent_since(self, moment: float) -> bool:
        return self.clock > max(moment, self._heard_at) + self._patience

    def _handle(self, frame: Frame) -> None:
        try:
            message, payload = codec.decode_to_master(frame)
        except MalformedError as error:
            message = m.Closed(b"", "protocol", f"it sent a malformed message: {error}")
        session = self.session
        if type(message) is m.Reply:
            if not payload and type(message.result) is m.Data:
                pending = session.pending.get(message.seq)
                payload = self.connection.receive_payload(pending.into if pending else None)
                self.bytes_received += len(payload)
            session.note_reply(message, payload)
        elif isinstance(message, m.Progress):
            session.note_done(message.done)
        elif isinstance(message, m.Welcome) and message.session == session.key:
            self._resume(message)
        elif isinstance(message, m.Closed) and message.session in (session.key, b""):
            self._end(message)
        # Anything else is not meant for a master, or is about a session that we have given up.

    def _resume(self, welcome: m.Welcome) -> None:
        self.welcome, self.session.incarnation = welcome, welcome.incarnation
        self.ops, self.session.window = frozenset(welcome.ops), welcome.limits.window
        self.lacks = capabilities.lacking(welcome)
        self._refusal, self._failed_handshakes = None, 0
        self.connection.has_ended()  # So that it knows what to disown, even if we fork at once.
        self.batch = []
        for packet in self.session.packets_after(welcome.received):
            self._last_by_connection = self.session.latest
            self._send(packet)
        self.welcomed = True

    def _end(self, closed: m.Closed) -> None:
        endpoint = self.target.endpoint
        if self.session.incarnation is None:
            kind = ProtocolError if closed.code in ("version", "protocol") else ConnectError
            self._refusal = kind(f"cannot use the worker at {endpoint}: {closed.reason}")
            self._retry_at = self.clock + _GRACE  # Long enough for every waiter to see it.
            return
        loss = ProtocolError if closed.code == "protocol" else WorkerLostError
        if self.session.has_tensors or self.session.cost_in_flight:
            self.last_lost = self.session
        self.session.lose(loss(f"the tensors on {endpoint} are lost: {closed.reason}"))
        self._greet()

    def _hears_goodbye(self) -> bool:
        while (frame := self.connection.receive()) is not None:
            with contextlib.suppress(MalformedError):
                if isinstance(codec.decode_to_master(frame)[0], m.Closed):
                    return True
        return False
