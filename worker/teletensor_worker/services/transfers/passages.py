"""A session's passages: the one that it sends through, and those of the workers that send to it.

A passage belongs to one session. It is made of zeros, and is destroyed when that session ends, so
no other client's transfer ever uses it.
"""

import logging
import os
import socket

import numpy as np

from teletensor_protocol import messages as m
from teletensor_protocol.messages import passages as requests
from teletensor_worker.backends.passage import Passage, Slot
from teletensor_worker.executor.service import Service
from teletensor_worker.services.transfers import handover

log = logging.getLogger(__name__)

_MAX_NEIGHBOURS = 64  # For each session, in each direction. Each takes a few descriptors.


class RetiredPassages:
    """Those of sessions that have ended, until every other worker has let go of them."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Passage, list[socket.socket]]] = []

    def add(self, passage: Passage, borrowers: list[socket.socket]) -> None:
        self._waiting.append((passage, borrowers))
        self.tidy()

    def tidy(self) -> None:
        for passage, borrowers in list(self._waiting):
            if all(map(handover.has_ended, borrowers)):
                self._waiting.remove((passage, borrowers))
                for connection in borrowers:
                    connection.close()
                passage.close()


class Passages(Service):
    requests = requests.Request

    def __init__(self, kind: type[Passage], retired: RetiredPassages) -> None:
        self.free_slots: list[Slot] = []  # Of our own passage.
        self.entered: dict[bytes, Passage] = {}  # By the name under which we receive.
        self._kind = kind
        self._retired = retired
        self._own: Passage | None = None
        self._listeners: dict[bytes, socket.socket] = {}
        self._borrowers: list[socket.socket] = []
        self._lenders: list[socket.socket] = []

    def serve(self, request: m.Request) -> m.Result:
        try:
            if isinstance(request, requests.AwaitPassage):
                self._await(request.secret)
            elif isinstance(request, requests.LendPassage):
                self._lend(request.secret)
            elif isinstance(request, requests.EnterPassage):
                self._enter(request.secret, request.receiver)
        except (OSError, ValueError) as error:
            log.debug("a transfer will go by socket: %s", error)
            return m.Scalar.of(np.int64(0))
        return m.Scalar.of(np.int64(self._kind.slot_bytes))

    def close(self) -> None:
        for passage in self.entered.values():
            passage.close()
        for each in (*self._listeners.values(), *self._lenders):
            each.close()
        if self._own is not None:
            self._retired.add(self._own, self._borrowers)

    def _await(self, secret: bytes) -> None:
        if len(self._listeners) >= _MAX_NEIGHBOURS:
            self._listeners.pop(next(iter(self._listeners))).close()
        self._listeners[secret] = handover.listen(secret)

    def _lend(self, secret: bytes) -> None:
        if len(self._borrowers) >= _MAX_NEIGHBOURS:
            raise OSError(f"a session sends through its passage to {_MAX_NEIGHBOURS} workers")
        connection = handover.connect(secret)
        try:
            if self._own is None:
                self._own = self._kind.create()
                self.free_slots += [Slot(self._own, number) for number in range(self._own.slots)]
            handover.send(connection, secret, self._own.key)
        except OSError:
            connection.close()
            raise
        self._borrowers.append(connection)

    def _enter(self, secret: bytes, receiver: bytes) -> None:
        if secret not in self._listeners:
            raise OSError("that passage was not awaited")
        with self._listeners.pop(secret) as listener:
            connection, key = handover.receive(listener, secret)
        try:
            if receiver in self.entered or len(self.entered) >= _MAX_NEIGHBOURS:
                raise OSError(f"a session enters up to {_MAX_NEIGHBOURS} passages, each once")
            self.entered[receiver] = self._kind.open(key)
        except (OSError, ValueError):
            connection.close()
            raise
        finally:
            for descriptor in key.descriptors:
                os.close(descriptor)
        self._lenders.append(connection)
