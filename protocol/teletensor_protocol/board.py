"""Shared memory on which a local worker shows its latest short reply, before it sends that.

A master that is watching has the reply two system calls sooner. It still receives the one that was
sent, so nothing depends on the board, and nobody has to be woken for it.

The count is odd during a change, and a reader checks it again after copying. That needs stores and
loads to stay in order with no fences, of which Python has none. So only x86 uses a board.
"""

import os
import platform
import select
import time
from collections.abc import Iterator, Sequence

from teletensor_protocol import polling
from teletensor_protocol.codec import Packet

BYTES = 1 << 14
IS_SAFE = platform.machine() == "x86_64"

_HEAD_BYTES = 16
_GLANCES = range(32)  # Between system calls. They take about a microsecond, and hold the GIL.


class Board:
    def __init__(self, memory: memoryview) -> None:
        """It takes the last BYTES of `memory`."""
        self._head = memory[-BYTES : _HEAD_BYTES - BYTES].cast("Q")  # The count, and a length.
        self._body = memory[_HEAD_BYTES - BYTES :]
        self._seen = 0

    def show(self, packet: Packet) -> None:
        if type(packet) is bytes and (length := len(packet)) <= BYTES - _HEAD_BYTES:
            head = self._head
            head[0] = count = head[0] + 1
            head[1] = length
            self._body[:length] = packet
            head[0] = count + 1

    def watch(self, fds: Sequence[int]) -> Iterator[bytes | None]:
        """New packets, and None now and then. It ends soon, or when one of `fds` is ready."""
        head, poller = self._head, select.poll()
        for fd in fds:
            poller.register(fd, select.POLLIN)
        deadline = time.perf_counter() + polling.AWAKE_SECONDS
        while time.perf_counter() < deadline:
            is_ready = poller.poll(0)
            for _ in _GLANCES:
                if (count := head[0]) != self._seen and not count & 1:
                    packet = self._body[: head[1]].tobytes()
                    if head[0] == count:
                        self._seen = count
                        yield packet
            if is_ready:
                return
            yield None
            os.sched_yield()
