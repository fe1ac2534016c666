"""Copies tensors from worker to worker without the data passing through the master.

The master only hands out tickets; the worker's `transfers` module tells the rest.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from teletensor._base import sites
from teletensor._base.errors import WorkerLostError
from teletensor._client import recording, transfers
from teletensor._client.channel import BATCH_COMMANDS
from teletensor._client.link import Courier, Link
from teletensor._client.passage import Negotiation
from teletensor._client.session import Pending
from teletensor._client.view import StorageView, zero_byte
from teletensor_protocol import auth, limits
from teletensor_protocol import messages as m
from teletensor_protocol.blocks import blocks, runs
from teletensor_protocol.layout import Layout

if TYPE_CHECKING:
    from teletensor._client.session import Session
    from teletensor._client.worker import RemoteWorker

_CHUNK_BYTES = 2 << 20
_PASSAGE_BYTES = 256 << 10  # A shorter copy is not worth opening a passage for.
_WATCHED_BYTES = 512 << 20  # A longer copy is cut short if it turns out to be in vain.
_SECRETS = 256
_PROBE_SECONDS = 2.0
_PAUSE_SECONDS = 0.5  # A worker that takes longer over nothing may have slept through a probe.

# Where the elements go, where they are, and how the one worker reaches the other.
Copy: TypeAlias = tuple[StorageView, StorageView, m.Source]

_new = tuple.__new__  # Makes a record in half the time that calling its class takes.


class Exchange:
    """The transfers among one cluster's workers."""

    def __init__(self, devices: Sequence[RemoteWorker]) -> None:
        self.devices = tuple(devices)
        links = [device._link for device in devices]
        needed: set[Link] = set()
        courier = Courier()
        # Workers rely on tickets rising, and on each offer being followed at once by its take.
        # Nobody holds this while waiting. It is an RLock only because that knows its owner.
        self._lock = threading.RLock()
        held = [self._lock._is_owned, *(link.is_locked_by_us for link in links)]  # type: ignore[attr-defined]
        for link in links:
            link.needed, link.courier, link.held = needed, courier, held
            link.neighbours = [other.channel for other in links if other is not link]
        self._numbers = itertools.count(1)
        # By the receiver's session, and the key of the sender's.
        self._sources: weakref.WeakKeyDictionary[Session, dict[bytes, m.Source | None]]
        self._sources = weakref.WeakKeyDictionary()
        self._passages: dict[bytes, Negotiation] = {}  # By receiver.
        self._secrets: list[bytes] = []
        self._warned = False

    def way(self, tensor: StorageView, device: RemoteWorker) -> m.Source | None:
        """How `device` can fetch `tensor`, if it can."""
        if tensor.device not in self.devices:
            return None
        session = tensor.storage.session
        session.raise_if_lost()
        known = self._sources.setdefault(device._link.live_session(), {})
        if session.key not in known:
            with recording.using(None):
                known[session.key] = self._find_way(tensor.device, session, device)
        return known[session.key]

    def ways(self, tensors: Sequence[StorageView], device: RemoteWorker) -> list[m.Source | None]:
        """`way` for each, at less cost. It is None for those that are there already."""
        there = device._link.channel.session
        known = self._sources.get(there, {}) if device._is_in_reach(there) else {}
        ways: list[m.Source | None] = []
        for tensor in tensors:
            if tensor.device is device:
                ways.append(None)
                continue
            session = tensor.storage.session
            way = None if session.lost else known.get(session.key)
            ways.append(way or self.way(tensor, device))
        return ways

    def fill_all(self, copies: Sequence[Copy]) -> None:
        """`fill` for each, at less cost if all are short."""
        sizes = [tensor.layout.nbytes for _, tensor, _ in copies]
        has_long = max(sizes) >= _PASSAGE_BYTES
        if has_long and not recording.active:  # Side by side, all pairs take as long as one.
            self._begin()
            long = itertools.compress(copies, (size >= _PASSAGE_BYTES for size in sizes))
            going = list({self._negotiation(*copy): None for copy in long})
            while going:
                going = [negotiation for negotiation in going if negotiation.go_on()]
        if has_long or recording.active:
            for copy in copies:
                self.fill(*copy)
            return
        site = self._begin()
        for run in runs(len(copies), BATCH_COMMANDS):
            left = copies[run]
            if sum(sizes[run]) <= _CHUNK_BYTES:  # So Ctrl-C leaves no more on offer than a chunk.
                left = self._send_together(left, site)
            for place, tensor, source in left:
                self._send(tensor, place, source, site)

    def fill(self, place: StorageView, tensor: StorageView, source: m.Source) -> None:
        """A failure spoils the whole storage of `place` for good."""
        if (
            recording.active
            and (trace := recording.current())
            and trace.copy(place, tensor, source)
        ):
            return
        dtype, _, shape, _ = tensor.layout
        nbytes = tensor.layout.nbytes
        site = self._begin()
        if 0 < nbytes < _PASSAGE_BYTES:
            self._send(tensor, place, source, site)
            return
        is_watched, answers = nbytes > _WATCHED_BYTES, []
        if is_watched:  # A tensor whose allocation has failed can be of any size.
            nothing = m.Read(place.storage.id, Layout.contiguous(dtype, (0,)))
            answers.append(place.device._send(place.storage.session, nothing))
        near = self._negotiation(place, tensor, source).chunk_bytes() if nbytes else 0
        for key in blocks(shape, (near or _CHUNK_BYTES) // dtype.itemsize):
            ends = tensor.index(key), place.index(key)
            if answer := self._send(*ends, source, site, is_watched, bool(near)):
                is_watched = False
                answers.append(answer)
            if any(map(_has_failed, answers)):
                break

    def _begin(self) -> int:
        """Returns the caller's site."""
        self.devices[0]._link.refuse_reentry()
        return sites.current(2)

    def _negotiation(
        self, place: StorageView, tensor: StorageView, source: m.Source
    ) -> Negotiation:
        if (negotiation := self._passages.get(source.receiver)) is None:
            new = Negotiation(tensor, place, source.receiver)
            negotiation = self._passages.setdefault(source.receiver, new)
        return negotiation

    def _send(
        self,
        chunk: StorageView,
        place: StorageView,
        source: m.Source,
        site: int,
        wants_reply: bool = False,
        by_passage: bool = False,
    ) -> Pending | None:
        """Returns the offer's reply. An offer that gets no take is dropped with a later one.

        Those for a short chunk wait for company, as small ops do, until anyone waits for a worker.
        """
        sender, receiver = chunk.device._link, place.device._link
        there, here = chunk.storage, place.storage
        is_short = chunk.layout.nbytes < _PASSAGE_BYTES and not by_passage
        while True:
            reply = sender.expect() if wants_reply else None
            with self._lock:
                ticket = _new(m.Ticket, (next(self._numbers), self._secret()))
                terms = source.receiver, source.patience, by_passage
                offer = _new(m.Offer, (there.id, chunk.layout, ticket, *terms))
                take = _new(m.Take, (here.id, place.layout, ticket, source, site))
                is_offered = here.session.has_room() and sender.try_submit(
                    there.session, offer, None, reply, is_short
                )
                if is_offered and receiver.try_submit(here.session, take, None, None, is_short):
                    if is_short:
                        sender.needed.add(sender)
                    return reply
            sender.wait_for_room(there.session)
            receiver.wait_for_room(here.session)

    def _send_together(self, copies: Sequence[Copy], site: int) -> Sequence[Copy]:
        """Hands each worker all of its offers or all of its takes. Returns the copies left to do.

        Each sees the order that `_send` would give it, and no take exists before its offer.
        """
        senders = {chunk.device for _, chunk, _ in copies}
        if not senders.isdisjoint([place.device for place, _, _ in copies]):
            return copies
        offers: dict[tuple[Link, Session], list[m.Request]] = defaultdict(list)
        takes: dict[tuple[Link, Session], list[m.Request]] = defaultdict(list)
        with self._lock:
            for place, chunk, source in copies:
                ticket = next(self._numbers), self._secret()
                there, here = chunk.storage, place.storage
                offer = there.id, chunk.layout, ticket, source.receiver, source.patience, False
                take = here.id, place.layout, ticket, source, site
                offers[chunk.device._link, there.session].append(_new(m.Offer, offer))
                takes[place.device._link, here.session].append(_new(m.Take, take))
            if not all(session.has_room() for _, session in takes):
                return copies
            for (link, session), requests in offers.items():
                if not link.try_submit_all(session, requests):
                    return copies
                link.needed.add(link)
            refused = [
                session
                for (link, session), requests in takes.items()
                if not link.try_submit_all(session, requests)
            ]
        return [copy for copy in copies if copy[0].storage.session in refused] if refused else ()

    def _secret(self) -> bytes:
        """They are drawn many at a time, since a call to the system lets other threads in."""
        if not self._secrets:
            size, drawn = limits.SECRET_BYTES, secrets.token_bytes(_SECRETS * limits.SECRET_BYTES)
            self._secrets = [drawn[start : start + size] for start in range(0, len(drawn), size)]
        return self._secrets.pop()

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
        if is_local or self._reaches(origin, device, source):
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

    def _reaches(self, origin: RemoteWorker, device: RemoteWorker, source: m.Source) -> bool:
        """Tries one byte. Behind a tunnel, the address may lead nowhere or to another worker."""
        for _ in range(2):
            probe = source._replace(
                receiver=secrets.token_bytes(limits.SECRET_BYTES),
                patience=min(source.patience, _PROBE_SECONDS),
                refusal_is_final=True,
            )
            answers = origin._link.expect(), device._link.expect()  # The timeout runs from here.
            there, here = zero_byte(origin), zero_byte(device)
            self._send(there, here, probe, self._begin())
            with contextlib.suppress(WorkerLostError):
                transfers.read_small(here)
                return True
            # Raises again, unless both workers are well and only the way between them is not.
            asked_at = time.monotonic()
            for end, answer in zip((there, here), answers, strict=True):
                end.device._link.submit(end.storage.session, m.Noop(), None, answer)
                end.device._receive(end.storage.session, answer, m.Done)
            if time.monotonic() - asked_at < _PAUSE_SECONDS:
                break
        return False


def _has_failed(reply: Pending) -> bool:
    """Whether it shows a failure that lasts. One that is due to a lost worker may not."""
    result = reply.answer and reply.answer[0]
    return type(result) is m.Failure and result.kind != "lost"
