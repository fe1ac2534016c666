"""A short cut for small messages between a master and a worker that it started.

ZeroMQ hands each message to a thread at each end, and waking those takes most of a small round
trip. The lane is a pair of Unix packet sockets, which the two callers use themselves. It goes
beside the ZeroMQ connection, which still carries greetings, heartbeats and all that does not fit.

A packet arrives whole or not at all, and is with the receiver when `send` returns. So the worker
keeps commands in order by emptying the lane before it heeds ZeroMQ, and the master by using the
lane only when all that it sent through ZeroMQ has run. Replies need no order.
"""

from teletensor_protocol.codec import Packet

_MAX_BYTES = 1 << 16


class Lane:
    """One end, which must not block. The master's first packet is its session's key."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_open = True  # Until the other end has gone. It must not be polled after that.
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115

    def send(self, packet: Packet) -> bool:
        """Returns False if it has to go another way."""
        if type(packet) is not bytes or len(packet) > _MAX_BYTES:
            return False
        try:
            return self._file.write(packet) is not None
        except OSError:
            return False

    def receive(self) -> bytes | None:
        try:
            packet: bytes | None = self._file.read(_MAX_BYTES)
        except ConnectionError:
            packet = b""
        if packet == b"":
            self.is_open = False
        return packet or None

    def close(self) -> None:
        self.is_open = False
        self._file.close()
