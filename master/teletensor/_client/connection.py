"""One ZeroMQ connection to a worker.

A socket here lives for one connection only. libzmq would reconnect by itself, but it would hand
whatever was still queued to whichever process owns the port by then, ahead of any hello.

The main thread copies its frames, as pyzmq's zero-copy ones are not safe under Ctrl-C. Freeing one
can swallow the interrupt. Sending one calls `Thread.is_alive` on a helper thread, which an
interrupt can mark as dead, and pyzmq then lets go of frames that are still being sent.
"""

import contextlib
import os
import time

import zmq

from teletensor._client import aside
from teletensor_protocol import sockets
from teletensor_protocol.auth import Keys
from teletensor_protocol.codec import Bulk, Frame, Packet
from teletensor_protocol.sockets import NOBLOCK, NOBLOCK_MORE, POLLIN, POLLOUT

_REFUSED = int(
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_WATCHED = _REFUSED | int(zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)


def _identity(fd: int) -> tuple[int, int] | None:
    """Tells one open socket from a later file with the same number."""
    with contextlib.suppress(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None


class Connection(sockets.Monitored):
    """Not thread-safe. `fd` and `monitor_fd` signal edges: read until empty, then wait on them."""

    def __init__(
        self,
        context: sockets.Context,
        endpoint: str,
        keys: Keys | None,
        patience: float,
    ) -> None:
        self.endpoint = endpoint
        self.refused = False  # The handshake failed, and not by timing out.
        self._connected_at = 0.0
        self._ended = False
        self._is_cut = False  # Ctrl-C may have left half of a message. Only closing gets rid of it.
        self._stream: tuple[int, tuple[int, int] | None] | None = None  # The OS's own socket.
        self._handshake_seconds = sockets.handshake_seconds(patience)
        options = sockets.client_options(endpoint, patience)
        if keys is not None:
            options |= keys.client_options()
        super().__init__(context.socket(zmq.DEALER), endpoint, options, _WATCHED)
        self.fd = self.socket.fileno()
        self.monitor_fd = self.monitor.fileno()
        self._incoming = [(self.socket, POLLIN)]

    def send(self, packet: Packet) -> None:
        if self._is_cut:
            return
        try:
            if isinstance(packet, Bulk):
                self._is_cut = True
                sockets.send(self.socket, packet.head, NOBLOCK_MORE, True)
                sockets.send(self.socket, packet.payload, NOBLOCK, aside.is_interruptible())
                self._is_cut = False
            else:
                sockets.send(self.socket, packet, NOBLOCK, True)
        except zmq.Again:
            pass  # libzmq has given up on the connection, and the monitor will say so.

    def receive(self) -> Frame | None:
        return self.socket.recv() if zmq.zmq_poll(self._incoming, 0) else None

    def receive_payload(self, into: Frame | None) -> Frame:
        """The last message's second frame, as `into` if given. Empty if none is there to fit."""
        if not self.socket.get(zmq.RCVMORE):
            return b""
        if into is None:
            return self.socket.recv()
        return into if self.socket.recv_into(into) == len(into) else b""

    def discard_payload(self) -> None:
        while self.socket.get(zmq.RCVMORE):
            self.socket.recv()

    def has_ended(self) -> bool:
        stream = self._stream
        for event, fd in self.events():
            if event == zmq.EVENT_CONNECTED:
                stream, self._connected_at = (fd, _identity(fd)), time.monotonic()
            else:
                took = time.monotonic() - self._connected_at
                self.refused |= bool(event & _REFUSED) and took < self._handshake_seconds / 2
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
        return self._stream is not None and not zmq.zmq_poll([(self._stream[0], POLLOUT)], 0)

    def disown(self) -> None:
        """In a forked child, whose copy would keep the connection open after the parent's death."""
        if self._stream is not None and _identity(self._stream[0]) == self._stream[1]:
            os.close(self._stream[0])
        self._stream = None

    def close(self) -> None:
        self._stream = None
        super().close()
