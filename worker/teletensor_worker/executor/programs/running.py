"""One run of a compiled program.

It takes all the memory that it will need before its first step, so that a shortage changes nothing.
To the device's error flags it is one op, with one flag.
"""

import contextlib
import struct
import time
from collections.abc import Iterable, Sequence

from teletensor_protocol.dtypes import Number
from teletensor_worker.backends.base import NO_BUFFER, Backend
from teletensor_worker.backends.cuda.kernel import NO_WATCH
from teletensor_worker.errors import NoRoomError, SpoiledError
from teletensor_worker.executor.programs.compiler import TURN_SECONDS, Schedule, Turns
from teletensor_worker.executor.programs.replay import Stage
from teletensor_worker.executor.programs.schedule import Frame, Launch, Run
from teletensor_worker.runtime.doubts import Blame
from teletensor_worker.runtime.memory import Storage
from teletensor_worker.runtime.storages import Storages


class ProgramRunner:
    __slots__ = ("_backend", "_stage", "_storages", "launch")

    def __init__(self, backend: Backend, stage: Stage, storages: Storages) -> None:
        """One serves all of a client's runs, which come one after another."""
        self.launch: Launch | None = None  # The one that is being made, if it is in no graph.
        self._backend = backend
        self._stage = stage
        self._storages = storages

    def watch(self, schedule: Schedule, inputs: Sequence[int], blame: Blame) -> int:
        """Comes before the inputs are tested for failures. Returns the doubts on the results."""
        doubts = self._storages.doubts
        if not doubts.open and not schedule.can_fail:
            return 0
        touched = filter(None, map(self._storages.by_id.get, inputs))
        own = blame if schedule.can_fail else None
        return doubts.watch(touched, own, waits=not schedule.is_guarded)

    def run(
        self,
        schedule: Schedule,
        held: list[Storage],
        starts: list[int],
        numbers: Sequence[Number],
        mask: int,
        blame: Blame,
    ) -> Turns[None]:
        """`held` are the inputs and then the results, and `starts` has where each input starts."""
        allocator, gpu, replayer = self._storages.allocator, self._backend.gpu, schedule.replayer
        buffers = [storage.buffer for storage in held]
        starts += [0] * (len(held) + 1 - len(starts))
        addresses = (
            [] if gpu is None else [b.ptr + s for b, s in zip(buffers, starts, strict=False)]
        )
        frame = Frame(buffers, starts, addresses, numbers)
        steps: Iterable[tuple[Launch | None, Run]] = schedule.steps
        arena = replaying = None
        try:
            is_ready = replayer and replayer.is_ready(addresses.copy(), _bits(numbers))
            buffers.append(NO_BUFFER)
            addresses.append(0)
            if replayer and is_ready and (arena := self._take_stage(replayer.nbytes)):
                steps = replaying = replayer.steps(frame, self._stage.buffer)
            elif schedule.arena:
                arena = allocator.allocate(schedule.arena, zeroed=False)
                buffers[-1], addresses[-1] = arena.buffer, arena.buffer.ptr if gpu else 0
            is_first_run = replayer is not None and not replayer.has_run
            if replayer and is_first_run:
                steps = replayer.first_run()
            if mask:
                self._cast(schedule, held, mask)
            deadline = time.monotonic() + TURN_SECONDS
            for launch, run in steps:
                if time.monotonic() > deadline:
                    yield from self._pause()
                    deadline = time.monotonic() + TURN_SECONDS
                if launch is not None and launch.settles_first:
                    self._settle(schedule, held, blame)
                self.launch = launch
                run(frame)
            if is_first_run and replayer and not replayer.is_worthwhile:
                schedule.replayer = None
        finally:
            if replaying:
                self._stage.is_taken = False
                replaying.close()
            if arena:
                allocator.release(arena)

    def _take_stage(self, nbytes: int) -> Storage | None:
        """What it returns counts against the limits in the stage's place."""
        allocator = self._storages.allocator
        with contextlib.suppress(NoRoomError):
            charge = allocator.reserve(nbytes)
            if self._stage.take(nbytes):
                return charge
            allocator.release(charge)
        return None

    def _cast(self, schedule: Schedule, held: list[Storage], mask: int) -> None:
        doubts = self._storages.doubts
        for at in schedule.written:
            doubts.cast(held[at], mask, is_new=False)
        for storage in held[schedule.inputs :]:
            doubts.cast(storage, mask, is_new=True)

    def _settle(self, schedule: Schedule, held: list[Storage], blame: Blame) -> None:
        """Before a write that tests no flag: waits to learn whether an earlier step has failed."""
        doubts = self._storages.doubts
        doubts.settle()
        for storage in held:
            if storage.failure is not None:
                raise SpoiledError(storage.failure)
        self._cast(schedule, held, doubts.watch((), blame, waits=False))

    def _pause(self) -> Turns[None]:
        gpu = self._backend.gpu
        if gpu is None:
            yield None
            return
        watch, gpu.watch = gpu.watch, NO_WATCH
        yield None
        gpu.watch = watch


def _bits(numbers: Sequence[Number]) -> list[int]:
    return [
        each if type(each) is int else int.from_bytes(struct.pack("d", each)) for each in numbers
    ]
