"""Copies tensors from worker to worker without the data passing through the master.

The master only hands out tickets; the worker's `transfers` module tells the rest.
"""

from __future__ import annotations

import itertools
import secrets
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from teletensor._base import sites, striding
from teletensor._base.errors import WorkerLostError
from teletensor._client import recording, transfers
from teletensor._client.view import StorageView, zero_byte
from teletensor_protocol import auth, limits
from teletensor_protocol import messages as m

if TYPE_CHECKING:
    from teletensor._client.session import Session
    from teletensor._client.worker import RemoteWorker

_CHUNK_BYTES = 2 << 20
_PROBE_SECONDS = 2.0


class Exchange:
    """The transfers among one cluster's workers."""

    def __init__(self, devices: Sequence[RemoteWorker]) -> None:
        self.devices = tuple(devices)
        # Workers rely on tickets rising, and on each offer being followed at once by its take.
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._sources: weakref.WeakKeyDictionary[
            Session, weakref.WeakKeyDictionary[Session, m.Source | None]
        ] = weakref.WeakKeyDictionary()
        self._warned = False

    def way(self, tensor: StorageView, device: RemoteWorker) -> m.Source | None:
        """How `device` can fetch `tensor`, if it can."""
        if tensor.device not in self.devices:
            return None
        session = tensor.storage.session
        session.raise_if_lost()
        known = self._sources.setdefault(session, weakref.WeakKeyDictionary())
        if (there := device._link.live_session()) not in known:
            with recording.using(None):
                known[there] = self._find_way(tensor.device, session, device)
        return known[there]

    def fill(self, place: StorageView, tensor: StorageView, source: m.Source) -> None:
        """A failure spoils the whole storage of `place` for good."""
        if (
            recording.active
            and (trace := recording.current())
            and trace.copy(place, tensor, source)
        ):
            return
        dtype, _, shape, _ = tensor.layout
        for key in striding.blocks(shape, _CHUNK_BYTES // dtype.itemsize):
            self._send(tensor.index(key), place.index(key), source)

    def _send(self, chunk: StorageView, place: StorageView, source: m.Source) -> None:
        with self._lock:
            ticket = m.Ticket(next(self._numbers), secrets.token_bytes(limits.SECRET_BYTES))
            offer = m.Offer(
                chunk.storage.id, chunk.layout, ticket, source.receiver, source.patience
            )
            chunk.device._link.submit(chunk.storage.session, offer)
            take = m.Take(place.storage.id, place.layout, ticket, source, sites.current())
            place.device._link.submit(place.storage.session, take)

    def _find_way(
        self, origin: RemoteWorker, session: Session, device: RemoteWorker
    ) -> m.Source | None:
        target, welcome = origin._link.target, origin._welcome
        is_local = target.endpoint.startswith("ipc://")
        source = m.Source(
            name=origin.address,
            endpoint=welcome.advertised or target.endpoint,
            public_key=target.keys.worker_public if target.keys else b"",
            guest_key=welcome.guest_key,
            session=auth.public_name(session.key),
            receiver=secrets.token_bytes(limits.SECRET_BYTES),
            patience=target.timeout,
            refusal_is_final=is_local,
        )
        if is_local or self._reaches(origin, session, device, source):
            return source
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"the worker at {device.address} cannot reach the one at {source.endpoint}, so "
                "data between workers goes through this process; start workers with --advertise "
                "HOST:PORT to say where the others can reach them",
                RuntimeWarning,
                stacklevel=sites.depth(),
            )
        return None

    def _reaches(
        self, origin: RemoteWorker, session: Session, device: RemoteWorker, source: m.Source
    ) -> bool:
        """Tries one byte. Behind a tunnel, the address may lead nowhere or to another worker."""
        probe = source._replace(
            receiver=secrets.token_bytes(limits.SECRET_BYTES),
            patience=min(source.patience, _PROBE_SECONDS),
            refusal_is_final=True,
        )
        there, here = zero_byte(origin), zero_byte(device)
        self._send(there, here, probe)
        try:
            transfers.read_small(here)
        except WorkerLostError:
            # Raises again, unless both workers are well and only the way between them is not.
            origin._ask(session, m.Noop(), m.Done)
            device._ask(here.storage.session, m.Noop(), m.Done)
            return False
        return True
