"""One client's storages, by id, and the failures that spoil them.

- A command that fails, or meets a spoiled storage, spoils every storage that it would have written.
- A storage that was not touched keeps its bytes, and is *stalled*: usable again once the client
  dismisses the failure. One that was never or only partly written stays spoiled.
- A storage that shares its buffer gets a copy before it is written. A borrowed one is refused.
- On a GPU a failure may come to light later, with the same outcome. See `doubts.py`.
"""

import contextlib
from collections.abc import Sequence

from teletensor_protocol import limits
from teletensor_protocol import messages as m
from teletensor_protocol.messages.published import READ_ONLY
from teletensor_worker.backends.base import NO_BUFFER, Backend
from teletensor_worker.errors import (
    BadValueError,
    DeviceLostError,
    InvalidError,
    NoRoomError,
    SpoiledError,
)
from teletensor_worker.runtime.doubts import Doubts
from teletensor_worker.runtime.memory import Allocator, Block, Loan, Storage


class Storages:
    def __init__(self, backend: Backend, allocator: Allocator) -> None:
        self.allocator = allocator
        self.by_id: dict[int, Storage] = {}
        self.doubts = Doubts(backend, self._spoil_late)
        self.incomplete: set[Storage] = set()  # Spoiled only until late chunks have landed.
        self.pinned: list[Storage] = []  # The borrowed ones that the running command uses.
        self._stalled: set[Storage] = set()

    def usable(self, number: int, needs: int) -> Storage:
        """For reading its first `needs` bytes. Waits for the device if it is in doubt."""
        self._settle(number)
        return self.operand(number, needs)

    def writable(self, number: int, needs: int) -> Storage:
        """For changing it. Call this before looking at the buffer of any operand."""
        self._settle(number)
        return self.target(number, needs)

    def _settle(self, number: int) -> None:
        if self.doubts.open and self.by_id.get(number) in self.doubts.masks:
            self.doubts.settle()

    def operand(self, number: int, needs: int) -> Storage:
        """`usable` with no wait, for an op that `doubts` watches."""
        storage = self.by_id.get(number)
        if storage is None:
            raise InvalidError(f"this client has no storage {number}")
        if storage.failure is not None:
            raise SpoiledError(storage.failure)
        if needs > storage.nbytes:
            raise InvalidError(f"a view reaches byte {needs} of a storage of {storage.nbytes}")
        if storage.loan is not None and storage.block is None:
            storage.block = storage.loan.block().hold()
            storage.buffer = storage.block.buffer
            self.pinned.append(storage)
        return storage

    def unpin(self) -> None:
        """For the end of a command."""
        while self.pinned:
            storage = self.pinned.pop()
            assert storage.block is not None
            storage.block.drop()
            storage.block, storage.buffer = None, NO_BUFFER

    def target(self, number: int, needs: int) -> Storage:
        """`writable` with no wait, likewise."""
        storage = self.operand(number, needs)
        if storage.block is not None:
            if storage.loan is not None:
                raise BadValueError(READ_ONLY)
            self.allocator.unshare(storage)
        return storage

    def share(self, number: int) -> Block:
        """A usable storage's bytes as they are now. The caller must drop the block."""
        storage = self.by_id[number]
        return storage.loan.block().hold() if storage.loan else self.allocator.share(storage)

    def borrow(self, number: int, loan: Loan, nbytes: int) -> None:
        """Makes an unused id a read-only storage, which drops the loan when it is freed."""
        self.by_id[number] = Storage(NO_BUFFER, nbytes, loan=loan)

    def check_unused(self, numbers: Sequence[int]) -> None:
        count = len(numbers)
        for number in numbers:
            if number in self.by_id:
                raise InvalidError("a result's id is in use")
        if count > 1 and len(set(numbers)) < count:
            raise InvalidError("a result's id is in use twice")
        if len(self.by_id) + count > limits.MAX_STORAGES:
            raise NoRoomError(f"a client holds at most {limits.MAX_STORAGES} storages")

    def free(self, number: int) -> None:
        storage = self.by_id.pop(number, None)
        if storage is not None:
            if storage.loan is not None and storage.block is not None:
                self.unpin()
            if storage.failure:
                self._stalled.discard(storage)
                self.incomplete.discard(storage)
            if self.doubts.open:
                self.doubts.forget(storage)
            self.allocator.release(storage)

    def vacate(self, number: int) -> Storage | None:
        """Frees the id of an ordinary storage. The caller must give that a new id or release it."""
        storage = self.by_id.get(number)
        if storage is None or storage.failure or storage.block or storage.loan:
            return None
        if storage in self.doubts.masks:
            return None
        self.allocator.worker.charges += 1  # The worker is not at rest.
        return self.by_id.pop(number)

    def spoil(self, number: int, failure: m.Failure, *, intact: bool) -> None:
        """An unused id becomes a storage that holds nothing but the failure."""
        storage = self.by_id.get(number)
        if storage is not None:
            self._spoil(storage, failure, intact)
        elif len(self.by_id) < limits.MAX_STORAGES:
            self.by_id[number] = Storage(NO_BUFFER, 0, failure)

    def _spoil_late(self, storage: Storage, failure: m.Failure, intact: bool) -> None:
        """A result that was never written keeps no memory, as if the host had seen its op fail."""
        self._spoil(storage, failure, intact)
        if not intact:
            self.allocator.release(storage)

    def _spoil(self, storage: Storage, failure: m.Failure, intact: bool) -> None:
        self.incomplete.discard(storage)
        # While it is shared or borrowed, nothing has touched it.
        if not intact and storage.block is None and storage.loan is None:
            self._stalled.discard(storage)
        elif storage.failure is None:
            self._stalled.add(storage)
        storage.failure = storage.failure or failure

    def stalled_by(self, origin: int) -> list[int]:
        """The ids of those that dismissing the failure would make usable."""
        stalled = {each for each in self._stalled if each.failure and each.failure.origin == origin}
        return [number for number, each in self.by_id.items() if each in stalled] if stalled else []

    def dismiss(self, origin: int) -> None:
        for storage in list(self._stalled):
            if storage.failure is not None and storage.failure.origin == origin:
                storage.failure = None
                self._stalled.remove(storage)

    def close(self) -> None:
        with contextlib.suppress(DeviceLostError):
            self.doubts.settle()  # No kernel may report to memory that has been given back.
        for number in list(self.by_id):
            self.free(number)
