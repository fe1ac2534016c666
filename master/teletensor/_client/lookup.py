"""Follows a host name to where it points now.

libzmq would look it up on the thread that also keeps other workers' heartbeats going.
"""

import contextlib
import socket
import time
from typing import TYPE_CHECKING

from teletensor_protocol import imports
from teletensor_protocol.address import Address

if TYPE_CHECKING:
    from concurrent.futures import Future

    from teletensor._client import preflight
else:
    preflight = imports.Deferred("teletensor._client.preflight")

_PAUSE_SECONDS = 0.5


class Lookup:
    def __init__(self, endpoint: str, numeric: str) -> None:
        """`numeric` is what `endpoint` stood for a moment ago, or empty if it has no name."""
        self.endpoint = numeric or endpoint
        self._name = Address.parse(endpoint) if self.endpoint != endpoint else None
        self._running: Future[None] | None = None
        self._due = 0.0

    def refresh(self) -> None:
        """Never waits. The answer shows in `endpoint` when it has come."""
        is_idle = self._running is None or self._running.done()
        if self._name and is_idle and time.monotonic() >= self._due:
            self._due = time.monotonic() + _PAUSE_SECONDS
            with contextlib.suppress(RuntimeError):  # There are no more threads to be had.
                self._running = preflight.in_background(self._look_up)

    def _look_up(self) -> None:
        assert self._name is not None
        entries = socket.getaddrinfo(*self._name, socket.AF_INET, socket.SOCK_STREAM)
        found = [str(self._name._replace(host=str(entry[4][0]))) for entry in entries]
        if self.endpoint not in found:
            self.endpoint = found[0]
