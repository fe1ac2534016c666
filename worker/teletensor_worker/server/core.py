"""The worker without its sockets: frames in, frames out, and whose turn it is.

Not thread-safe. `Job.run` and `tidy` may be slow, and may run while another thread calls `receive`
or `tick`. That is why a session that ends has its memory freed by a later `take`, not at once.
"""

import contextlib
import enum
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, cast

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, Header, Packet
from teletensor_protocol.messages.status import Status
from teletensor_protocol.schema import MalformedError
from teletensor_worker.backends.base import Backend
from teletensor_worker.executor.express import Express, Recipes, Run
from teletensor_worker.executor.jobs import Job, Streak
from teletensor_worker.executor.plan import Planner
from teletensor_worker.executor.programs import Compiler
from teletensor_worker.executor.session import Session
from teletensor_worker.executor.workspace import DONE, PAUSED, Outcome, Workspace
from teletensor_worker.ops import scratch
from teletensor_worker.runtime.memory import Allocator, Budget
from teletensor_worker.runtime.storages import Storages
from teletensor_worker.server import terms
from teletensor_worker.server.stores import Stores
from teletensor_worker.server.terms import Policy
from teletensor_worker.services.status import Monitor
from teletensor_worker.services.transfers import (
    Dial,
    Passages,
    RetiredPassages,
    SessionTransfers,
    refuse_pull,
)

log = logging.getLogger(__name__)

_REST_SECONDS = 2.0  # With no tensor made or freed.
_MOST_ASIDE = 32  # Each takes a thread, for which libraries keep handles. Any more wait in place.


class Delivery(enum.Enum):
    SENT = enum.auto()
    FULL = enum.auto()  # Connected, but not reading. Try again later.
    GONE = enum.auto()


def _is_batch(header: Header) -> bool:
    return type(header) is tuple and header[:1] == ("batch",)


class Lock(Protocol):
    def acquire(self) -> object: ...
    def release(self) -> None: ...


