"""Asks one worker, and turns its failures into exceptions."""

from __future__ import annotations

from typing import TypeVar

from teletensor._base import sites
from teletensor._base.errors import (
    Error,
    OutOfMemoryError,
    ProtocolError,
    RemoteError,
    RemoteFileNotFoundError,
    RemoteIndexError,
    RemoteOSError,
    RemoteValueError,
    WorkerLostError,
)
from teletensor._client.exchange import Exchange
from teletensor._client.link import Link
from teletensor._client.session import Pending, Session
from teletensor_protocol import dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame

R = TypeVar("R", bound=m.Result)

_ERRORS: dict[m.FailureKind, type[Error]] = {
    "invalid": ProtocolError,
    "memory": OutOfMemoryError,
    "index": RemoteIndexError,
    "value": RemoteValueError,
    "missing": RemoteFileNotFoundError,
    "file": RemoteOSError,
    "lost": WorkerLostError,
    "internal": RemoteError,
}


class RemoteWorker:
    """The base of Device. Its members have underscores since users see them there."""

    def __init__(self, link: Link, address: str) -> None:
        self._link = link
        self._address = address
        self._exchange = Exchange([self])  # Until it joins a cluster.

    @property
    def address(self) -> str:
        """Where the worker listens."""
        return self._address

    @property
    def _welcome(self) -> m.Welcome:
        assert self._link.channel.welcome is not None
        return self._link.channel.welcome

    def _is_in_reach(self, session: Session | None = None) -> bool:
        return self._link.channel.welcomed and not (session and session.lost)

    def _has(self, request: type[m.Request]) -> bool:
        """Whether it can be asked that. Sending what it lacks raises ProtocolError."""
        return request not in self._link.channel.lacks

    def _send(self, session: Session, request: m.Request) -> Pending:
        """Asks without waiting. Pass the result to `_receive`."""
        pending = self._link.expect()
        self._link.submit(session, request, None, pending)
        return pending

    def _receive(self, session: Session, pending: Pending, expected: type[R]) -> tuple[R, Frame]:
        result, payload = self._link.wait(session, pending)
        if isinstance(result, expected):
            return result, payload
        if not isinstance(result, m.Failure):
            raise ProtocolError(f"{self.address} replied {result}, not {expected.__name__}")
        where = sites.describe(result.site)
        # Which step of a call found no room is an accident, so the call is named.
        name = (result.kind == "memory" and sites.called(result.site)) or result.op
        try:
            raise _ERRORS[result.kind](
                f"{name} failed on {result.worker or self.address}: {result.message}{where}"
            )
        finally:  # In this order, Ctrl-C cannot dismiss a failure without showing it.
            self._link.submit(session, m.Dismiss(result.origin))
            for link in {device._link for device in self._exchange.devices} - {self._link}:
                link.submit_if_room(m.Dismiss(result.origin))  # It may have spread to them.

    def _ask(self, session: Session, request: m.Request, expected: type[R]) -> R:
        pending = self._send(session, request)
        self._link.round_trips += 1
        return self._receive(session, pending, expected)[0]

    def _ask_count(self, session: Session, request: m.Request) -> int:
        return self._count(self._ask(session, request, m.Scalar))

    def _count(self, scalar: m.Scalar) -> int:
        dtype, bits = scalar
        count = int.from_bytes(bits, "little", signed=True)
        if dtype != dtypes.int64 or len(bits) != dtype.itemsize or count < 0:
            raise ProtocolError(
                f"{self.address} sent a count as {dtype} {bits.hex()}, not as int64"
            )
        return count
