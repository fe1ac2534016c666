"""Queues the writers that build on a name's current version, so that none undoes another's work.

One worker keeps the queue. Nothing but speed depends on it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor._base.errors import WorkerLostError
from teletensor._published.committing import attempts
from teletensor._published.workers import ScopedId, Workers, raise_first
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device

_SECONDS = 2.0  # For so long, a writer that has vanished holds up the others.
_BYTES_PER_SECOND = 50e6  # The slowest copying that a first turn allows for.
_RENEWAL_SECONDS = 0.25
_PROBE_SECONDS = 0.25
_POLL_SECONDS = 0.001  # For each writer ahead.
_LONGEST_POLL_SECONDS = 0.05
_DOUBLINGS = 10


class Turn:
    def __init__(self, workers: Workers, name: str, id: bytes, attempt: int) -> None:
        self._workers, self._name, self._id = workers, name, id
        self._factor = 2 ** min(attempt, _DOUBLINGS)
        self._seconds = _SECONDS * self._factor
        self._renewed_at = time.monotonic()
        # Clients that list the same workers in any order agree on it.
        able = [device for device in workers.sessions if device._has(p.TakeTurn)]
        self._queue_holder = min(able, key=lambda device: device._welcome.incarnation, default=None)

    def wait(self) -> None:
        """Ends early if a worker is lost, which the writers would otherwise find out one by one."""
        workers = self._workers
        started = probed_at = time.monotonic()
        while self._queue_holder:
            requests: list[tuple[Device, p.Request]] = [(self._queue_holder, self._request())]
            if time.monotonic() - probed_at > _PROBE_SECONDS:
                probed_at = time.monotonic()
                requests += [(device, p.LookUpName(self._name)) for device in workers.sessions]
            answers = workers.exchange(requests)
            losses = {
                device: answer
                for (device, _), answer in zip(requests, answers, strict=True)
                if isinstance(answer, WorkerLostError)
            }
            # One that is still listed is needed, so going on would wait for it a second time.
            raise_first(loss for device, loss in losses.items() if device in workers.sessions)
            if losses or type(answer := answers[0]) is not p.TurnAwaited:
                break
            pause = max(_POLL_SECONDS * answer.ahead, (time.monotonic() - started) / 20)
            time.sleep(min(pause, _LONGEST_POLL_SECONDS))
        self._renewed_at = time.monotonic()

    def leave(self) -> None:
        """Comes before a wait that those behind us would have to repeat."""
        if self._queue_holder:
            self._workers.tell(self._queue_holder, p.WithdrawVersion(self._name, self._id))
            self._queue_holder = None

    def allow_for(self, nbytes: int) -> None:
        """Comes before copying that much, during which the turn is not renewed."""
        if (longer := nbytes / _BYTES_PER_SECOND) > _RENEWAL_SECONDS:
            self._seconds, self._renewed_at = (_SECONDS + longer) * self._factor, 0.0
            self.renew()

    def renew(self) -> None:
        if self._queue_holder and time.monotonic() - self._renewed_at > _RENEWAL_SECONDS:
            self._renewed_at = time.monotonic()
            self._workers.tell(self._queue_holder, self._request())

    def _request(self) -> p.TakeTurn:
        return p.TakeTurn(self._name, self._id, self._seconds)


def in_turn(workers: Workers, name: str, write: Callable[[Turn], int | None]) -> int:
    """Calls `write` until it returns a version's number."""
    for attempt in attempts():
        with ScopedId(workers, name) as id:
            turn = Turn(workers, name, id, attempt)
            turn.wait()
            workers.before_asking, workers.before_waiting = turn.renew, turn.leave
            try:
                number = write(turn)
            finally:
                workers.before_asking = workers.before_waiting = None
        if number is not None:
            return number
    raise AssertionError("attempts never end")
