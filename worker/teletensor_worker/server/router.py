"""The worker's one listening socket, and its own connections."""

import socket

import zmq

from teletensor_protocol import limits, polling, sockets
from teletensor_protocol import messages as m
from teletensor_protocol.address import Address
from teletensor_protocol.auth import Keys
from teletensor_protocol.codec import BULK_BYTES, Bulk, Packet
from teletensor_protocol.lane import Lane
from teletensor_protocol.sockets import NOBLOCK, NOBLOCK_MORE, POLLIN
from teletensor_worker.errors import StartupError
from teletensor_worker.server import gate
from teletensor_worker.server.core import Delivery
from teletensor_worker.server.peer import Peer, complete

_ZERO_COPY_RECV = 10  # An option of libzmq's contexts, for which pyzmq has no name.
_OPTIONS: sockets.Options = {
    zmq.ROUTER_MANDATORY: 1,  # Say so when a client is gone or full, rather than drop the frame.
    zmq.MAXMSGSIZE: limits.MAX_FRAME_BYTES,
    zmq.SNDHWM: 64,
    # Only a client that ignores the window can fill this, and TCP then holds it back. It is twice
    # the frames in a window because libzmq may count half of a queue that has been read as unread.
    zmq.RCVHWM: 2 * limits.WINDOW_BYTES // limits.FRAME_COST,
    zmq.ROUTER_HANDOVER: 1,  # Or a second connection under one id would be queued and never read.
    zmq.BACKLOG: 1024,
    zmq.LINGER: 500,
    # Only TCP tells us that a master is gone, since a stopped one must lose nothing. That rules out
    # TCP_MAXRT, which also ends a connection that is merely unread. We send no heartbeats either:
    # with a full queue they abort libzmq, and our progress reports do as well.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 30,
    zmq.TCP_KEEPALIVE_INTVL: 10,
    zmq.TCP_KEEPALIVE_CNT: 3,
}


class Router:
    """Not thread-safe. `bind` is an Address, or an ipc:// endpoint."""

    def __init__(self, bind: Address | str, keys: Keys | None) -> None:
        self._context = zmq.Context()
        # Or each small frame that comes alone would keep a buffer of 8 KiB while it is queued.
        self._context.set(_ZERO_COPY_RECV, 0)
        self._socket = self._context.socket(zmq.ROUTER)
        self._peers: list[Peer] = []
        self.guest_key = b""
        self.is_in_bulk = False  # Whether the latest traffic was a chunk of data.
        sockets.configure(self._socket, _OPTIONS)
        if keys is not None:
            self.guest_key = gate.require(self._socket, keys)
        if isinstance(bind, Address):
            gate.log_refusals(self._socket)
        try:
            if isinstance(bind, Address):
                self._socket.set(zmq.IPV6, bind.is_ipv6)
                if not bind.is_ipv6 and bind.host != "*":
                    bind = bind._replace(host=socket.gethostbyname(bind.host))
            self._socket.bind(str(bind))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise StartupError(f"cannot listen on {bind}: {error}") from None
        self.endpoint = self._socket.get_string(zmq.LAST_ENDPOINT)

    def wait(self, seconds: float, lane: Lane | None, *, eager: bool) -> tuple[bool, bool]:
        """Returns whether anything is ready, as soon as it is, and whether `receive` is."""
        watched: polling.Watched = [(self._socket, POLLIN)]
        if lane and lane.is_open:
            watched.append((lane.fd, POLLIN))
        if self._peers:
            watched += self._watched()
        ready = polling.poll(watched, seconds, awake=polling.AWAKE_SECONDS if eager else 0)
        return bool(ready), bool(ready) and ready[0][0] is self._socket

    def dial(self, source: m.Source) -> Peer | None:
        """Connects to another worker, unless `source` makes no sense or we are out of sockets."""
        try:
            if not source.endpoint.startswith("ipc://") or not self.endpoint.startswith("ipc://"):
                source = source._replace(endpoint=str(Address.parse(source.endpoint)))
            self._peers.append(Peer(self._context, source))
        except (zmq.ZMQError, ValueError):
            return None
        return self._peers[-1]

    def has_chunks(self) -> bool:
        return bool(self._peers and zmq.zmq_poll(self._watched(), 0))

    def _watched(self) -> polling.Watched:
        self._peers = [peer for peer in self._peers if not peer.socket.closed]
        return [(peer.socket, POLLIN) for peer in self._peers]

    def receive(self) -> tuple[bytes, Packet, bool] | None:
        """A route, a message and whether a guest sent it."""
        try:
            route = self._socket.recv(NOBLOCK)
        except zmq.Again:
            return None
        frame = self._socket.recv(copy=False)
        is_guest = bool(self.guest_key) and frame.get("User-Id") != "client"
        packet = complete(self._socket, frame)
        self.is_in_bulk = len(packet) >= BULK_BYTES
        return route, packet, is_guest

    def send(self, route: bytes, packet: Packet) -> Delivery:
        try:
            sockets.send(self._socket, route, NOBLOCK_MORE, True)
        except zmq.Again:
            return Delivery.FULL
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return Delivery.GONE
        if isinstance(packet, Bulk):
            self.is_in_bulk = True
            sockets.send(self._socket, packet.head, NOBLOCK_MORE, True)
            sockets.send(self._socket, packet.payload, NOBLOCK, False)
        else:
            sockets.send(self._socket, packet, NOBLOCK, True)
        return Delivery.SENT

    def close(self) -> None:
        self._socket.close()
        self._context.term()
