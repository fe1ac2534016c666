"""A lasting link to one worker, for any number of threads and asyncio tasks.

Invariants:

- The channel is changed only under `_lock`, which nobody holds while waiting.
- Threads send and receive for themselves, since handing over to another Python thread can take
  5 ms. Any use of the socket may swallow the edge that a sleeper waits for, so whoever uses it
  while others wait also reads it empty, and wakes them if anything came.
- The background thread does what no caller is there to do. It maintains the channel and its
  clock, sends a batch that nothing has followed, and receives for asyncio tasks.
- Between ticks, one of a cluster's background threads sends all of its batches: see `Courier`.
"""

import contextlib
import copy
import operator
import threading
import time
from collections.abc import Callable, Sequence

import zmq

from teletensor._base.errors import Error, ProtocolError
from teletensor._client import contexts, recording
from teletensor._client.channel import FAREWELL, TICK, Channel, Target
from teletensor._client.session import Attachment, Pending, Session
from teletensor._client.waker import TaskWaker, Waker, own_waker
from teletensor_protocol import messages as m
from teletensor_protocol import polling
from teletensor_protocol.codec import Frame
from teletensor_protocol.schema import tag

_LONGEST_TICK = 0.5  # A longer one means that this process was not running.
_BATCH_SECONDS = 0.005
REENTERED = (
    "a signal handler or a finalizer used teletensor in the middle of another teletensor call; "
    "let it set a flag or raise instead"
)


class Courier:
    """Which of a cluster's links have a batch, and whose background thread is to send them.

    If each napped for its own, waking them and passing the GIL round would cost a caller with many
    workers more than its calls do. Each still sends its own at every tick, so no race loses one.
    """

    def __init__(self) -> None:
        self.due: set[Link] = set()
        self.link: Link | None = None


