"""Has two workers find out whether they share a host, and if so open a passage between them."""

from __future__ import annotations

import secrets
import threading
import time
from typing import TYPE_CHECKING

from teletensor._client.session import Pending
from teletensor._client.view import StorageView
from teletensor_protocol import limits
from teletensor_protocol import messages as m
from teletensor_protocol.messages import passages

if TYPE_CHECKING:
    from teletensor._client.session import Session
    from teletensor._client.worker import RemoteWorker

_PATIENCE_SECONDS = 0.5  # Workers that are busy for longer answer in time for a later copy.


class Negotiation:
    """Its three requests go one after the other. The socket serves until the last is answered."""

    def __init__(self, there: StorageView, here: StorageView, receiver: bytes) -> None:
        secret = secrets.token_bytes(limits.SECRET_BYTES)
        source, destination = ((end.device, end.storage.session) for end in (there, here))
        self._steps: list[tuple[RemoteWorker, Session, m.Request]] = [
            (*destination, passages.AwaitPassage(secret)),
            (*source, passages.LendPassage(secret)),
            (*destination, passages.EnterPassage(secret, receiver)),
        ]
        self._replies: list[Pending] = []  # A step that Ctrl-C kept out of here is taken again.
        self._deadline = 0.0  # For the latest reply.
        ends = there.device, here.device
        is_alike = ends[0]._welcome.backend == ends[1]._welcome.backend
        self._is_over = not (is_alike and all(end._has(passages.LendPassage) for end in ends))
        self._chunk_bytes = 0
        self._lock = threading.Lock()

    def chunk_bytes(self) -> int:
        """How long a chunk that goes through the passage may be, or 0 while there is none."""
        while self.go_on():
            pass
        return self._chunk_bytes

    def go_on(self) -> bool:
        """Takes one step, and says whether it has."""
        if self._is_over or self._lock.locked():  # Nobody waits for another thread's turn.
            return False
        with self._lock:
            return not self._is_over and self._step()

    def _step(self) -> bool:
        most, taken = limits.MAX_PASSAGE_BYTES, len(self._replies)
        if taken:
            worker, reply = self._steps[taken - 1][0], self._replies[-1]
            if reply.answer is None:
                worker._link.linger(reply, self._deadline)
            if reply.answer is None:
                return False
            result = reply.answer[0]
            most = min(most, worker._count(result)) if type(result) is m.Scalar else 0
        if most and taken < len(self._steps):
            worker, session, request = self._steps[taken]
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
            self._replies.append(worker._send(session, request))
        else:
            self._chunk_bytes, self._is_over = most, True
            self._steps.clear()  # They would keep the sessions.
        return True
