"""Cuts a recording into programs: one for each worker, between copies from one to another."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from teletensor._base.symbolic import Symbol, Tape
from teletensor._client.programs import Program
from teletensor._client.session import Session
from teletensor._core.tracing.events import Called, Copied, Event, Slot
from teletensor_protocol import dtypes, limits
from teletensor_protocol.messages.programs import DefineProgram, Step, step_weight

_BATCHED_STEPS = 16  # A program that is longer is worth a message of its own.


class Run(NamedTuple):
    program: Program
    inputs: tuple[int, ...]  # Slots.
    outputs: tuple[tuple[int, int], ...]  # Slots, with their bytes.
    numbers: tuple[int, ...]  # Places on the tape.
    packer: struct.Struct
    batched: bool
    is_one_call: bool  # An ordinary call can do the same, if every input starts at byte 0.


Stage: TypeAlias = Run | Copied


def slots_of(stage: Stage) -> Sequence[int]:
    if isinstance(stage, Copied):
        return stage.source, stage.target
    return (*stage.inputs, *(slot for slot, _ in stage.outputs))


class _Part:
    """Calls on one worker, few enough for a program."""

    def __init__(self) -> None:
        self.calls: list[Called] = []
        self.made: dict[int, None] = {}
        self.inputs: dict[int, None] = {}
        self.symbols: dict[int, None] = {}
        self._weight = 0

    def add(self, call: Called) -> bool:
        """Returns whether there is room for another."""
        self.calls.append(call)
        for operand in (*call.inputs, call.target):
            if type(operand) is int and operand not in self.made:
                self.inputs[operand] = None
            elif type(operand) is Symbol:
                self.symbols[operand.place] = None
        self.made.update(dict.fromkeys(call.outputs))
        self._weight += step_weight(call)
        widest = max(len(self.inputs), len(self.symbols))
        return (
            self._weight < limits.MAX_PROGRAM_STEPS
            and len(self.made) < limits.MAX_LIST_LENGTH - limits.MAX_OPERANDS
            and widest < limits.MAX_PROGRAM_INPUTS - limits.MAX_OPERANDS
        )


def _parts(events: Sequence[Event], slots: Sequence[Slot]) -> Iterator[_Part | Copied]:
    """Copies are put off until a call depends on one, so that calls gather in few programs."""
    gathering: dict[Session, _Part] = {}
    copies: list[Copied] = []
    sources: set[int] = set()
    targets: set[int] = set()

    def exchange() -> Iterator[_Part | Copied]:
        for session in dict.fromkeys(slots[slot].session for slot in (*sources, *targets)):
            if session in gathering:
                yield gathering.pop(session)
        yield from copies
        for each in (copies, sources, targets):
            each.clear()

    for event in events:
        if isinstance(event, Copied):
            copies.append(event)
            sources.add(event.source)
            targets.add(event.target)
            continue
        if copies:
            used = (each for each in (*event.inputs, event.target) if type(each) is int)
            if event.target in sources or not targets.isdisjoint(used):
                yield from exchange()
        part = gathering.get(event.session) or gathering.setdefault(event.session, _Part())
        if not part.add(event):
            yield gathering.pop(event.session)
    yield from exchange()
    yield from gathering.values()


def cut(
    events: Sequence[Event], slots: Sequence[Slot], tape: Tape, kept: Collection[int]
) -> list[tuple[Stage, tuple[int, ...]]]:
    """Each stage comes with the slots that nothing needs after it."""
    needed = set(kept)
    stages: list[tuple[Stage, tuple[int, ...]]] = []
    for part in reversed(list(_parts(events, slots))):
        if isinstance(part, Copied):
            stage: Stage = part
            used: Collection[int] = (part.source, part.target)
        else:
            stage = _run(part, slots, tape, [slot for slot in part.made if slot in needed])
            used = part.inputs
        stages.append((stage, tuple(slot for slot in used if slot not in needed)))
        needed.update(used)
    return stages[::-1]


def _run(part: _Part, slots: Sequence[Slot], tape: Tape, outputs: list[int]) -> Run:
    values = {slot: at for at, slot in enumerate((*part.inputs, *part.made))}
    sent = [place for place in part.symbols if place not in tape.derived]
    derived = {place: tape.derived[place] for place in part.symbols if place in tape.derived}
    if max(derived.values(), default=0) >= limits.MAX_PROGRAM_STEPS:
        sent, derived = list(part.symbols), {}
    positions = {place: at for at, place in enumerate(sent)}
    positions |= {place: len(sent) + which for place, which in derived.items()}

    def encoded(operand: int | bytes | Symbol) -> int | bytes:
        if type(operand) is Symbol:
            return positions[operand.place]
        return values[operand] if type(operand) is int else operand  # type: ignore[return-value]

    steps = tuple(
        Step(
            call.signature,
            tuple(map(encoded, call.inputs)),
            None if call.target is None else values[call.target],
            call.site,
        )
        for call in part.calls
    )
    are_floats = [isinstance(tape.values[place], float) for place in sent]
    whole = DefineProgram(
        program=0,
        inputs=tuple(slots[slot].stop - slots[slot].start for slot in part.inputs),
        numbers=tuple(dtypes.float64 if is_float else dtypes.int64 for is_float in are_floats),
        seeds=max(derived.values(), default=-1) + 1,
        outputs=tuple(values[slot] for slot in outputs),
        steps=len(steps),
        first=steps,
    )
    device, session, _, _ = slots[next(iter(values))]
    return Run(
        Program(device, session, whole),
        tuple(part.inputs),
        tuple((slot, slots[slot].stop) for slot in outputs),
        tuple(sent),
        struct.Struct("<" + "".join("d" if is_float else "q" for is_float in are_floats)),
        len(steps) <= _BATCHED_STEPS and all(call.is_small for call in part.calls),
        len(steps) == 1 and not derived and len(outputs) == len(part.made),
    )