class Core:
    def __init__(
        self,
        backend: Backend,
        policy: Policy,
        send: Callable[[bytes, Packet], Delivery],
        dial: Dial = lambda source: None,
    ) -> None:
        self.backend = backend
        self._policy = policy
        self._deliver = send
        self._dial = dial
        self._now = 0.0
        self.running: Session | None = None  # Whose command the serving thread is in.
        self._aside = 0  # How many commands are.
        self.is_due_to_rest = False  # `tidy` should be called even if messages keep coming.
        self._rest_at, self._usage = 0.0, (0, 0)
        self._budget = scratch.room.budget = Budget("the worker", policy.memory_limit)
        scratch.room.is_strict = policy.strict_memory
        self._planner = Planner(backend)
        self._compiler = Compiler(self._planner)
        self._recipes = Recipes(self._planner)
        self._incarnation = secrets.token_bytes(16)
        self._names = (f"client {number}" for number in itertools.count(1))
        self._by_key: dict[bytes, Session] = {}
        self._lane_key = b""  # Of the session that has the lane.
        self._by_route: dict[bytes, Session] = {}
        self._by_public_name: dict[bytes, Session] = {}
        self._transfers: dict[Session, SessionTransfers] = {}
        self._turns: dict[Session, None] = {}  # Those with queued commands, next in turn first.
        self.backed_up: set[Session] = set()  # Those whose connections were full.
        self._behind: set[SessionTransfers] = set()  # Those that have to catch up.
        self._ended: list[tuple[Session, SessionTransfers]] = []
        self._retired = RetiredPassages()
        self._stores = Stores(policy, self._planner, self._budget)
        self.monitor = Monitor(
            backend, self._budget, self._stores.catalog, lambda: list(self._by_key.values())
        )
        self._totals = self.monitor.totals

    def receive(
        self, route: bytes, packet: Packet, is_guest: bool = False, lock: Lock | None = None
    ) -> None:
        """Takes one message from the connection called `route`.

        Given the `lock` that it holds, the serving thread may run the message's commands at once.
        """
        self._totals.bytes_received += len(packet)
        session = None if is_guest else self._by_route.get(route)
        try:
            header, payload = codec.split(packet)
            if session and not payload:
                is_free = lock and not (self._turns or self._ended or session.is_held_back)
                if (is_free or _is_batch(header)) and (headers := session.claim(header)):
                    nbytes = max(len(packet) - codec.BATCH_OVERHEAD, 0)
                    if lock and is_free:
                        return self._hurry(session, headers, nbytes, lock)
                    session.enqueue(headers, nbytes)
                    self._turns[session] = None
                    return None
            message = codec.parse_to_worker(header)
            if type(message) is m.Pull:
                self._pull(route, message)
            elif type(message) is m.Hello and not is_guest:
                self._greet(route, message)
            elif session is None:
                pass  # Left over from a connection that has been replaced.
            elif type(message) is m.Batch:
                # It must cost no more than the client reckons that its commands would alone.
                nbytes = max(len(packet) - codec.BATCH_OVERHEAD, 0)
                self._accept(session, message.messages, b"", nbytes)
            elif isinstance(message, m.Command | m.Ack):
                self._accept(session, (message,), payload, len(packet))
            elif type(message) is m.Absent:
                self._transfers[session].note_absence(message.session)
            else:
                self._end(session, "bye", "the client closed it")
        except MalformedError as error:
            if session is None:
                self._send(route, codec.encode(m.Closed(b"", "protocol", str(error))))
            else:
                self._end(session, "protocol", str(error))

    def receive_by_lane(self, packet: bytes, lock: Lock | None = None) -> bool:
        """Returns whether nothing is left to run."""
        if not self._lane_key:
            self._lane_key = packet
        elif session := self._by_key.get(self._lane_key):
            session.lane = self._policy.lane
            self.receive(session.route, packet, False, lock)
        return not self._turns

    def take(self) -> Job | Streak | None:
        """The next command to run, taking clients in turn. Hand its outcome to `finish`."""
        if self._ended:
            self.release_ended()
        if self._behind:
            self._catch_up()
        for session in self._turns:
            if job := session.next_job():
                return job
        return None

    @property
    def is_compiling(self) -> bool:
        """Whether a client waits for another thread, whose end no socket will announce."""
        turns = self._turns
        is_awaiting = bool(turns) and any(session.workspace.programs.awaited for session in turns)
        return is_awaiting or self._aside > 0

    def can_set_aside(self, session: Session) -> bool:
        """There must be room to copy the tables that it reads, as a change to them would."""
        borrowed = {storage.block for storage in session.workspace.storages.pinned}
        nbytes = sum(block.nbytes for block in borrowed if block)
        return self._aside < _MOST_ASIDE and nbytes <= self._budget.limit - self._budget.used

    @contextlib.contextmanager
    def set_aside(self, session: Session) -> Iterator[None]:
        """Lets jobs of other sessions run in the middle of the running one."""
        session.is_aside, self.running = True, None
        self._aside += 1
        try:
            with self.backend.gpu.lent() if self.backend.gpu else contextlib.nullcontext():
                yield
        finally:
            self._aside -= 1
            session.is_aside, self.running = False, session

    def release_ended(self) -> None:
        """Frees what ended sessions held. No job may be running, except aside."""
        for session, transfers in [each for each in self._ended if not each[0].is_aside]:
            self._ended.remove((session, transfers))
            transfers.outlet.close()
            session.workspace.close()

    def finish(self, job: Job | Streak, outcome: Outcome | Run) -> None:
        """`outcome` is what the job's `run` has returned."""
        session = job.session
        if session.has_ended:
            return
        del self._turns[session]
        if isinstance(job, Streak):
            return self._finish_streak(session, job.headers, session.dequeue(), cast(Run, outcome))
        assert type(outcome) is Outcome
        if outcome is PAUSED:
            self._turns[session] = None
            return
        kind = type(session.next_request)
        # Or a watcher would hide, from the metrics, that the worker is stuck.
        self._totals.commands += kind is not Status
        reply = session.finish(job, outcome)
        if kind is m.Offer or kind is m.Take:
            self._note_if_behind(self._transfers[session])
        self._conclude(session, outcome, reply)

    def _hurry(self, session: Session, headers: Sequence[Header], nbytes: int, lock: Lock) -> None:
        self.running = session
        lock.release()
        try:
            run = session.express.run(headers, False)
        finally:
            self.running = None
            lock.acquire()
        if not session.has_ended:
            self._finish_streak(session, headers, nbytes, run)

    def _finish_streak(
        self, session: Session, headers: Sequence[Header], nbytes: int, run: Run
    ) -> None:
        count, last = run
        self._totals.commands += count
        if isinstance(last, MalformedError):
            self._end(session, "protocol", str(last))
            return
        reply = session.finish_streak(headers, nbytes, count, last)
        if reply or last is not DONE or session.queue or session.outbox:
            self._conclude(session, last, reply)

    def _conclude(self, session: Session, outcome: Outcome, reply: Packet | None) -> None:
        if reply:
            if session.lane and self._policy.board:
                self._policy.board.show(reply)
            if session.lane and session.lane.send(reply):
                self._totals.bytes_sent += len(reply)
            else:
                session.outbox.append(reply)
        if session.outbox:
            self._flush(session)
        if type(outcome.result) is m.Failure:
            self._totals.failures[outcome.result.kind] += 1
        if session.has_work:
            self._turns[session] = None

    def receive_chunks(self) -> None:
        """Reads the connections to other workers."""
        for transfers in self._transfers.values():
            transfers.receive()

    def tidy(self) -> None:
        """For idle moments, since it waits for the device. Raises DeviceLostError.

        A kernel fails after its launch has returned, so nothing else may ever find out.
        """
        self.backend.synchronize()
        self._stores.tidy()
        self._retired.tidy()
        for transfers in list(self._transfers.values()):
            transfers.tidy()
        if not self._by_key:
            self._compiler.stage.release()
        # While it rests, it also gives back the scratch of ops that have made no tensor.
        is_resting = not self._by_key or self._now >= self._rest_at
        self.backend.trim(0 if is_resting else self._budget.limit)
        self.is_due_to_rest = False

    def retry_sends(self) -> None:
        """Offers frames again to connections that were full."""
        for session in list(self.backed_up):
            self._flush(session)

    def tick(self, now: float) -> None:
        """Finds out who is still connected, and ends the sessions whose lease has run out."""
        self.is_due_to_rest |= self._now < self._rest_at <= now
        self._now = now
        if (usage := (self._budget.charges, self._budget.used)) != self._usage:
            self._usage, self._rest_at = usage, now + _REST_SECONDS
        for session in list(self._by_key.values()):
            transfers = self._transfers[session]
            session.overtaking.tick()
            transfers.tick(now, session.settled, session.done, session.awaited)
            transfers.outlet.tick(now, session.lease, m.Progress(session.done))
            self._note_if_behind(transfers)
            if not session.outbox:
                session.announce_progress()
            if self._flush(session) is not Delivery.GONE:
                session.gone_since = None
            elif session.gone_since is None:
                session.gone_since = now
                log.info("%s is gone; its lease is %g s", session.name, session.lease)
            elif now - session.gone_since >= session.lease:
                self._end(session, "expired", "its lease ran out")

    def close(self, code: m.ClosedCode, reason: str) -> None:
        for session in list(self._by_key.values()):
            self._end(session, code, reason)

    def _accept(
        self, session: Session, messages: Sequence[m.Command | m.Ack], payload: Frame, nbytes: int
    ) -> None:
        was_idle = session.is_idle
        session.accept(messages, payload, nbytes)
        if not session.queue:
            return
        self._turns[session] = None
        # A status touches no tensor, and is most wanted while another client's op is running.
        is_status = was_idle and type(session.next_request) is Status
        if is_status and type(job := session.next_job()) is Job and not job.command.freed:
            self.finish(job, job.run())

    def _pull(self, route: bytes, pull: m.Pull) -> None:
        session = self._by_public_name.get(pull.session)
        if session is None:
            refuse_pull(route, pull, "the session there has ended", self._sent)
            return
        if session.gone_since is not None and self._now - session.gone_since > pull.patience:
            if not pull.can_wait:
                refuse_pull(route, pull, "it has lost its connection to the master", self._sent)
                return
            self._send(route, codec.encode(m.Absent(pull.session)))
        self._transfers[session].outlet.pull(route, pull)
        self._note_if_behind(self._transfers[session])

    def _note_if_behind(self, transfers: SessionTransfers) -> None:
        if transfers.is_behind:
            self._behind.add(transfers)

    def _catch_up(self) -> None:
        for session, transfers in self._transfers.items():
            if transfers in self._behind and not session.is_aside:
                transfers.catch_up()
        self._behind = {transfers for transfers in self._behind if transfers.is_behind}

    def _send(self, route: bytes, packet: Packet) -> Delivery:
        delivery = self._deliver(route, packet)
        if delivery is Delivery.SENT:
            self._totals.bytes_sent += len(packet)
        return delivery

    def _sent(self, route: bytes, packet: Packet) -> bool:
        return self._send(route, packet) is Delivery.SENT

    def _greet(self, route: bytes, hello: m.Hello) -> None:
        if refusal := self._refusal(route, hello):
            self._send(route, codec.encode(m.Closed(hello.session, *refusal)))
            return
        session = self._by_key.get(hello.session) or self._open(hello.session)
        self._by_route.pop(session.route, None)
        self._by_route[route] = session
        session.lease = min(hello.lease, self._policy.max_lease)
        session.acknowledge(hello.ack)
        welcome = terms.welcome(hello, session, self._incarnation, self.backend, self._policy)
        session.resume(route, codec.encode(welcome))
        self._flush(session)

    def _refusal(self, route: bytes, hello: m.Hello) -> tuple[m.ClosedCode, str] | None:
        if refusal := terms.check_hello(route, hello):
            return refusal
        if route in self._by_route and self._by_route[route].key != hello.session:
            return "protocol", "this connection has a session already"
        if hello.session in self._by_key:
            return None
        if hello.incarnation == self._incarnation:
            return "expired", "the lease ran out while the client was away"
        if hello.incarnation is not None:
            return "restarted", "the worker was restarted"
        if len(self._by_key) >= limits.MAX_CLIENTS and not self._evict():
            return "busy", f"the worker has {limits.MAX_CLIENTS} clients already"
        return None

    def _evict(self) -> bool:
        """Cuts short the lease of one session that has nothing to lose, if there is one."""
        vacant = next((session for session in self._by_key.values() if session.is_vacant), None)
        if vacant is not None:
            self._end(vacant, "expired", "it held nothing, and its place was needed")
        return vacant is not None

    def _open(self, key: bytes) -> Session:
        budget = Budget("this client", self._policy.client_memory_limit)
        storages = Storages(self.backend, Allocator(self.backend, self._budget, budget))
        passages = Passages(self.backend.passage, self._retired)
        services = (passages, *self._stores.services(storages), self.monitor)
        workspace = Workspace(
            self._planner, self._compiler, storages, services, self._policy.shared
        )
        transfers = SessionTransfers(workspace, self._planner, passages, self._dial, self._sent)
        session = Session(
            key,
            next(self._names),
            workspace,
            Express(self._recipes, workspace, self._turns),
            transfers,
        )
        self._transfers[session] = transfers
        self._by_key[key] = self._by_public_name[session.public_name] = session
        log.info("%s connected", session.name)
        return session

    def _end(self, session: Session, code: m.ClosedCode, reason: str) -> None:
        log.info("the session of %s ended: %r", session.name, reason)
        session.has_ended = True
        del self._by_key[session.key], self._by_route[session.route]
        del self._by_public_name[session.public_name]
        transfers = self._transfers.pop(session)
        transfers.hang_up()
        self._behind.discard(transfers)
        self._turns.pop(session, None)
        self.backed_up.discard(session)
        self._ended.append((session, transfers))
        self._send(session.route, codec.encode(m.Closed(session.key, code, reason)))

    def _flush(self, session: Session) -> Delivery:
        delivery = Delivery.SENT
        while session.outbox and delivery is Delivery.SENT:
            delivery = self._send(session.route, session.outbox[0])
            if delivery is Delivery.SENT:
                session.outbox.popleft()
        if delivery is Delivery.FULL:
            self.backed_up.add(session)
        else:
            self.backed_up.discard(session)
            session.outbox.clear()  # Replies are kept elsewhere, for when the client resumes.
        return delivery
