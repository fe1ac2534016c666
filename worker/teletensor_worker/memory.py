"""Storages, and the limits that they count against. An op's scratch memory is not counted."""

import contextlib
import math
import re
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
        self.client = client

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
        room = min(budget.limit - budget.used for budget in (self.worker, self.client))
        spare = min(2 * storage.nbytes - nbytes, (room - (nbytes - storage.nbytes)) // 2)
        if spare > 0:
            with contextlib.suppress(NoRoomError):
                return self._move(storage, nbytes + spare)
        return self._move(storage, nbytes)

    def explain(self, error: MemoryError) -> NoRoomError:
        """Puts a shortage of scratch memory in the same words as any other."""
        return self._full(f"{_bytes_wanted(error) or 'more'} bytes of scratch memory")

    def _full(self, wanted: str) -> NoRoomError:
        message = self._shortage(wanted, self.worker)
        return NoRoomError(f"{message}, but the {self._backend.hardware} is full")

    def _move(self, storage: Storage, nbytes: int) -> None:
        buffer = self._buffer(nbytes, nbytes - storage.nbytes, zeroed=True)
        old_bytes = self._backend.viewer(Layout.contiguous(dtypes.uint8, (storage.nbytes,)))
        old_bytes(buffer)[...] = old_bytes(storage.buffer)
        storage.buffer, storage.nbytes = buffer, nbytes

    def _buffer(self, nbytes: int, charge: int, *, zeroed: bool) -> Buffer:
        for budget in (self.worker, self.client):
            if budget.used + charge > budget.limit:
                raise NoRoomError(self._shortage(f"{charge} bytes", budget))
        try:
            buffer = self._backend.allocate(nbytes, zeroed=zeroed)
        except MemoryError:
            raise self._full(f"{nbytes} bytes") from None
        self._charge(charge)
        return buffer

    def _charge(self, nbytes: int) -> None:
        self.worker.used += nbytes
        self.client.used += nbytes

    @staticmethod
    def _shortage(wanted: str, budget: Budget) -> str:
        return (
            f"out of memory: wanted {wanted}, and {budget.owner} uses {budget.used} "
            f"of the {budget.limit} allowed"
        )


def _bytes_wanted(error: MemoryError) -> int | None:
    """NumPy's error has the array's shape and dtype, and CuPy's has the number in its message."""
    if hasattr(error, "shape") and hasattr(error, "dtype"):
        return int(math.prod(error.shape) * error.dtype.itemsize)
    match = re.search(r"allocating ([\d,]+) bytes", str(error))
    return int(match[1].replace(",", "")) if match else None
