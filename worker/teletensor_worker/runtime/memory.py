"""Storages, and the limits that they count against. An op's scratch memory is not counted.

The worker's budget counts each buffer once, for as long as anyone holds it. A client's budget
counts the storages that it made, whether or not they are shared, and none that it has borrowed.
"""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import Failure
from teletensor_worker.backends.aside import undivided
from teletensor_worker.backends.base import NO_BUFFER, Backend, Buffer
from teletensor_worker.errors import NoRoomError


@dataclass(slots=True)
class Budget:
    owner: str  # As an error message names it.
    limit: int
    used: int = 0
    peak: int = 0  # Kept for a client's alone.
    charges: int = 0  # How often it has grown. Kept for the worker's alone.
    # What the worker keeps only for speed. It is not `used`, since it goes when that needs room.
    cached: int = 0
    clear_cache: Callable[[], None] | None = None

    def make_way(self, nbytes: int) -> None:
        """Clears the cache if it would be over half of what is unused after `nbytes` more."""
        if self.clear_cache and self.used + nbytes + 2 * self.cached > self.limit:
            self.clear_cache()
            self.cached, self.clear_cache = 0, None


@dataclass(slots=True, eq=False)
class Block:
    """A buffer with several holders: published versions, and storages. Nobody writes to it."""

    buffer: Buffer
    nbytes: int
    budget: Budget  # The worker's.
    holders: int = 1

    def hold(self) -> Self:
        self.holders += 1
        return self

    def drop(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.budget.used -= self.nbytes
            self.buffer = NO_BUFFER


class Loan(Protocol):
    """What a borrowed storage stands for. Its bytes may lie elsewhere from command to command."""

    def block(self) -> Block:
        """Its bytes, which stay as they are only while the block is held."""

    def drop(self) -> None: ...


@dataclass(slots=True, eq=False)
class Storage:
    buffer: Buffer
    nbytes: int
    failure: Failure | None = None  # Why its contents cannot be used.
    block: Block | None = None  # Set while the buffer is shared.
    # It came from a published version, and can never be written. It has a buffer and a block only
    # while a command uses it.
    loan: Loan | None = None


class Allocator:
    """Allocates for one client, within its own budget and the worker's."""

    def __init__(self, backend: Backend, worker: Budget, client: Budget) -> None:
        self._backend = backend
        self.worker = worker
        self.client = client
        self._budgets = (worker, client)

    def allocate(self, nbytes: int, *, zeroed: bool) -> Storage:
        buffer = self._buffer(nbytes, nbytes, self._budgets, zeroed=zeroed)
        self._charge(nbytes)
        return Storage(buffer, nbytes)

    def reserve(self, nbytes: int) -> Storage:
        """Counts memory that is held elsewhere, until the result is released."""
        for budget in self._budgets:
            if budget.used + nbytes > budget.limit:
                raise NoRoomError(self._shortage(f"{nbytes} bytes", budget))
        self.worker.make_way(nbytes)
        self._charge(nbytes)
        return Storage(NO_BUFFER, nbytes)

    def release(self, storage: Storage) -> None:
        if storage.loan is not None:
            storage.loan.drop()
        elif storage.block is None:
            self.worker.used -= storage.nbytes
            self.client.used -= storage.nbytes
        else:
            self.client.used -= storage.nbytes
            storage.block.drop()
            storage.block = None
        storage.buffer, storage.nbytes = NO_BUFFER, 0

    def share(self, storage: Storage) -> Block:
        """The storage's bytes as they are now, at no cost. The caller must drop the block."""
        if storage.block is None:
            storage.block = Block(storage.buffer, storage.nbytes, self.worker)
        return storage.block.hold()

    def unshare(self, storage: Storage) -> None:
        """Gives a storage a buffer that nobody else holds. Changes nothing if it raises."""
        block = storage.block
        assert block is not None
        if block.holders > 1:
            try:
                buffer = self._buffer(block.nbytes, block.nbytes, (self.worker,), zeroed=False)
            except NoRoomError as error:
                raise NoRoomError(f"{error}; writing to a published tensor copies it") from None
            self._copy(storage.buffer, buffer, storage.nbytes)
            self.worker.used += block.nbytes
            storage.buffer = buffer
            block.drop()
        storage.block = None

    def grow(self, storage: Storage, nbytes: int) -> None:
        """Keeps the old bytes and zeroes the new. Changes nothing if it raises."""
        if nbytes <= storage.nbytes:
            return
        # Doubling makes growth row by row cost amortised constant time. Spare capacity takes at
        # most half of what would be left, so that it does not starve other tensors.
        room = min(budget.limit - budget.used for budget in self._budgets)
        spare = min(2 * storage.nbytes - nbytes, (room - (nbytes - storage.nbytes)) // 2)
        if spare > 0:
            with contextlib.suppress(NoRoomError):
                return self._move(storage, nbytes + spare)
        return self._move(storage, nbytes)

    def new_block(self, nbytes: int) -> Block:
        """Memory that counts against the worker alone, and holds old data."""
        buffer = self._buffer(nbytes, nbytes, (self.worker,), zeroed=False)
        self.worker.used += nbytes
        return Block(buffer, nbytes, self.worker)

    def resize_block(self, block: Block, nbytes: int) -> None:
        """For its only holder. New bytes hold old data. Changes nothing if it raises."""
        extra = nbytes - block.nbytes
        if self.worker.used + extra > self.worker.limit and extra > 0:
            raise NoRoomError(self._shortage(f"{extra} bytes", self.worker))
        if not _reallocate(block, nbytes):
            buffer = self._buffer(nbytes, extra, (), zeroed=False)
            self._copy(block.buffer, buffer, min(nbytes, block.nbytes))
            block.buffer = buffer
        self.worker.used += extra
        block.nbytes = nbytes

    def explain(self, error: MemoryError) -> NoRoomError:
        """Puts a shortage of scratch memory in the same words as any other."""
        return self._full(f"{_bytes_wanted(error) or 'more'} bytes of scratch memory")

    def _full(self, wanted: str) -> NoRoomError:
        message = self._shortage(wanted, self.worker)
        return NoRoomError(f"{message}, but the {self._backend.hardware} is full")

    def _move(self, storage: Storage, nbytes: int) -> None:
        buffer = self._buffer(nbytes, nbytes - storage.nbytes, self._budgets, zeroed=True)
        self._copy(storage.buffer, buffer, storage.nbytes)
        self._charge(nbytes - storage.nbytes)
        storage.buffer, storage.nbytes = buffer, nbytes

    @undivided()  # Budgets are checked before it and charged after it, and a block may be shared.
    def _copy(self, source: Buffer, buffer: Buffer, nbytes: int) -> None:
        first_bytes = self._backend.viewer(Layout.contiguous(dtypes.uint8, (nbytes,)))
        first_bytes(buffer)[...] = first_bytes(source)

    def _buffer(
        self, nbytes: int, charge: int, budgets: tuple[Budget, ...], *, zeroed: bool
    ) -> Buffer:
        """Checks that `budgets` have room for `charge`, which the caller then adds to them."""
        for budget in budgets:
            if budget.used + charge > budget.limit:
                raise NoRoomError(self._shortage(f"{charge} bytes", budget))
        if self.worker.cached:
            self.worker.make_way(charge)
        try:
            return self._backend.allocate(nbytes, zeroed=zeroed)
        except MemoryError:
            raise self._full(f"{nbytes} bytes") from None

    def _charge(self, nbytes: int) -> None:
        self.worker.charges += 1
        self.worker.used += nbytes
        self.client.used += nbytes
        if self.client.used > self.client.peak:
            self.client.peak = self.client.used

    @staticmethod
    def _shortage(wanted: str, budget: Budget) -> str:
        return (
            f"out of memory: wanted {wanted}, and {budget.owner} uses {budget.used} "
            f"of the {budget.limit} allowed"
        )


def _reallocate(block: Block, nbytes: int) -> bool:
    """The system moves a large array's pages without copying them, or needing room for two."""
    if not isinstance(block.buffer, np.ndarray):
        return False
    try:
        block.buffer.resize(nbytes)
    except (ValueError, MemoryError):  # Something still refers to it, or there is no room.
        return False
    return True


def _bytes_wanted(error: MemoryError) -> int | None:
    """NumPy's error has the array's shape and dtype, and CuPy's has the number in its message."""
    if hasattr(error, "shape") and hasattr(error, "dtype"):
        return int(math.prod(error.shape) * error.dtype.itemsize)
    match = re.search(r"allocating ([\d,]+) bytes", str(error))
    return int(match[1].replace(",", "")) if match else None
