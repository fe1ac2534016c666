"""A lasting link to one worker, for any number of threads.

Invariants:

- The session and the connection are touched only under `_lock`, which nobody holds while waiting.
- Callers send and receive for themselves, since handing over to another Python thread can take
  5 ms. Any use of the socket may swallow the edge that a sleeping thread waits for, so whoever
  uses it while others wait also reads it empty, and wakes them if anything came.
- Commands are sent only while `_welcomed`. Each connection starts with a hello, and the welcome
  says where to go on from.
- `_torn` is set for the length of each critical section. Finding it set means that Ctrl-C cut one
  short, perhaps losing a frame. That is mended as a dropped connection is: with a new hello.
- The keeper thread replaces dead connections, frees collected storages while callers are idle, and
  advances `_clock`, which leaves out the time in which this process was stopped.

A worker that serves us sends progress several times a second, so silence has one of three causes.
The worker is frozen or cut off: heartbeats notice that, or `is_clogged` where they cannot. It has
lost track of our connection: another hello mends that. Or an op holds its interpreter: no fault.
"""

import contextlib
import copy
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from teletensor._errors import (
    AuthenticationError,
    ConnectError,
    Error,
    ProtocolError,
    WorkerLostError,
)
from teletensor._link.connection import Connection
from teletensor._link.session import Pending, Session
from teletensor._link.waker import Waker, own_waker
from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.auth import Keys
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.schema import MalformedError

_TICK = 0.1
_LONGEST_TICK = 0.5  # A longer one means that this process was not running.
_GRACE = 0.6  # Seconds allowed past the timeout, and for a reconnect whenever it starts.
_LEAST_PATIENCE = 0.5  # Two of the worker's progress reports.
_FAREWELL = 1.0
_MAX_REFUSALS = 3  # One failed handshake may be a dropped connection and not a wrong token.
_REENTERED = (
    "a signal handler or a finalizer used teletensor in the middle of another teletensor call; "
    "let it set a flag or raise instead"
)


@dataclass(frozen=True)
class Target:
    endpoint: str
    keys: Keys | None
    timeout: float
    lease: float
    exited: Callable[[], str | None] = lambda: None  # For a child process: how it ended, if it has.


