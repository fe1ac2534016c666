"""Keeps a few blocks under way, so that workers stay busy while memory stays bounded."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from teletensor._base.errors import Error, RemoteError
from teletensor._client import transfers
from teletensor._client.session import Pending, Session
from teletensor._core.backing import Backing
from teletensor._core.dense import Dense
from teletensor._core.device import Device
from teletensor._files.parts import BLOCK_BYTES
from teletensor._files.progress import Progress
from teletensor_protocol import messages as m
from teletensor_protocol.codec import HostArray
from teletensor_protocol.layout import Layout

_BLOCKS_AHEAD = 3  # For each worker.
_MAX_REQUESTS = 256


def _nothing_of(part: Dense) -> Dense:
    """Reading it costs nothing, and still raises whatever has spoiled the storage."""
    return Dense(part.device, part.storage, Layout.contiguous(part.layout.dtype, (0,)))


def check_usable(tensors: Iterable[Backing]) -> None:
    """Raises now what would otherwise be found only after gigabytes, or not at all."""
    parts = [part for data in tensors for part in cast("Sequence[Dense]", data.parts)]
    if parts:
        transfers.download([(_nothing_of(p), np.empty(0, p.layout.dtype)) for p in parts])


class _Asked(NamedTuple):
    device: Device
    session: Session
    pending: Pending
    expected: type[m.Result]
    nbytes: int


class Pipeline:
    """A context manager, which waits for all answers on the way out."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._asked: deque[_Asked] = deque()
        self._nbytes = 0

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            while self._asked and error is None:
                self._collect()
        except RemoteError as failure:
            error = failure
            raise
        finally:  # A failure that nobody collects would be raised again by `synchronize`.
            while self._asked and isinstance(error, RemoteError):
                with contextlib.suppress(Error):
                    self._collect()

    def ask(
        self,
        device: Device,
        session: Session,
        request: m.Request,
        nbytes: int = 0,
        expected: type[m.Result] = m.Done,
    ) -> None:
        """Sends a request, whose answer says that `nbytes` more have been dealt with."""
        self._add(_Asked(device, session, device._send(session, request), expected, nbytes))

    def follow(self, written: Dense) -> None:
        """Counts a view as under way until the commands that write it have run."""
        request = m.Read(written.storage.id, _nothing_of(written).layout)
        self.ask(written.device, written.storage.session, request, written.nbytes, m.Data)

    def write(self, target: Dense, fill: Callable[[HostArray], object]) -> None:
        """Sends the values that `fill` puts in an array of the target's shape."""
        pending = transfers.write_from(target, fill)
        self._add(_Asked(target.device, target.storage.session, pending, m.Done, target.nbytes))

    def limit(self, nbytes: int) -> None:
        """Waits until no more than that is under way."""
        while self._nbytes > nbytes or len(self._asked) > _MAX_REQUESTS:
            self._collect()

    def take_turns(self, streams: Iterable[Iterator[None]], workers: int) -> None:
        """Steps through streams of requests side by side, so that all workers are busy at once."""
        for _ in itertools.zip_longest(*streams):
            self.limit(_BLOCKS_AHEAD * BLOCK_BYTES * workers)

    def _add(self, asked: _Asked) -> None:
        self._asked.append(asked)
        self._nbytes += asked.nbytes

    def _collect(self) -> None:
        device, session, pending, expected, nbytes = self._asked.popleft()
        self._nbytes -= nbytes
        device._receive(session, pending, expected)
        self._progress.advance(nbytes)
