"""A long, narrow network on loopback: a proxy process that delays and paces each direction."""

import contextlib
import multiprocessing
import queue
import socket
import threading
import time

ROUND_TRIP = 0.05
BYTES_PER_SECOND = 100e6
_QUEUED_SECONDS = 0.05  # Of traffic waiting for the link, beyond which the sender is held back.


def _send(due, sink):
    with contextlib.suppress(OSError):
        for moment, data in iter(due.get, None):
            time.sleep(max(0, moment - time.perf_counter()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _carry(source, sink, round_trip, bytes_per_second):
    due, free_at = queue.SimpleQueue(), 0.0
    threading.Thread(target=_send, args=(due, sink), daemon=True).start()
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            now = time.perf_counter()
            free_at = max(free_at, now) + len(data) / bytes_per_second
            due.put((free_at + round_trip / 2, data))
            time.sleep(max(0, free_at - now - _QUEUED_SECONDS))
    due.put(None)


def _serve(listener, port, *link):
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, sink in (ends, ends[::-1]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_carry, args=(source, sink, *link), daemon=True).start()


def detour(address, round_trip=ROUND_TRIP, bytes_per_second=BYTES_PER_SECOND):
    """An address that leads to the given one on loopback, for as long as this process lives."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        args = listener, int(address.rpartition(":")[2]), round_trip, bytes_per_second
        multiprocessing.get_context("spawn").Process(target=_serve, args=args, daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"
