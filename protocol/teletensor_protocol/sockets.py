"""How every socket that connects to a worker is set up, watched and written to."""

import secrets
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import zmq
import zmq.backend

from teletensor_protocol import limits
from teletensor_protocol.codec import Frame

Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"
Socket: TypeAlias = "zmq.Socket[bytes]"
Options: TypeAlias = Mapping[int, int | bytes]

# Plain ints: arithmetic on pyzmq's enums takes a microsecond each time.
POLLIN, POLLOUT, NOBLOCK = int(zmq.POLLIN), int(zmq.POLLOUT), int(zmq.NOBLOCK)
NOBLOCK_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)

# Takes a socket, a frame, flags and whether to copy. It skips pyzmq's wrapper in Python.
send: Callable[[Socket, Frame, int, bool], object] = zmq.backend.Socket.send  # type: ignore[assignment]

_LEAST_PATIENCE, _MOST_PATIENCE = 0.5, 2_000_000  # libzmq counts milliseconds in an int.


def configure(socket: Socket, options: Options) -> None:
    for option, value in options.items():
        socket.set(option, value)


def handshake_seconds(patience: float) -> float:
    return min(max(patience, 2), _MOST_PATIENCE)


def client_options(endpoint: str, patience: float) -> dict[int, int | bytes]:
    """For a DEALER whose connection is to end once the worker is silent for `patience` seconds."""
    milliseconds = int(min(max(_LEAST_PATIENCE, patience), _MOST_PATIENCE) * 1000)
    return {
        zmq.ROUTING_ID: b"t" + secrets.token_bytes(limits.SECRET_BYTES),
        zmq.LINGER: 0,
        zmq.SNDHWM: 0,  # The protocol's own flow control bounds both queues.
        zmq.RCVHWM: 0,
        zmq.MAXMSGSIZE: limits.MAX_FRAME_BYTES,
        zmq.IPV6: "[" in endpoint,
        zmq.CONNECT_TIMEOUT: max(1000, min(milliseconds // 2, 5000)),
        zmq.HANDSHAKE_IVL: int(handshake_seconds(patience) * 1000),
        # The worker's libzmq answers these by itself, however busy the worker is.
        zmq.HEARTBEAT_IVL: 250,
        zmq.HEARTBEAT_TIMEOUT: milliseconds,
    }


def curve_options(server_public: bytes, secret: bytes) -> dict[int, bytes]:
    return {
        zmq.CURVE_SERVERKEY: server_public,
        zmq.CURVE_PUBLICKEY: zmq.curve_public(secret),
        zmq.CURVE_SECRETKEY: secret,
    }


class Monitored:
    """Connects a new socket, and owns it from then on, even if that fails.

    Its events must be read now and then, since libzmq blocks when they pile up.
    """

    def __init__(self, socket: Socket, endpoint: str, options: Options, events: int) -> None:
        self.socket = socket
        monitor = None
        try:
            configure(socket, options)
            address = f"inproc://monitor-{secrets.token_hex(8)}"
            self.monitor = monitor = socket.get_monitor_socket(events, address)
            socket.connect(endpoint)
        except BaseException:
            socket.monitor(None)
            for each in filter(None, (monitor, socket)):
                each.close(0)
            raise

    def events(self) -> Iterator[tuple[int, int]]:
        """Those since the last call, each with its value."""
        while zmq.zmq_poll([(self.monitor, POLLIN)], 0):
            frame = self.monitor.recv()  # One at a time, since Ctrl-C may come between the two.
            if self.monitor.get(zmq.RCVMORE):  # The second has only the address.
                yield struct.unpack("=HI", frame)

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()
            self.monitor.close(0)
            self.socket.close()