class Link:
    def __init__(self, target: Target) -> None:
        self.target = target
        contexts.check_descriptors()
        self._background_waker = Waker()
        self.channel = Channel(target)
        self.round_trips = 0
        self.neighbours: Sequence[Channel] = ()  # Those of the cluster's other workers.
        # The cluster's links whose batch another worker needs. Whoever waits sends those first.
        self.needed: set[Link] = set()
        self.courier = Courier()  # The cluster's, once it joins one.
        self._make_lock()
        # For each of the cluster's locks, whether the calling thread holds it.
        self.held: Sequence[Callable[[], bool]] = (self.is_locked_by_us,)
        self._waiters: set[Waker | TaskWaker] = set()
        self._tasks: set[TaskWaker] = set()
        self._background = threading.Thread(
            target=self._run_in_background, name="teletensor-link", daemon=True
        )
        self._background.start()

    @property
    def bytes_sent(self) -> int:
        return self.channel.bytes_sent

    @property
    def bytes_received(self) -> int:
        return self.channel.bytes_received

    def live_session(self, started: float | None = None) -> Session:
        """The session for new tensors. Waits while we do not know whether the old one survives.

        The timeout counts from `started` on the channel's clock, so that waits for many overlap.
        """
        channel = self.channel
        if not channel.welcomed or channel.session.lost:
            started = channel.clock if started is None else started
            self._wait(None, started, lambda: channel.welcomed and not channel.session.lost)
        return channel.session

    def session_to_synchronize(self) -> Session:
        """A lost one, if nobody has heard of its loss. Never waits."""
        lost = self.channel.last_lost
        return lost if lost and not lost.told else self.channel.session

    def expect(self) -> Pending:
        return Pending(self.channel.clock)

    def submit(
        self,
        session: Session,
        request: m.Request,
        attachment: Attachment = None,
        reply: Pending | None = None,
        batched: bool = False,
    ) -> None:
        """Sends a command, or queues it while the worker is away. Waits only for the window.

        A `batched` one goes with the next that is not, or within _BATCH_SECONDS.
        """
        while not self.try_submit(session, request, attachment, reply, batched):
            self._wait_for_window(session, reply.since if reply else self.channel.clock)

    def try_submit(
        self,
        session: Session,
        request: m.Request,
        attachment: Attachment = None,
        reply: Pending | None = None,
        batched: bool = False,
    ) -> bool:
        """Never waits. Returns False if the window is full or the session is lost."""
        if self.is_locked_by_us():
            raise RuntimeError(REENTERED)
        if recording.active and (recorder := recording.current()):
            recorder.notice(request)
        channel = self.channel
        if type(request) in channel.lacks:
            raise ProtocolError(
                f"the worker at {self.target.endpoint} has no {tag(type(request))} request; "
                "upgrade teletensor on that worker"
            )
        with self._lock:
            if session.lost:
                return False
            if channel.in_use:
                channel.begin()
            channel.in_use = True
            if self.neighbours:
                channel.name_caller()
            posted = channel.post(request, attachment, reply)
            if not (batched and posted):
                channel.flush()
            elif channel.batch and self not in self.courier.due:
                self._call_courier()
            if self._waiters:
                self._pump()
            channel.in_use = False
        return posted

    def try_submit_all(self, session: Session, requests: Sequence[m.Request]) -> bool:
        """`try_submit` of batched commands that every worker has, in a fraction of the time.

        It takes all or none. The caller sees to it that it neither traces nor holds our lock.
        """
        channel = self.channel
        with self._lock:
            if session.lost:
                return False
            if channel.in_use:
                channel.begin()
            channel.in_use = True
            channel.name_caller()
            posted = channel.post_all(requests)
            if channel.batch and self not in self.courier.due:
                self._call_courier()
            if self._waiters:
                self._pump()
            channel.in_use = False
        return posted

    def submit_if_room(self, request: m.Request) -> None:
        """For a command that must neither wait nor raise, whatever has become of the worker."""
        session = self.channel.session
        if session.incarnation:
            with contextlib.suppress(Error, ValueError):
                self.try_submit(session, request)

    def wait_for_room(self, session: Session) -> None:
        if not session.has_room():
            self._wait_for_window(session, self.channel.clock)

    def wait(self, session: Session, reply: Pending) -> tuple[m.Result, Frame]:
        if reply.answer is None and polling.HAS_SPARE_CORES:
            self._peek(session, reply)
        if reply.answer is None:
            polls = polling.POLLS_IN_BULK or reply.into is None
            self._wait(session, reply.since, reply.is_answered, polls)
        assert reply.answer is not None
        return reply.answer

    def linger(self, reply: Pending, deadline: float) -> None:
        """Waits for a reply that we can do without, until a tick past `deadline` at most."""
        self._wait(None, reply.since, lambda: reply.is_answered() or time.monotonic() >= deadline)

    async def wait_async(self, session: Session, reply: Pending | None) -> None:
        """Returns once `wait` for the reply would not block, or with none, `submit`."""
        ready = reply.is_answered if reply else session.has_room
        started = reply.since if reply else self.channel.clock
        if ready():
            return
        self.refuse_reentry()
        self._send_needed()
        waker = TaskWaker(ready)
        try:
            self._waiters.add(waker)
            self._tasks.add(waker)
            self._background_waker.wake()
            while not self._is_ready(session, started, ready, waker):
                await waker.sleep(TICK)
        finally:
            self._waiters.discard(waker)
            self._tasks.discard(waker)

    def refuse_reentry(self) -> None:
        """The code under a signal handler may hold back what one worker needs from another."""
        if any(map(operator.call, self.held)):
            raise RuntimeError(REENTERED)

    def close(self) -> None:
        """Starts to end the session, so that the worker frees its tensors at once."""
        if self.channel.closed:
            return
        if self.is_locked_by_us():
            raise RuntimeError(REENTERED)
        with self._lock:
            self.channel.closed = True
            self.channel.last_lost = None
            self.channel.session.lose(ValueError("the cluster is closed"))
        self._background_waker.wake()

    def join(self) -> None:
        """Waits for `close` to finish."""
        self._background.join(2 * FAREWELL)

    def abandon(self) -> None:
        """In a forked child: refuses all use, and touches nothing that the parent owns."""
        self._make_lock()
        self.channel.closed = True
        self.channel.last_lost = None
        self.channel.connection.disown()
        if self.target.lane:
            self.target.lane.close()
        self.channel.session.lose(
            ValueError(
                "this cluster was inherited through fork; call tt.connect() or tt.local() in the "
                "child"
            )
        )

    def _make_lock(self) -> None:
        """An RLock only because it knows its owner, who would otherwise wait for itself."""
        self._lock = threading.RLock()
        self.is_locked_by_us: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def _peek(self, session: Session, reply: Pending) -> None:
        """Takes the answer from a local worker's board if it shows up there soon.

        The rest of receiving it is left to whoever next reads the lane. So that must not matter
        to the shared memory that a read holds, nor to the way that the next commands take.
        """
        channel, board = self.channel, session.shared and session.shared.board
        if not board or reply.into or reply.slot or self.needed or self.is_locked_by_us():
            return
        if self._is_ready(session, reply.since, reply.is_answered, None) or not channel.is_on_lane:
            return
        for frame in board.watch((*channel.lane_fds, channel.connection.fd)):
            if frame:
                channel.note_shown(frame, reply)
            if reply.answer:
                return

    def _wait_for_window(self, session: Session, started: float) -> None:
        self._wait(session, started, session.has_room, polls=polling.POLLS_IN_BULK)

    def _wait(
        self, session: Session | None, started: float, ready: Callable[[], bool], polls: bool = True
    ) -> None:
        if self.is_locked_by_us():
            raise RuntimeError(REENTERED)
        if self.needed:
            self._send_needed()
        channel, waker = self.channel, own_waker()
        usual = polling.AWAKE_FOR_LOCAL_SECONDS if channel.lane else polling.AWAKE_SECONDS
        try:
            self._waiters.add(waker)
            has_slept = False
            while not self._is_ready(session, started, ready, waker):
                if has_slept:  # Most waits end sooner, and need not ask every link's lock.
                    self.refuse_reentry()
                has_slept = True
                awake = usual if polls and channel.clock <= started + TICK else 0
                waker.sleep(channel.connection.fd, TICK, channel.lane_fds, awake=awake)
        finally:
            self._waiters.discard(waker)

    def _send_needed(self) -> None:
        for link in tuple(self.needed):
            self.needed.discard(link)
            link._send_batch()

    def _send_batch(self) -> None:
        channel = self.channel
        if channel.batch and not self.is_locked_by_us():
            with self._lock:
                if not channel.closed:
                    channel.begin()
                    channel.flush()
                    if self._waiters:
                        self._pump()
                    channel.in_use = False

    def _call_courier(self) -> None:
        courier = self.courier
        courier.due.add(self)
        if courier.link is None:
            courier.link = self
            self._background_waker.wake()

    def _send_due(self, courier: Courier) -> None:
        """The courier stays on for one more nap, in case more batches follow."""
        if not courier.due:
            courier.link = None
        for link in tuple(courier.due):
            courier.due.discard(link)
            with contextlib.suppress(MemoryError, OSError, zmq.ZMQError):
                link._send_batch()

    def _is_ready(
        self,
        session: Session | None,
        started: float,
        ready: Callable[[], bool],
        own: Waker | TaskWaker | None,
    ) -> bool:
        """Receives what has come. Raises if there is no point in waiting any longer."""
        channel = self.channel
        with self._lock:
            if not channel.closed:
                if channel.in_use:
                    channel.begin()
                channel.in_use = True
                self._pump(own, ready)
                channel.in_use = False
            if ready():
                return True
            if session or channel.closed:
                (session or channel.session).raise_if_lost()
            if not channel.welcomed and (error := channel.reason_to_give_up(started)):
                raise copy.copy(error)
            return False

    def _pump(self, own: object = None, enough: Callable[[], bool] | None = None) -> None:
        """Reads the socket empty, or, if `own` is the only waiter, until it has `enough`."""
        heard = False
        while self.channel.receive():
            if own and enough and len(self._waiters) == 1 and enough():
                return
            heard = True
        if heard:
            for waker in tuple(self._waiters):
                if waker is not own:
                    waker.wake()

    def _run_in_background(self) -> None:
        channel, last, due = self.channel, time.monotonic(), 0.0
        while not channel.closed:
            if (courier := self.courier).due and courier.link is None:
                courier.link = self
            stirred = self._background_waker.sleep(
                channel.connection.monitor_fd,
                _BATCH_SECONDS if courier.link is self else TICK,
                (channel.connection.fd, *channel.lane_fds) if self._tasks else (),
            )
            with self._lock:
                now = time.monotonic()
                channel.clock += min(now - last, _LONGEST_TICK)
                last = now
                # Out of memory or of files, we stay in_use and try again. Every timeout needs us.
                with contextlib.suppress(MemoryError, OSError, zmq.ZMQError):
                    if channel.closed:
                        break
                    channel.begin()
                    if stirred or now >= due:
                        due = now + TICK / 2
                        self._pump()
                        channel.maintain()
                        for other in self.neighbours:
                            if other.is_absent:
                                channel.report_absence(other)
                    channel.flush()
                    if self._waiters:
                        self._pump()
                    channel.in_use = False
            if (courier := self.courier).link is self:
                self._send_due(courier)
        if self.courier.link is self:
            self.courier.link = None
        with contextlib.suppress(MemoryError, OSError, zmq.ZMQError):
            channel.hang_up(lambda fd: self._background_waker.sleep(fd, TICK))
        channel.release()
        self._background_waker.close()
