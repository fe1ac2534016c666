"""Storages, and the limits that they count against. An op's scratch memory is not counted."""

import contextlib
from dataclasses import dataclass

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import Failure
from teletensor_worker.backend import Backend, Buffer
from teletensor_worker.errors import NoRoomError


@dataclass(slots=True)
class Budget:
    owner: str  # As an error message names it.
    limit: int
    used: int = 0


@dataclass(slots=True, eq=False)
class Storage:
    buffer: Buffer
    nbytes: int
    failure: Failure | None = None  # Why its contents cannot be used.


class Allocator:
    """Allocates for one client, within its own budget and the worker's."""

    def __init__(self, backend: Backend, worker: Budget, client: Budget) -> None:
        self._backend = backend
        self.worker = worker
        self._client = client

    def allocate(self, nbytes: int, *, zeroed: bool) -> Storage:
        return Storage(self._buffer(nbytes, nbytes, zeroed=zeroed), nbytes)

    def release(self, storage: Storage) -> None:
        self._charge(-storage.nbytes)
        storage.buffer, storage.nbytes = None, 0

    def grow(self, storage: Storage, nbytes: int) -> None:
        """Keeps the old bytes and zeroes the new. Changes nothing if it raises."""
        if nbytes <= storage.nbytes:
            return
        # Doubling makes growth row by row cost amortised constant time. Spare capacity takes at
        # most half of what would be left, so that it does not starve other tensors.
        room = min(budget.limit - budget.used for budget in (self.worker, self._client))
        spare = min(2 * storage.nbytes - nbytes, (room - (nbytes - storage.nbytes)) // 2)
        if spare > 0:
            with contextlib.suppress(NoRoomError):
                return self._move(storage, nbytes + spare)
        return self._move(storage, nbytes)

    def _move(self, storage: Storage, nbytes: int) -> None:
        buffer = self._buffer(nbytes, nbytes - storage.nbytes, zeroed=True)
        old_bytes = self._backend.viewer(Layout.contiguous(dtypes.uint8, (storage.nbytes,)))
        old_bytes(buffer)[...] = old_bytes(storage.buffer)
        storage.buffer, storage.nbytes = buffer, nbytes

    def _buffer(self, nbytes: int, charge: int, *, zeroed: bool) -> Buffer:
        for budget in (self.worker, self._client):
            if budget.used + charge > budget.limit:
                raise NoRoomError(self._shortage(charge, budget))
        try:
            buffer = self._backend.allocate(nbytes, zeroed=zeroed)
        except MemoryError:
            message = self._shortage(nbytes, self.worker)
            raise NoRoomError(f"{message}, but the {self._backend.hardware} is full") from None
        self._charge(charge)
        return buffer

    def _charge(self, nbytes: int) -> None:
        self.worker.used += nbytes
        self._client.used += nbytes

    @staticmethod
    def _shortage(wanted: int, budget: Budget) -> str:
        return (
            f"out of memory: wanted {wanted} bytes, and {budget.owner} uses {budget.used} "
            f"of the {budget.limit} allowed"
        )
