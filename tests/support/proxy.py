"""A TCP proxy on loopback, standing for a network or a tunnel that can fail."""

import contextlib
import math
import socket
import struct
import threading
import time

from teletensor_protocol.address import Address

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Proxy:
    """Forwards connections from its own `address` to a worker's."""

    def __init__(self, target=None):
        self.target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.drops = 0  # Those that broke at least one connection.
        self.bytes_per_second = math.inf  # For each direction of each connection.
        self._lock = threading.RLock()
        self._ends = set()
        self._refusing = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._fuse = math.inf, None
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def drop(self):
        """Breaks every connection, losing what is in flight. New ones are let through."""
        with self._lock:
            self.drops += bool(self._ends)
            while self._ends:
                _shut(self._ends.pop())

    def refuse(self):
        """Drops, and closes new connections at once, like a tunnel whose far end is gone."""
        with self._lock:
            self._refusing = True
            self.drop()

    def black_hole(self):
        """Lets nothing through, not even a close, like a pulled cable."""
        self._flowing.clear()

    def restore(self):
        self._refusing = False
        self._flowing.set()

    def after(self, nbytes, fault):
        """Calls `fault` once, when `nbytes` more have come in from either side."""
        with self._lock:
            self._fuse = nbytes, fault

    def close(self):
        self.refuse()
        self._flowing.set()
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near):
        self._flowing.wait()
        target = Address.parse(self.target)
        with contextlib.suppress(OSError), near, socket.create_connection(target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            with self._lock:
                if self._refusing:
                    return
                self._ends |= {near, far}
            back = threading.Thread(target=self._forward, args=[far, near], daemon=True)
            back.start()
            self._forward(near, far)
            back.join()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._burn_fuse(len(data))
                self._flowing.wait()
                sink.sendall(data)
                if self.bytes_per_second < math.inf:
                    time.sleep(len(data) / self.bytes_per_second)
        self._flowing.wait()
        with self._lock:
            for end in self._ends & {source, sink}:
                self._ends.remove(end)
                _shut(end)

    def _burn_fuse(self, nbytes):
        with self._lock:
            left, fault = self._fuse
            self._fuse = (left - nbytes, fault) if left > nbytes else (math.inf, None)
            if left <= nbytes:
                fault()


def _shut(end):
    """Unlike closing, this wakes a thread that is blocked on the socket."""
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
