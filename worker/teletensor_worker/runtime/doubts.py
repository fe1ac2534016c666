"""Which of a client's storages depend on ops that the device may yet find to have failed.

On a GPU, an op that can fail on its data is lent a flag, and the host goes on without waiting. The
flag is *open* until the host has seen the op finish. A storage's *doubts* are the open flags of all
that went into it, as a mask. A kernel tests them before it writes to an existing storage, and so
skips what the host would have skipped. *Settling* waits for the device, and spoils the storages
whose doubts came true.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

from teletensor_protocol.messages import Failure
from teletensor_worker.backends.base import Backend
from teletensor_worker.errors import RefusedError
from teletensor_worker.runtime.memory import Storage

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.flags import Flags

# Makes the failure of the op that raised a flag, given the error and the step of a program.
Blame: TypeAlias = Callable[[RefusedError, int], Failure]

_HALF = 32  # Flags are lent in turn, and taken back half of them at a time.


class Doubts:
    def __init__(self, backend: Backend, spoil: Callable[[Storage, Failure, bool], None]) -> None:
        """`spoil` is also told whether the storage's bytes are intact."""
        self.open: dict[int, Blame] = {}  # By flag, oldest first.
        self.masks: dict[Storage, int] = {}
        self._at_birth: dict[Storage, int] = {}  # The doubts on whether it was ever written.
        self._backend = backend
        self._spoil = spoil
        self._flags: Flags | None = None
        self._next = 0

    def watch(self, operands: Iterable[Storage], blame: Blame | None, *, waits: bool) -> int:
        """Readies the device for one op, which is lent a flag if it has a `blame`.

        Call it before testing the operands for failures. With `waits`, their doubts are settled
        now. Returns the doubts on what the op writes. If there are any, `unwatch` must follow.
        """
        if blame is not None and self._next % _HALF == 0 and self.open:
            self._take_back(self._next // _HALF)
        masks, mask, own = self.masks, 0, None
        for storage in operands:
            mask |= masks.get(storage, 0)
        if mask and waits:
            self.settle()
            mask = 0
        if blame is not None:
            own, self._next = self._next, (self._next + 1) % (2 * _HALF)
            self.open[own] = blame
            mask |= 1 << own
        if mask:
            (self._flags or self._make_flags()).watch(mask, own)
        return mask

    def unwatch(self) -> None:
        if self._flags is not None:
            self._flags.unwatch()

    def cast(self, storage: Storage, mask: int, *, is_new: bool) -> None:
        """Records what `watch` returned for an op that wrote this storage."""
        self.masks[storage] = self.masks.get(storage, 0) | mask
        if is_new:
            self._at_birth[storage] = mask

    def forget(self, storage: Storage) -> None:
        if self.masks.pop(storage, 0):
            self._at_birth.pop(storage, 0)

    def settle(self) -> None:
        if not self.open:
            return
        self._backend.synchronize()
        if self._flags is not None and self._flags.any_raised():
            reports = self._flags.lower()
            for flag, blame in self.open.items():
                if flag in reports:
                    self._come_true(1 << flag, blame(*reports[flag]))
        self.open.clear()
        self.masks.clear()
        self._at_birth.clear()
        self._next = 0

    def _come_true(self, bit: int, failure: Failure) -> None:
        for storage, mask in self.masks.items():
            if mask & bit:
                self._spoil(storage, failure, not self._at_birth.get(storage, 0) & bit)

    def _take_back(self, half: int) -> None:
        """The other half's ops stay queued meanwhile, so the device is never left idle."""
        flags = self._flags or self._make_flags()
        flags.turn_to(half)
        if flags.any_raised():
            self.settle()
            return
        kept = (2**_HALF - 1) << _HALF * (1 - half)
        self.open = {flag: blame for flag, blame in self.open.items() if kept >> flag & 1}
        self.masks, self._at_birth = (
            {storage: mask & kept for storage, mask in masks.items() if mask & kept}
            for masks in (self.masks, self._at_birth)
        )

    def _make_flags(self) -> "Flags":
        from teletensor_worker.backends.cuda.flags import Flags

        assert self._backend.gpu is not None
        self._flags = Flags(self._backend.gpu)
        return self._flags
