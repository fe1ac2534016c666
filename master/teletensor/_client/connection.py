"""One ZeroMQ connection to a worker.

A socket here lives for one connection only. libzmq would reconnect by itself, but it would hand
whatever was still queued to whichever process owns the port by then, ahead of any hello.

The main thread copies its frames, as pyzmq's zero-copy ones are not safe under Ctrl-C. Freeing one
can swallow the interrupt. Sending one calls `Thread.is_alive` on a helper thread, which an
interrupt can mark as dead, and pyzmq then lets go of frames that are still being sent.
"""

import contextlib
import os
import secrets
import struct
import time

import zmq

from teletensor._client import aside
from teletensor_protocol import limits
from teletensor_protocol.auth import Keys
from teletensor_protocol.codec import Bulk, Frame, Packet

# Plain ints: arithmetic on pyzmq's enums takes a microsecond each time.
_POLLIN, _POLLOUT, _NOBLOCK = int(zmq.POLLIN), int(zmq.POLLOUT), int(zmq.NOBLOCK)
_NOBLOCK_MORE, _EVENTS = int(zmq.NOBLOCK | zmq.SNDMORE), int(zmq.EVENTS)
_REFUSED = int(
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_WATCHED = _REFUSED | int(zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)
_MAX_MILLISECONDS = 2**31 - 1


def _identity(fd: int) -> tuple[int, int] | None:
    """Tells one open socket from a later file with the same number."""
    with contextlib.suppress(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None


class Connection:
    """Not thread-safe. `fd` and `monitor_fd` signal edges: read until empty, then wait on them."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: str,
        keys: Keys | None,
        patience: float,
    ) -> None:
        self.refused = False  # The handshake failed, and not by timing out.
        self._connected_at = 0.0
        self._ended = False
        self._is_cut = False  # Ctrl-C may have left half of a message. Only closing gets rid of it.
        self._stream: tuple[int, tuple[int, int] | None] | None = None  # The OS's own socket.
        milliseconds = int(min(patience * 1000, _MAX_MILLISECONDS))
        self._handshake_milliseconds = max(milliseconds, 2000)
        options: dict[int, int | bytes] = {
            zmq.ROUTING_ID: b"t" + secrets.token_bytes(limits.SECRET_BYTES),
            zmq.LINGER: 0,
            zmq.SNDHWM: 0,  # The window bounds both queues.
            zmq.RCVHWM: 0,
            zmq.MAXMSGSIZE: limits.MAX_FRAME_BYTES,
            zmq.IPV6: "[" in endpoint,
            zmq.CONNECT_TIMEOUT: max(1000, min(milliseconds // 2, 5000)),
            zmq.HANDSHAKE_IVL: self._handshake_milliseconds,
            # The worker's libzmq answers these by itself, however busy the worker is.
            zmq.HEARTBEAT_IVL: 250,
            zmq.HEARTBEAT_TIMEOUT: milliseconds,
        }
        if keys is not None:
            options |= keys.client_options()
        self._socket = context.socket(zmq.DEALER)
        for option, value in options.items():
            self._socket.set(option, value)
        address = f"inproc://monitor-{secrets.token_hex(8)}"
        self._monitor = self._socket.get_monitor_socket(_WATCHED, address)
        self._socket.connect(endpoint)
        self.fd = self._socket.fileno()
        self.monitor_fd = self._monitor.fileno()

    def send(self, packet: Packet) -> None:
        if self._is_cut:
            return
        try:
            if isinstance(packet, Bulk):
                self._is_cut = True
                self._socket.send(packet.head, _NOBLOCK_MORE)
                self._socket.send(packet.payload, _NOBLOCK, copy=aside.is_interruptible())
                self._is_cut = False
            else:
                self._socket.send(packet, _NOBLOCK)
        except zmq.Again:
            pass  # libzmq has given up on the connection, and the monitor will say so.

    def receive(self) -> Frame | None:
        if self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            return self._socket.recv()
        return None

    def receive_payload(self, into: Frame | None) -> Frame:
        """The last message's second frame, as `into` if given. Empty if none is there to fit."""
        if not self._socket.get(zmq.RCVMORE):
            return b""
        if into is None:
            return self._socket.recv()
        return into if self._socket.recv_into(into) == len(into) else b""

    def discard_payload(self) -> None:
        while self._socket.get(zmq.RCVMORE):
            self._socket.recv()

    def has_ended(self) -> bool:
        stream = self._stream
        while self._monitor.poll(0):
            event, fd = struct.unpack("=HI", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_CONNECTED:
                stream, self._connected_at = (fd, _identity(fd)), time.monotonic()
            else:
                took = (time.monotonic() - self._connected_at) * 1000
                self.refused |= bool(event & _REFUSED) and took < self._handshake_milliseconds / 2
                self._ended = True
        # libzmq reports the end before it closes the socket, so with no report, `fd` was ours.
        self._stream = None if self._ended else stream
        return self._ended or self._is_cut

    @property
    def is_up(self) -> bool:
        """As of the last `has_ended`."""
        return self._stream is not None

    def is_clogged(self) -> bool:
        """Whether the OS will take no more bytes.

        libzmq then sends no heartbeat, and so never misses the answer to one either.
        """
        return self._stream is not None and not zmq.zmq_poll([(self._stream[0], _POLLOUT)], 0)

    def disown(self) -> None:
        """In a forked child, whose copy would keep the connection open after the parent's death."""
        if self._stream is not None and _identity(self._stream[0]) == self._stream[1]:
            os.close(self._stream[0])
        self._stream = None

    def close(self) -> None:
        self._stream = None
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close()
