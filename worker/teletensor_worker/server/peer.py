"""A connection that this worker makes to another, to pull data from it as a guest."""

import contextlib
import secrets
import struct
import time

import zmq

from teletensor_protocol import limits
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Bulk, Frame, Packet

_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_GRACE_SECONDS = 0.6  # For a reconnect, whenever it starts.


def complete(socket: "zmq.Socket[bytes]", first: zmq.Frame) -> Packet:
    """The message that starts with `first`. One of more than two frames comes as empty."""
    if not first.more:
        return first.buffer
    second = socket.recv(copy=False)
    if not second.more:
        return Bulk(first.buffer, second.buffer)
    while socket.recv(copy=False).more:
        pass
    return b""


class Peer:
    """Not thread-safe. libzmq reconnects by itself, since stale pulls do no harm."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", source: m.Source) -> None:
        self._source = source
        self._down_at: float | None = time.monotonic()
        self.is_refused = False
        # A local worker that is only frozen still accepts connections. Over TCP, a probe also
        # takes a failed handshake for a refusal.
        is_local = source.endpoint.startswith("ipc://")
        self._refusal = zmq.EVENT_CLOSED if is_local else zmq.EVENT_CONNECT_RETRIED
        milliseconds = int(min(max(0.5, source.patience), 86_400) * 1000)
        options: dict[int, int | bytes] = {
            zmq.LINGER: 0,
            zmq.SNDHWM: 64,
            zmq.RCVHWM: 0,  # It sends only what we ask for.
            zmq.MAXMSGSIZE: limits.MAX_FRAME_BYTES,
            zmq.IPV6: "[" in source.endpoint,
            zmq.CONNECT_TIMEOUT: min(milliseconds, 5000),
            zmq.HANDSHAKE_IVL: max(milliseconds, 2000),
            zmq.HEARTBEAT_IVL: 250,
            zmq.HEARTBEAT_TIMEOUT: milliseconds,
        }
        with contextlib.ExitStack() as undo:
            self.socket = undo.enter_context(context.socket(zmq.DEALER))
            if source.guest_key:
                options[zmq.CURVE_SERVERKEY] = source.public_key
                options[zmq.CURVE_SECRETKEY] = source.guest_key
                options[zmq.CURVE_PUBLICKEY] = zmq.curve_public(source.guest_key)
            for option, value in options.items():
                self.socket.set(option, value)
            address = f"inproc://monitor-{secrets.token_hex(8)}"
            monitor = self.socket.get_monitor_socket(_EVENTS | self._refusal, address)
            self._monitor = undo.enter_context(monitor)
            self.socket.connect(source.endpoint)
            undo.pop_all()

    def send(self, frame: Frame) -> None:
        with contextlib.suppress(zmq.Again):  # The next pull says it all again.
            self.socket.send(frame, zmq.NOBLOCK)

    def receive(self) -> Packet | None:
        try:
            return complete(self.socket, self.socket.recv(zmq.NOBLOCK, copy=False))
        except zmq.Again:
            return None

    def is_lost(self, silent_seconds: float) -> bool:
        """A worker that is connected may be as slow as it likes. Call this now and then."""
        while self._monitor.poll(0):
            (event,) = struct.unpack_from("=H", self._monitor.recv_multipart()[0])
            self.is_refused |= event == self._refusal and self._source.refusal_is_final
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._down_at, self.is_refused = None, False
            elif self._down_at is None:
                self._down_at = time.monotonic()
        if self._down_at is None:
            return False
        overdue = time.monotonic() - self._down_at > _GRACE_SECONDS
        return overdue and silent_seconds > self._source.patience

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(0)
        self.socket.close()
