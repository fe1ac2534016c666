"""The daemon's threads.

The serving thread does everything: it receives, runs and replies, with no hand-over between threads
to add latency. It holds one lock except while a command runs. The main thread stands by, and tends
the socket whenever it finds that lock free. So however long an op takes, clients are greeted,
commands are queued, leases are kept and signals are heeded.

A command that must wait for a build steps aside (`backends/aside.py`). It keeps its thread, and a
stand-in serves until that thread wants to go on. Only one thread serves at a time.
"""

import contextlib
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from teletensor_protocol import polling
from teletensor_protocol.lane import Lane
from teletensor_protocol.messages import ClosedCode
from teletensor_worker.backends import aside
from teletensor_worker.backends.base import Backend
from teletensor_worker.errors import DeviceLostError
from teletensor_worker.server.core import Core, Lock
from teletensor_worker.server.router import Router
from teletensor_worker.server.terms import Policy

log = logging.getLogger(__name__)

T = TypeVar("T")

_BURST = 64  # Frames received, or commands run, before the other gets its turn.
_LANE_TRIES = range(64 if polling.HAS_SPARE_CORES else 1)  # Each takes about a microsecond.
_STANDBY_SECONDS = 0.05
_TICK_SECONDS = 0.25
_RETRY_SECONDS = 0.002
_SWITCH_SECONDS = 0.0005  # How long a compiler's thread may keep the serving thread waiting.


class Server:
    def __init__(self, router: Router, backend: Backend, policy: Policy) -> None:
        self._router = router
        self._lane = policy.lane
        self._core = Core(backend, policy, router.send, router.dial)
        self.monitor = self._core.monitor
        self._lock = threading.Lock()
        # What threads wait on: those that want to serve again, and stand-ins that are not needed.
        self._returning: deque[threading.Event] = deque()
        self._spare: deque[threading.Event] = deque()
        self._has_stopped_serving = threading.Event()
        self._next_tick = 0.0
        self._ending: tuple[ClosedCode, str] | None = None

    def stop(self, reason: str) -> None:
        """Safe in a signal handler."""
        self._ending = self._ending or ("stopped", reason)

    def run(self) -> int:
        """Serves until stopped. Returns the exit status.

        A command may still be running afterwards, and nothing can interrupt it but exit.
        """
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._start_serving(self._returning)
        with self._ending_on_error():
            self._stand_by()
        assert self._ending is not None
        is_idle = self._has_stopped_serving.wait(2 * _TICK_SECONDS)
        self._lock.acquire()  # For good: the serving thread must not touch the socket again.
        code, reason = self._ending
        log.log(logging.INFO if code == "stopped" else logging.CRITICAL, "exiting: %s", reason)
        self._core.close(code, reason)
        if code == "stopped" and is_idle:
            self._core.release_ended()  # Which removes the drafts of unfinished saves.
        self._router.close()
        return 0 if code == "stopped" else 1

    def _stand_by(self) -> None:
        while self._ending is None:
            time.sleep(_STANDBY_SECONDS)
            if self._lock.acquire(blocking=False):
                try:
                    self._tend(_BURST, _STANDBY_SECONDS)
                finally:
                    self._lock.release()

    def _start_serving(self, line: deque[threading.Event]) -> None:
        threading.Thread(target=self._serve, args=[line], name="serve", daemon=True).start()

    def _serve(self, line: deque[threading.Event]) -> None:
        """`line` is where it waits once it has made way.

        The first thread comes back as soon as it can, since libraries keep plans for each thread.
        """
        with self._ending_on_error(), self._lock:
            self._core.backend.enter_thread()
            aside.allow(self._step_aside)
            busy = False
            while self._ending is None:
                if self._returning:
                    line.append(turn := threading.Event())
                    self._returning.popleft().set()
                    self._unlocked(turn.wait)
                if self._work():
                    self._tend(_BURST)
                    continue
                is_pressed = self._core.backed_up or self._core.is_compiling
                seconds = _RETRY_SECONDS if is_pressed else _TICK_SECONDS
                eager = busy and (polling.POLLS_IN_BULK or not self._router.is_in_bulk)
                busy, has_message = self._router.wait(seconds, self._lane, eager=eager)
                # One message only, since to find that there are no more would delay its reply.
                if has_message:
                    self._receive(self._lock)
                if self._lane:
                    self._follow(self._lane)
                self._keep_house()
                if not is_pressed and (not busy or self._core.is_due_to_rest):
                    self._unlocked(self._core.tidy)
        self._has_stopped_serving.set()

    @contextlib.contextmanager
    def _step_aside(self) -> Iterator[None]:
        core = self._core
        if core.running is None or not core.can_set_aside(core.running):
            yield
            return
        with core.set_aside(core.running):
            if self._spare:
                self._spare.pop().set()
            else:
                self._start_serving(self._spare)
            try:
                yield
            finally:
                self._returning.append(turn := threading.Event())
                turn.wait()

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except DeviceLostError as error:
            self._ending = "broken", f"the worker's CUDA context was ruined ({error})"
        except BaseException as error:
            log.exception("the worker has a bug")
            self._ending = "broken", f"the worker crashed ({error!r})"

    def _tend(self, most: int, seconds: float = 0) -> None:
        """Receives up to `most` messages, and more for as long as `seconds`."""
        count, deadline = 0, time.monotonic() + seconds
        while (count < most or time.monotonic() < deadline) and self._receive(None):
            count += 1
        self._empty_lane()
        self._keep_house()

    def _receive(self, lock: Lock | None) -> bool:
        got = self._router.receive()
        if got is None:
            return False
        if self._lane:
            self._empty_lane()  # What is in it may have been sent earlier.
        self._core.receive(*got, lock)
        return True

    def _empty_lane(self) -> None:
        while self._lane and (packet := self._lane.receive()):
            self._core.receive_by_lane(packet)

    def _follow(self, lane: Lane) -> None:
        """Looks at nothing else for a moment, while messages come hard on each other's heels."""
        for _ in range(_BURST):
            for _ in _LANE_TRIES:
                if packet := lane.receive():
                    break
            else:
                return
            if not self._core.receive_by_lane(packet, self._lock):
                return

    def _keep_house(self) -> None:
        if self._router.has_chunks():
            self._core.receive_chunks()
        if self._core.backed_up:
            self._core.retry_sends()
        if (now := time.monotonic()) >= self._next_tick:
            self._core.tick(now)
            self._next_tick = now + _TICK_SECONDS

    def _work(self) -> bool:
        """Runs a burst of commands. Returns whether there may be more."""
        core, lock = self._core, self._lock
        for _ in range(_BURST):
            job = core.take()
            if job is None:
                return False
            core.running = job.session
            lock.release()
            try:
                outcome = job.run()
            finally:
                core.running = None
                lock.acquire()
            core.finish(job, outcome)
            if self._returning:
                break
        return True

    def _unlocked(self, slow: Callable[[], T]) -> T:
        self._lock.release()
        try:
            return slow()
        finally:
            self._lock.acquire()
