"""One ZeroMQ connection to a worker.

A socket here lives for one connection only. libzmq would reconnect by itself, but it would hand
whatever was still queued to whichever process owns the port by then, ahead of any hello.
"""

import secrets
import struct

import zmq

from teletensor_protocol import limits
from teletensor_protocol.auth import Keys
from teletensor_protocol.codec import Frame

# Plain ints: arithmetic on pyzmq's enums takes a microsecond each time.
_POLLIN, _NOBLOCK = int(zmq.POLLIN), int(zmq.NOBLOCK)
_REFUSED = int(
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_MAX_MILLISECONDS = 2**31 - 1


class Connection:
    """Not thread-safe. `fd` and `monitor_fd` signal edges: read until empty, then wait on them."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        endpoint: str,
        keys: Keys | None,
        timeout: float,
    ) -> None:
        self.refused = False  # The handshake failed.
        self._ended = False
        patience = int(min(max(timeout, 0.5) * 1000, _MAX_MILLISECONDS))
        options: dict[int, int | bytes] = {
            zmq.ROUTING_ID: b"t" + secrets.token_bytes(limits.SECRET_BYTES),
            zmq.LINGER: 0,
            zmq.SNDHWM: 0,  # The window bounds both queues.
            zmq.RCVHWM: 0,
            zmq.MAXMSGSIZE: limits.MAX_FRAME_BYTES,
            zmq.IPV6: "[" in endpoint,
            zmq.CONNECT_TIMEOUT: max(1000, min(patience // 2, 5000)),
            zmq.HANDSHAKE_IVL: max(patience, 2000),
            # The worker's libzmq answers these by itself, however busy the worker is.
            zmq.HEARTBEAT_IVL: 250,
            zmq.HEARTBEAT_TIMEOUT: patience,
        }
        if keys is not None:
            options[zmq.CURVE_SERVERKEY] = keys.worker_public
            options[zmq.CURVE_PUBLICKEY] = keys.client_public
            options[zmq.CURVE_SECRETKEY] = keys.client_secret
        self._socket = context.socket(zmq.DEALER)
        for option, value in options.items():
            self._socket.set(option, value)
        address = f"inproc://monitor-{secrets.token_hex(8)}"
        self._monitor = self._socket.get_monitor_socket(_REFUSED | zmq.EVENT_DISCONNECTED, address)
        self._socket.connect(endpoint)
        self.fd = self._socket.fileno()
        self.monitor_fd = self._monitor.fileno()

    def send(self, frame: Frame) -> None:
        try:  # noqa: SIM105 (contextlib.suppress costs a microsecond)
            self._socket.send(frame, _NOBLOCK, copy=isinstance(frame, bytes))
        except zmq.Again:
            pass  # libzmq has given up on the connection, and the monitor will say so.

    def receive(self) -> Frame | None:
        if self._socket.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
            return self._socket.recv(copy=False).buffer
        return None

    def has_ended(self) -> bool:
        while self._monitor.poll(0):
            (event,) = struct.unpack_from("=H", self._monitor.recv_multipart()[0])
            self.refused |= bool(event & _REFUSED)
            self._ended = True
        return self._ended

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close()
