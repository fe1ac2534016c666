"""Who may connect, and a log of those who were refused. Each has a thread of its own."""

import contextlib
import hmac
import logging
import socket
import struct
import threading
import time
from collections.abc import Callable

import zmq
from zmq.utils import z85

from teletensor_protocol import sockets
from teletensor_protocol.auth import Keys

log = logging.getLogger(__name__)

_LINES, _SECONDS = 5, 60.0  # At most so many refusals are logged one by one, in so long.
_EVENTS = (
    zmq.EVENT_ACCEPTED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_REASONS = {
    int(zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC): "it has the wrong token",
    int(zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH): "only one of us uses a token",
    400: "it has the wrong key",
}


def require(router: sockets.Socket, keys: Keys) -> bytes:
    """Admits only clients with the token, and guests. Returns the guests' secret key."""
    zap = router.context.socket(zmq.REP)
    zap.bind("inproc://zeromq.zap.01")
    guest_public, guest_secret = zmq.curve_keypair()
    roles = {b"client": z85.decode(keys.client_public), b"guest": z85.decode(guest_public)}
    _serve("zap", zap, lambda: _authenticate(zap, roles))
    options: sockets.Options = {
        zmq.CURVE_SERVER: 1,
        zmq.CURVE_SECRETKEY: keys.worker_secret,
        zmq.ZAP_DOMAIN: b"teletensor",
        zmq.ZAP_ENFORCE_DOMAIN: 1,  # Without the handler, refuse everyone.
    }
    sockets.configure(router, options)
    return guest_secret


def log_refusals(router: sockets.Socket) -> None:
    """A wrong token fails the handshake before ZAP is asked, so only a monitor sees it."""
    router.monitor("inproc://refusals", _EVENTS)
    monitor = router.context.socket(zmq.PAIR)
    monitor.set(zmq.RCVHWM, 0)  # Or libzmq could wait for an op that holds the interpreter.
    monitor.connect("inproc://refusals")
    _serve("refusals", monitor, _Refusals(monitor).handle_one)


def _serve(name: str, own: sockets.Socket, step: Callable[[], None]) -> None:
    def serve() -> None:
        with own, contextlib.suppress(zmq.ContextTerminated):
            while True:
                step()

    threading.Thread(target=serve, name=name, daemon=True).start()


def _authenticate(zap: sockets.Socket, roles: dict[bytes, bytes]) -> None:
    """CURVE alone would admit anyone who knows our public key."""
    version, request, _, _, _, mechanism, *credentials = zap.recv_multipart()
    key = credentials[0] if mechanism == b"CURVE" else b""
    role = b"".join(name for name, own in roles.items() if hmac.compare_digest(key, own))
    zap.send_multipart([version, request, b"200" if role else b"400", b"", role, b""])


class _Refusals:
    def __init__(self, monitor: sockets.Socket) -> None:
        self._monitor = monitor
        self._hosts: dict[int, str] = {}  # By descriptor.
        self._reason = ""  # Of a failure. The next event tells whose it was.
        self._count = 0
        self._until = 0.0

    def handle_one(self) -> None:
        left = self._until - time.monotonic()
        if self._count and left <= 0:
            if self._count > _LINES:
                log.warning("refused %d more clients in %g s", self._count - _LINES, _SECONDS)
            self._count = 0
        if not self._monitor.poll(int(left * 1000) + 1 if self._count else None):
            return
        event, value = struct.unpack("=HI", self._monitor.recv_multipart()[0])
        if event == zmq.EVENT_ACCEPTED:
            self._hosts[value] = _host_of(value)
        elif event != zmq.EVENT_DISCONNECTED:
            self._reason = _REASONS.get(value, "it does not speak our protocol")
        else:
            host = self._hosts.pop(value, "")
            if self._reason:
                self._log(host and f" at {host}")

    def _log(self, where: str) -> None:
        if not self._count:
            self._until = time.monotonic() + _SECONDS
        self._count += 1
        if self._count <= _LINES:
            log.warning("refused a client%s: %s", where, self._reason)
        self._reason = ""


def _host_of(fd: int) -> str:
    """Empty if the connection has ended already."""
    with contextlib.suppress(OSError, IndexError):
        borrowed = socket.socket(fileno=fd)
        try:
            return str(borrowed.getpeername()[0])
        finally:
            borrowed.detach()
    return ""
