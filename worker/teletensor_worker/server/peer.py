"""A connection that this worker makes to another, to pull data from it as a guest."""

import contextlib
import time

import zmq

from teletensor_protocol import messages as m
from teletensor_protocol import sockets
from teletensor_protocol.codec import Bulk, Frame, Packet

_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_GRACE_SECONDS = 0.6  # For a reconnect, whenever it starts.


def complete(socket: sockets.Socket, first: zmq.Frame) -> Packet:
    """The message that starts with `first`. One of more than two frames comes as empty."""
    if not first.more:
        return first.buffer
    second = socket.recv(copy=False)
    if not second.more:
        return Bulk(first.buffer, second.buffer)
    while socket.recv(copy=False).more:
        pass
    return b""


class Peer(sockets.Monitored):
    """Not thread-safe. libzmq reconnects by itself, since stale pulls do no harm."""

    def __init__(self, context: sockets.Context, source: m.Source) -> None:
        self._source = source
        self._down_at: float | None = time.monotonic()
        self._latest: Frame | None = None
        self._is_unsent = False
        self.is_refused = False
        # A local worker that is only frozen still accepts connections. Over TCP, a probe also
        # takes a failed handshake for a refusal.
        is_local = source.endpoint.startswith("ipc://")
        self._refusal = zmq.EVENT_CLOSED if is_local else zmq.EVENT_CONNECT_RETRIED
        options = sockets.client_options(source.endpoint, source.patience)
        options[zmq.SNDHWM] = 64
        del options[zmq.ROUTING_ID]  # The source sends each chunk once for each id.
        if source.guest_key:
            options |= sockets.curve_options(source.public_key, source.guest_key)
        socket = context.socket(zmq.DEALER)
        super().__init__(socket, source.endpoint, options, _EVENTS | self._refusal)

    def send(self, frame: Frame) -> None:
        """A pull replaces the one before. No other may follow, so the latest is never given up."""
        self._latest, self._is_unsent = frame, True
        with contextlib.suppress(zmq.Again):
            self.socket.send(frame, zmq.NOBLOCK)
            self._is_unsent = False

    def receive(self) -> Packet | None:
        try:
            return complete(self.socket, self.socket.recv(zmq.NOBLOCK, copy=False))
        except zmq.Again:
            return None

    def is_lost(self, silent_seconds: float) -> bool:
        """A worker that is connected may be as slow as it likes. Call this now and then."""
        for event, _ in self.events():
            self.is_refused |= event == self._refusal and self._source.refusal_is_final
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._down_at, self.is_refused = None, False
            elif self._down_at is None:
                self._down_at, self._is_unsent = time.monotonic(), True
        if self._down_at is None:
            if self._is_unsent and self._latest is not None:
                self.send(self._latest)
            return False
        overdue = time.monotonic() - self._down_at > _GRACE_SECONDS
        return overdue and silent_seconds > self._source.patience
