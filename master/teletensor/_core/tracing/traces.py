"""A recording made ready to run again, on other storages and numbers."""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from teletensor._base import sites
from teletensor._base.symbolic import Real
from teletensor._client import borrowed, recording
from teletensor._client.programs import Program
from teletensor._client.session import Storage
from teletensor._core.dense import Dense
from teletensor._core.tracing import stages
from teletensor._core.tracing.events import Copied
from teletensor._core.tracing.recorder import Recorder
from teletensor._core.tracing.stages import Run
from teletensor_protocol.layout import Layout

if TYPE_CHECKING:
    from teletensor._core.device import Device


class Result(NamedTuple):
    device: Device
    slot: int
    layout: Layout  # As it was while tracing.
    argument: int | None  # The one that it is a view of. Its offset moves with that one's.


class Trace:
    """It fits arguments of the sessions, dtypes, shapes and strides that it was traced with.

    Where they lie in their storages, and whether they overlap, is for the worker to deal with.
    """

    def __init__(
        self, recorder: Recorder, results: Sequence[Result], also_kept: Collection[int] = ()
    ) -> None:
        self.results = tuple(results)
        self.tape = recorder.tape
        count = len(recorder.arguments)
        self.written = tuple(sorted(slot for slot in recorder.written if slot < count))
        kept = {result.slot for result in results}.union(also_kept)
        self.stages = stages.cut(recorder.events, recorder.slots, self.tape, kept)
        used = (recorder.slots[slot] for stage, _ in self.stages for slot in stages.slots_of(stage))
        self.sessions = tuple({slot.session for slot in used})
        self._assumed = tuple(recorder.assumed.items())
        self.captured = dict(recorder.captured)
        self._devices = {
            slot: recorder.slots[slot].device
            for stage, _ in self.stages
            if isinstance(stage, Copied)
            for slot in (stage.source, stage.target)
        }
        layouts = [each.layout for each in recorder.arguments]
        self._offsets = [layout.offset for layout in layouts]
        # An argument's bytes start at `offset * itemsize + lead`. An empty one has none.
        self._itemsizes = [0 if 0 in each.shape else each.dtype.itemsize for each in layouts]
        self._leads = [
            slot.start - offset * itemsize
            for slot, offset, itemsize in zip(
                recorder.slots, self._offsets, self._itemsizes, strict=False
            )
        ]
        self._has_leads = any(self._leads)
        self._takes_numbers_as_given = self.tape.is_bare
        self._lone: Run | None = None
        if len(self.stages) == 1 and type(run := self.stages[0][0]) is Run:
            makes_results = [slot for slot, _ in run.outputs] == [each.slot for each in results]
            if makes_results and not (self.captured or self._has_leads):
                self._lone = run

    @property
    def programs(self) -> list[Program]:
        return [stage.program for stage, _ in self.stages if isinstance(stage, Run)]

    @property
    def is_lost(self) -> bool:
        return any(session.lost for session in self.sessions)

    def run(self, arguments: Sequence[Dense], numbers: Sequence[Real]) -> list[Dense] | None:
        """None if these numbers lead another way, or if another trace is being made."""
        values = self.admit(numbers)
        return None if values is None else self.run_admitted(arguments, values)

    def run_storages(
        self, storages: Sequence[Storage], offsets: Sequence[int], numbers: Sequence[Real]
    ) -> list[Storage] | None:
        """`run`, given each argument's storage and offset, and giving each result's storage."""
        values = self.admit(numbers)
        return None if values is None else self._run(storages, offsets, values)

    def admit(self, numbers: Sequence[Real]) -> Sequence[Any] | None:
        """The tape's values for a run, if it can run."""
        if recording.active and (recorder := recording.current()) and not recorder.broken:
            return None
        for session in self.sessions:
            if session.lost:
                return None
        for (test, arguments), outcome in self._assumed:
            if test(*arguments) != outcome:
                return None
        if self._takes_numbers_as_given:
            return numbers
        values = self.tape.replay(numbers)
        if values is not None:
            self.tape.draw_again(values)
        return values

    def run_admitted(self, arguments: Sequence[Dense], values: Sequence[Any]) -> list[Dense]:
        if recording.active:
            recording.meet(arguments)
        offsets = [each.layout.offset for each in arguments]
        storages = self._run([each.storage for each in arguments], offsets, values)
        results = []
        for (device, _, layout, argument), storage in zip(self.results, storages, strict=True):
            if argument is not None and (moved := offsets[argument] - self._offsets[argument]):
                layout = layout._replace(offset=max(layout.offset + moved, 0))
            results.append(Dense(device, storage, layout))
        return results

    def _run(
        self, storages: Sequence[Storage], offsets: Sequence[int], values: Sequence[Any]
    ) -> list[Storage]:
        for argument in self.written:
            borrowed.check_writable(storages[argument])
        if (run := self._lone) and not any(offsets):  # As for most composites, and much quicker.
            session = run.program.session
            made = [Storage(session, nbytes) for _, nbytes in run.outputs]
            inputs = [storages[slot].id for slot in run.inputs]
            self._start(run, inputs, (), values, [each.id for each in made], sites.current(2))
            return made
        held = self.send(storages, offsets, values, {})
        return [held[result.slot] for result in self.results]

    def send(
        self,
        storages: Sequence[Storage],
        offsets: Sequence[int],
        values: Sequence[Any],
        made: Mapping[int, Storage],
    ) -> dict[int, Storage]:
        """`made` has storages for some of the slots to fill. Returns those that are left."""
        held = dict(enumerate(storages))
        if self.captured:
            held.update(self.captured)
        starts: dict[int, int] = {}
        if self._has_leads or any(offsets):
            places = zip(offsets, self._itemsizes, self._leads, strict=True)
            starts = dict(enumerate([offset * size + lead for offset, size, lead in places]))
        site = sites.current(1)
        for stage, finished in self.stages:
            if type(stage) is Run:
                session = stage.program.session
                for slot, nbytes in stage.outputs:
                    held[slot] = made[slot] if slot in made else Storage(session, nbytes)
                inputs = [held[slot].id for slot in stage.inputs]
                shifts = [starts.get(slot, 0) for slot in stage.inputs] if starts else []
                outputs = [held[slot].id for slot, _ in stage.outputs]
                self._start(stage, inputs, shifts, values, outputs, site)
            elif type(stage) is Copied:
                place = self._view(stage.target, stage.target_layout, held, starts)
                tensor = self._view(stage.source, stage.source_layout, held, starts)
                place.device._exchange.fill(place, tensor, stage.way)
            if len(self.stages) > 1:
                for slot in finished:
                    held.pop(slot, None)
        return held

    def _start(
        self,
        run: Run,
        inputs: Sequence[int],
        shifts: Sequence[int],
        values: Sequence[Any],
        outputs: Sequence[int],
        site: int,
    ) -> None:
        program, _, _, numbers, packer, batched, is_one_call = run
        try:
            bits = packer.pack(*[values[place] for place in numbers]) if numbers else b""
        except struct.error:
            raise ValueError("an integer does not fit 64 bits") from None
        if is_one_call and not any(shifts):
            program.run_as_call(inputs, bits, outputs, site, batched)
        else:
            seed = 0 if self.tape.seed_place is None else values[self.tape.seed_place]
            program.run(inputs, shifts, bits, seed, outputs, site, batched)

    def _view(
        self, slot: int, layout: Layout, held: Mapping[int, Storage], starts: Mapping[int, int]
    ) -> Dense:
        offset = layout.offset + starts.get(slot, 0) // layout.dtype.itemsize
        return Dense(self._devices[slot], held[slot], layout._replace(offset=offset))
