"""One worker, as users and tensors see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from teletensor import _dense, _sites, _transfer
from teletensor._backing import Backing, Placement
from teletensor._direct import Exchange
from teletensor._errors import (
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
from teletensor._link.link import Link
from teletensor._link.session import Pending, Session
from teletensor_protocol import dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import Attrs, Op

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


class Memory(NamedTuple):
    """Bytes of tensors on a worker, over all of its clients."""

    allocated: int
    limit: int


class Device(Placement):
    """One worker of a cluster. Get it from `cluster.devices` or `x.device`."""

    def __init__(self, link: Link, address: str) -> None:
        self._link = link
        self._address = address
        self._exchange = Exchange([self])  # Until it joins a cluster.

    @property
    def address(self) -> str:
        return self._address

    @property
    def backend(self) -> str:
        """Either "cupy" or "numpy"."""
        return self._welcome.backend

    @property
    def hardware(self) -> str:
        """What the worker runs on, such as the name of its GPU."""
        return self._welcome.hardware

    def memory(self) -> Memory:
        """Asks the worker, once our earlier calls have run."""
        return Memory(*self._ask(self._link.live_session(), m.Memory(), m.Usage))

    def __repr__(self) -> str:
        return f"Device({self.address!r}, backend={self.backend!r})"

    def __reduce__(self) -> str:
        raise TypeError("a Device belongs to its connection and cannot be pickled")

    def __copy__(self) -> Device:
        return self

    def __deepcopy__(self, memo: object) -> Device:
        return self

    @property
    def _welcome(self) -> m.Welcome:
        assert self._link.line.welcome is not None
        return self._link.line.welcome

    def _create(self, op: Op, scalars: Sequence[np.generic], attrs: Attrs) -> list[Backing]:
        return _dense.run(self, op, scalars, attrs, None)

    def _upload(self, data: HostArray, dtype: DType) -> Backing:
        return _transfer.upload([(self, data)], dtype)[0]

    def _adopt(self, source: Backing) -> Backing:
        if isinstance(source, _dense.Dense) and source.device in self._exchange.devices:
            return self._exchange.copy(source, self)
        return _transfer.relay(self, source)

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
        where = _sites.describe(result.site)
        try:
            raise _ERRORS[result.kind](
                f"{result.op} failed on {result.worker or self.address}: {result.message}{where}"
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