class Link:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.session = Session()
        self.welcome: m.Welcome | None = None  # The latest.
        self.ops: frozenset[str] = frozenset()
        self.round_trips = self.bytes_sent = self.bytes_received = 0
        self._make_lock()
        self._waiters: set[Waker] = set()
        self._patience = max(target.timeout, _LEAST_PATIENCE)
        self._last_lost: Session | None = None
        self._window = limits.WINDOW_BYTES
        self._welcomed = self._torn = self._closed = False
        self._refusal: Exception | None = None  # Why the worker will not have us.
        self._failed_handshakes = 0
        self._clock = self._heard_at = self._greeted_at = self._unclogged_at = 0.0
        self._down_at = self._retry_at = 0.0
        # Our own, or a slow name lookup for one worker would hold up the heartbeats of all.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._connection = self._connect()
        self._greet()
        self._keeper_waker = Waker()
        self._keeper = threading.Thread(target=self._keep, name="teletensor-link", daemon=True)
        self._keeper.start()

    def live_session(self) -> Session:
        """The session for new tensors. Waits while we do not know whether the old one survives."""
        if not self._welcomed or self.session.lost:
            self._wait(None, self._clock, lambda: self._welcomed and not self.session.lost)
        return self.session

    def session_to_synchronize(self) -> Session:
        """A lost one, if nobody has heard of its loss. Never waits."""
        lost = self._last_lost
        return lost if lost and not lost.told else self.session

    def expect(self) -> Pending:
        return Pending(self._clock)

    def submit(
        self,
        session: Session,
        request: m.Request,
        payload: HostArray | None = None,
        reply: Pending | None = None,
    ) -> None:
        """Sends a command, or queues it while the worker is away. Waits only for the window."""
        if self._is_locked_by_us():
            raise RuntimeError(_REENTERED)
        while True:
            with self._lock:
                sent = False
                if not session.lost:
                    self._begin()
                    sent = self._post(request, payload, reply)
                    if self._waiters:
                        self._pump()
                    self._torn = False
            if sent:
                return
            self._wait(
                session,
                reply.since if reply else self._clock,
                lambda: not session.lost and session.cost_in_flight < self._window,
            )

    def submit_if_room(self, request: m.Request) -> None:
        """For a command that must neither wait nor raise, whatever has become of the worker."""
        session = self.session
        if session.incarnation and not session.lost and session.cost_in_flight < self._window:
            with contextlib.suppress(Error, ValueError):
                self.submit(session, request)

    def wait(self, session: Session, reply: Pending) -> tuple[m.Result, Frame]:
        if reply.answer is None:
            self._wait(session, reply.since, lambda: reply.answer is not None)
        assert reply.answer is not None
        return reply.answer

    def close(self) -> None:
        """Starts to end the session, so that the worker frees its tensors at once."""
        if self._closed:
            return
        if self._is_locked_by_us():
            raise RuntimeError(_REENTERED)
        with self._lock:
            self._closed = True
            self._last_lost = None
            self.session.lose(ValueError("the cluster is closed"))
        self._keeper_waker.wake()

    def join(self) -> None:
        """Waits for `close` to finish, but not for a name lookup that libzmq is stuck in."""
        self._keeper.join(2 * _FAREWELL)

    def abandon(self) -> None:
        """In a forked child: refuses all use, and touches nothing that the parent owns."""
        self._make_lock()
        self._closed = True
        self._last_lost = None
        self._connection.disown()
        self.session.lost = ValueError(
            "this cluster was inherited through fork; call tt.connect() or tt.local() in the child"
        )

    def _make_lock(self) -> None:
        """An RLock only because it knows its owner, who would otherwise wait for itself."""
        self._lock = threading.RLock()
        self._is_locked_by_us: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def _wait(self, session: Session | None, started: float, ready: Callable[[], bool]) -> None:
        if self._is_locked_by_us():
            raise RuntimeError(_REENTERED)
        waker = own_waker()
        try:
            self._waiters.add(waker)
            while True:
                with self._lock:
                    if not self._closed:
                        self._begin()
                        self._pump(waker)
                        self._torn = False
                    if ready():
                        return
                    if session or self._closed:
                        (session or self.session).raise_if_lost()
                    if not self._welcomed and (error := self._hopeless(started)):
                        raise copy.copy(error)
                    fd = self._connection.fd
                waker.sleep(fd, _TICK, eager=self._clock <= started + _TICK)
        finally:
            self._waiters.discard(waker)

    # Everything from here on runs under the lock.

    def _hopeless(self, started: float) -> Exception | None:
        """Why a call that has wanted a welcome since `started` should give up, if it should."""
        endpoint, timeout = self.target.endpoint, self.target.timeout
        if self._refusal:
            return self._refusal
        if self.welcome is None and self._failed_handshakes >= _MAX_REFUSALS:
            return AuthenticationError(
                f"the worker at {endpoint} refused the token. Set token= or TELETENSOR_TOKEN to "
                "the one that the worker uses (by default, its ~/.config/teletensor/token)"
            )
        if self._clock < max(max(started, self._heard_at) + timeout, self._down_at) + _GRACE:
            return None
        if self.welcome is None:
            return ConnectError(
                f"{endpoint} did not answer as a teletensor worker in {timeout:g} s"
            )
        hint = (
            "; if it was restarted, its token may have changed" if self._failed_handshakes else ""
        )
        return WorkerLostError(f"the worker at {endpoint} has not answered for {timeout:g} s{hint}")

    def _begin(self) -> None:
        torn, self._torn = self._torn, True
        if torn:
            self._greet()

    def _connect(self) -> Connection:
        # Pausing keeps us from spinning against a port that accepts and closes at once.
        self._retry_at = self._clock + _TICK
        self._unclogged_at = self._clock
        return Connection(self._context, self.target.endpoint, self.target.keys, self._patience)

    def _fall(self) -> None:
        if self._welcomed:
            self._welcomed, self._down_at = False, self._clock

    def _greet(self) -> None:
        self._fall()
        if self.session.lost:
            self.session = Session()
        self.session.repair()
        self._send_hello()

    def _send_hello(self) -> None:
        session, self._greeted_at = self.session, self._clock
        hello = m.Hello(
            limits.VERSIONS, session.key, session.incarnation, session.take_ack(), self.target.lease
        )
        self._send(codec.encode(hello))

    def _send(self, frame: Frame) -> None:
        self._connection.send(frame)
        self.bytes_sent += len(frame)

    def _post(self, request: m.Request, payload: HostArray | None, reply: Pending | None) -> bool:
        """Returns False if the window is full."""
        session = self.session
        while session.cost_in_flight < self._window:
            fits = len(session.collected) <= limits.MAX_LIST_LENGTH
            if fits:
                frame = session.append(request, payload, reply)
            else:
                frame = session.append(m.Noop(), None, None)
            if self._welcomed:
                self._send(frame)
            if fits:
                return True
        return False

    def _pump(self, own: Waker | None = None) -> None:
        heard = False
        while (frame := self._connection.receive()) is not None:
            heard = True
            self._heard_at = self._clock
            self.bytes_received += len(frame)
            self._handle(frame)
            if self.session.unacknowledged_cost >= self._window // 4:
                self._send(codec.encode(m.Ack(self.session.take_ack())))
        if heard:
            for waker in tuple(self._waiters):
                if waker is not own:
                    waker.wake()

    def _handle(self, frame: Frame) -> None:
        try:
            message, payload = codec.decode_to_master(frame)
        except MalformedError as error:
            message = m.Closed(b"", "protocol", f"it sent a malformed message: {error}")
        session = self.session
        if isinstance(message, m.Reply):
            session.note_reply(message, payload)
        elif isinstance(message, m.Progress):
            session.note_done(message.done)
        elif isinstance(message, m.Chunk) or message.session not in (session.key, b""):
            pass  # It is not meant for a master, or is about a session that we have given up.
        elif isinstance(message, m.Welcome):
            self._resume(message)
        else:
            self._end(message)

    def _resume(self, welcome: m.Welcome) -> None:
        self.welcome, self.session.incarnation = welcome, welcome.incarnation
        self.ops, self._window = frozenset(welcome.ops), welcome.limits.window
        self._refusal, self._failed_handshakes = None, 0
        self._connection.has_ended()  # So that it knows what to disown, even if we fork at once.
        for frame in self.session.frames_after(welcome.received):
            self._send(frame)
        self._welcomed = True

    def _end(self, closed: m.Closed) -> None:
        endpoint = self.target.endpoint
        if self.session.incarnation is None:
            kind = ProtocolError if closed.code in ("version", "protocol") else ConnectError
            self._refusal = kind(f"cannot use the worker at {endpoint}: {closed.reason}")
            self._retry_at = self._clock + _GRACE  # Long enough for every waiter to see it.
            return
        loss = ProtocolError if closed.code == "protocol" else WorkerLostError
        if self.session.watches or self.session.cost_in_flight:
            self._last_lost = self.session
        self.session.lose(loss(f"the tensors on {endpoint} are lost: {closed.reason}"))
        self._greet()

    def _keep(self) -> None:
        last = time.monotonic()
        while not self._closed:
            self._keeper_waker.sleep(self._connection.monitor_fd, _TICK)
            with self._lock:
                now = time.monotonic()
                self._clock += min(now - last, _LONGEST_TICK)
                last = now
                # Out of memory or of files, we stay torn and try again. Every timeout needs us.
                with contextlib.suppress(MemoryError, OSError, zmq.ZMQError):
                    if not self._closed:
                        self._begin()
                        self._maintain()
                        self._torn = False
        self._hang_up()

    def _maintain(self) -> None:
        ended = self._connection.has_ended()
        self._pump()
        if not self._connection.is_clogged():
            self._unclogged_at = self._clock
        if not self._welcomed and (how := self.target.exited()):
            self._closed = True
            self.session.lose(WorkerLostError(f"the worker at {self.target.endpoint} {how}"))
            return
        if ended or self._refusal or self._silent_since(self._unclogged_at):
            self._fall()
            if self._clock >= self._retry_at:
                self._reconnect()
        elif self._connection.is_up and self._silent_since(self._greeted_at):
            self._send_hello()  # A hello that was late on an old connection can displace ours.
        elif self._welcomed and self.session.collected:
            self._post(m.Noop(), None, None)
        elif self._welcomed and self.session.unacknowledged_cost:
            self._send(codec.encode(m.Ack(self.session.take_ack())))
        self._pump()

    def _silent_since(self, moment: float) -> bool:
        return self._clock > max(moment, self._heard_at) + self._patience

    def _reconnect(self) -> None:
        old, self._connection = self._connection, self._connect()
        self._failed_handshakes += old.refused
        self._refusal = None
        old.close()
        self._greet()

    def _hang_up(self) -> None:
        """Gives the worker a moment to confirm our goodbye. Nobody else uses the socket by now."""
        self._send(codec.encode(m.Bye()))
        reachable = self._clock < self._heard_at + self.target.timeout and not self.target.exited()
        deadline = time.monotonic() + (_FAREWELL if reachable and self.session.incarnation else 0)
        while time.monotonic() < deadline and not self._hears_goodbye():
            if self._connection.has_ended():
                self._connection.close()
                time.sleep(_TICK)
                self._connection = self._connect()
                self._send_hello()
                self._send(codec.encode(m.Bye()))
            else:
                self._keeper_waker.sleep(self._connection.fd, _TICK)
        self._connection.close()
        self._context.destroy(linger=0)

    def _hears_goodbye(self) -> bool:
        while (frame := self._connection.receive()) is not None:
            with contextlib.suppress(MalformedError):
                if isinstance(codec.decode_to_master(frame)[0], m.Closed):
                    return True
        return False
