"""A lasting link to one worker, for any number of threads and asyncio tasks.

Invariants:

- The line is changed only under `_lock`, which nobody holds while waiting.
- Threads send and receive for themselves, since handing over to another Python thread can take
  5 ms. Any use of the socket may swallow the edge that a sleeper waits for, so whoever uses it
  while others wait also reads it empty, and wakes them if anything came.
- The keeper thread does what no caller is there to do. It maintains the line and its clock, sends
  a batch that nothing has followed, and receives for asyncio tasks.
"""

import contextlib
import copy
import threading
import time
from collections.abc import Callable

import zmq

from teletensor._errors import Error
from teletensor._link.line import FAREWELL, TICK, Line, Target
from teletensor._link.session import Cargo, Pending, Session
from teletensor._link.waker import TaskWaker, Waker, own_waker
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame

_LONGEST_TICK = 0.5  # A longer one means that this process was not running.
_BATCH_SECONDS = 0.005
_REENTERED = (
    "a signal handler or a finalizer used teletensor in the middle of another teletensor call; "
    "let it set a flag or raise instead"
)


class Link:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.line = Line(target)
        self.round_trips = 0
        self._make_lock()
        self._waiters: set[Waker | TaskWaker] = set()
        self._tasks: set[TaskWaker] = set()
        self._short_naps = 0  # How many more the keeper is to take, for a batch's sake.
        self._keeper_waker = Waker()
        self._keeper = threading.Thread(target=self._keep, name="teletensor-link", daemon=True)
        self._keeper.start()

    @property
    def bytes_sent(self) -> int:
        return self.line.bytes_sent

    @property
    def bytes_received(self) -> int:
        return self.line.bytes_received

    def live_session(self) -> Session:
        """The session for new tensors. Waits while we do not know whether the old one survives."""
        line = self.line
        if not line.welcomed or line.session.lost:
            self._wait(None, line.clock, lambda: line.welcomed and not line.session.lost)
        return line.session

    def session_to_synchronize(self) -> Session:
        """A lost one, if nobody has heard of its loss. Never waits."""
        lost = self.line.last_lost
        return lost if lost and not lost.told else self.line.session

    def expect(self) -> Pending:
        return Pending(self.line.clock)

    def submit(
        self,
        session: Session,
        request: m.Request,
        cargo: Cargo = None,
        reply: Pending | None = None,
        batched: bool = False,
    ) -> None:
        """Sends a command, or queues it while the worker is away. Waits only for the window.

        A `batched` one goes with the next that is not, or within _BATCH_SECONDS.
        """
        if self._is_locked_by_us():
            raise RuntimeError(_REENTERED)
        line = self.line
        while True:
            with self._lock:
                if not session.lost:
                    line.begin()
                    posted = line.post(request, cargo, reply)
                    if batched and posted:
                        if not self._short_naps:
                            self._keeper_waker.wake()
                        self._short_naps = 2  # One for this batch, and one in case more follow.
                    else:
                        line.flush()
                    if self._waiters:
                        self._pump()
                    line.torn = False
                    if posted:
                        return
            self._wait(session, reply.since if reply else line.clock, session.has_room)

    def submit_if_room(self, request: m.Request) -> None:
        """For a command that must neither wait nor raise, whatever has become of the worker."""
        session = self.line.session
        if session.incarnation and session.has_room():
            with contextlib.suppress(Error, ValueError):
                self.submit(session, request)

    def wait(self, session: Session, reply: Pending) -> tuple[m.Result, Frame]:
        if reply.answer is None:
            self._wait(session, reply.since, reply.is_answered)
        assert reply.answer is not None
        return reply.answer

    async def wait_async(self, session: Session, reply: Pending | None) -> None:
        """Returns once `wait` for the reply would not block, or with none, `submit`."""
        ready = reply.is_answered if reply else session.has_room
        started = reply.since if reply else self.line.clock
        if ready():
            return
        waker = TaskWaker(ready)
        try:
            self._waiters.add(waker)
            self._tasks.add(waker)
            self._keeper_waker.wake()
            while not self._is_ready(session, started, ready, waker):
                await waker.sleep(TICK)
        finally:
            self._waiters.discard(waker)
            self._tasks.discard(waker)

    def close(self) -> None:
        """Starts to end the session, so that the worker frees its tensors at once."""
        if self.line.closed:
            return
        if self._is_locked_by_us():
            raise RuntimeError(_REENTERED)
        with self._lock:
            self.line.closed = True
            self.line.last_lost = None
            self.line.session.lose(ValueError("the cluster is closed"))
        self._keeper_waker.wake()

    def join(self) -> None:
        """Waits for `close` to finish, but not for a name lookup that libzmq is stuck in."""
        self._keeper.join(2 * FAREWELL)

    def abandon(self) -> None:
        """In a forked child: refuses all use, and touches nothing that the parent owns."""
        self._make_lock()
        self.line.closed = True
        self.line.last_lost = None
        self.line.connection.disown()
        self.line.session.lose(
            ValueError(
                "this cluster was inherited through fork; call tt.connect() or tt.local() in the "
                "child"
            )
        )

    def _make_lock(self) -> None:
        """An RLock only because it knows its owner, who would otherwise wait for itself."""
        self._lock = threading.RLock()
        self._is_locked_by_us: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def _wait(self, session: Session | None, started: float, ready: Callable[[], bool]) -> None:
        if self._is_locked_by_us():
            raise RuntimeError(_REENTERED)
        line, waker = self.line, own_waker()
        try:
            self._waiters.add(waker)
            while not self._is_ready(session, started, ready, waker):
                waker.sleep(line.connection.fd, TICK, eager=line.clock <= started + TICK)
        finally:
            self._waiters.discard(waker)

    def _is_ready(
        self,
        session: Session | None,
        started: float,
        ready: Callable[[], bool],
        own: Waker | TaskWaker,
    ) -> bool:
        """Receives what has come. Raises if there is no point in waiting any longer."""
        line = self.line
        with self._lock:
            if not line.closed:
                line.begin()
                self._pump(own, ready)
                line.torn = False
            if ready():
                return True
            if session or line.closed:
                (session or line.session).raise_if_lost()
            if not line.welcomed and (error := line.hopeless(started)):
                raise copy.copy(error)
            return False

    def _pump(self, own: object = None, enough: Callable[[], bool] | None = None) -> None:
        """Reads the socket empty, or, if `own` is the only waiter, until it has `enough`."""
        heard = False
        while self.line.receive():
            if enough and len(self._waiters) == 1 and enough():
                return
            heard = True
        if heard:
            for waker in tuple(self._waiters):
                if waker is not own:
                    waker.wake()

    def _keep(self) -> None:
        line, last, due = self.line, time.monotonic(), 0.0
        while not line.closed:
            stirred = self._keeper_waker.sleep(
                line.connection.monitor_fd,
                _BATCH_SECONDS if self._short_naps else TICK,
                also=line.connection.fd if self._tasks else None,
            )
            with self._lock:
                now = time.monotonic()
                line.clock += min(now - last, _LONGEST_TICK)
                last = now
                self._short_naps = max(self._short_naps - 1, 0)
                # Out of memory or of files, we stay torn and try again. Every timeout needs us.
                with contextlib.suppress(MemoryError, OSError, zmq.ZMQError):
                    if line.closed:
                        break
                    line.begin()
                    if stirred or now >= due:
                        due = now + TICK / 2
                        self._pump()
                        line.maintain()
                    line.flush()
                    if self._waiters:
                        self._pump()
                    line.torn = False
        line.hang_up(lambda fd: self._keeper_waker.sleep(fd, TICK))
        self._keeper_waker.close()
