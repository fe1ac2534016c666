"""One client's programs, and the running of them.

A step that fails spoils the run's results, and stalls the inputs that the program writes.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

from teletensor_protocol import limits
from teletensor_protocol import messages as m
from teletensor_protocol.messages import programs as pm
from teletensor_worker.errors import InvalidError, NoRoomError, RefusedError, SpoiledError
from teletensor_worker.executor.programs.arrangement import Arrangement, arrange
from teletensor_worker.executor.programs.compiler import Compiler, Schedule, Turns
from teletensor_worker.executor.programs.definition import Definition
from teletensor_worker.executor.programs.running import ProgramRunner
from teletensor_worker.runtime.storages import Storages

# Makes an error into a failure, given the command, the op's name and the user's line.
Fail: TypeAlias = Callable[[m.Command, str, Exception, int], m.Failure]

_FUSED_ARRANGEMENTS = 8  # For each program. In any others it runs step by step.
_WEIGHT_OF_ARRANGEMENTS = 1 << 12  # Past this, each new one takes the place of the latest.
_DONE = m.Done()


class _Program:
    __slots__ = ("definition", "schedules", "weight")

    def __init__(self, weight: int) -> None:
        self.definition: Definition | m.Failure
        self.weight = weight
        self.schedules: dict[Arrangement, Schedule] = {}


class Programs:
    def __init__(self, compiler: Compiler, storages: Storages, fail: Fail) -> None:
        self.by_id: dict[int, _Program] = {}
        self.paused: Turns[m.Result] | None = None  # The command that is to go on at its next turn.
        self.awaited: Future[Any] | None = None
        self._compiler = compiler
        self._storages = storages
        self._running = ProgramRunner(compiler.planner.backend, compiler.stage, storages)
        self._fail = fail
        self._weight = 0

    def drop(self, number: int) -> None:
        if program := self.by_id.pop(number, None):
            self._weight -= program.weight

    def close(self) -> None:
        if self.paused:
            self.paused.close()
        self.by_id.clear()

    def written_inputs(self, request: pm.RunProgram) -> list[int]:
        """All of them, unless its definition says otherwise."""
        program = self.by_id.get(request.program)
        definition = program and program.definition
        if not isinstance(definition, Definition) or not definition.is_whole:
            return list(request.inputs)
        return [number for at, number in enumerate(request.inputs) if at in definition.written]

    def serve(self, command: m.Command) -> m.Result | None:
        """None if it has paused: call again when `awaited` is done."""
        turns, self.paused, self.awaited = self.paused, None, None
        if turns is None:
            request = command.request
            if type(request) is pm.RunProgram:
                turns = self._run(command, request)
            elif type(request) is pm.ExplainProgram:
                turns = self._explain(request)
            else:
                return self._define(command)
        try:
            self.awaited = next(turns)
        except StopIteration as end:
            result: m.Result = end.value
            return result
        self.paused = turns
        return None

    def _define(self, command: m.Command) -> m.Result:
        request = command.request
        assert isinstance(request, pm.DefineProgram | pm.ExtendProgram)
        if isinstance(request, pm.ExtendProgram):
            definition = self._definition(request.program)
            program, steps = self.by_id[request.program], request.steps
        elif request.program in self.by_id:
            raise InvalidError("the program's id is in use")
        else:
            self._charge(weight := pm.header_weight(request))
            program, steps = _Program(weight), request.first
            self.by_id[request.program] = program
        try:
            self._charge(weight := sum(map(pm.step_weight, steps)))
            program.weight += weight
            if isinstance(request, pm.ExtendProgram):
                definition.extend(steps)
            else:
                program.definition = Definition(request)
        except RefusedError as error:
            program.definition = self._fail(command, "defineprogram", error, 0)
            return program.definition
        return _DONE

    def _charge(self, weight: int) -> None:
        if self._weight + weight > limits.MAX_CLIENT_STEPS:
            raise NoRoomError(f"a client's programs have at most {limits.MAX_CLIENT_STEPS} steps")
        self._weight += weight

    def _definition(self, number: int) -> Definition:
        program = self.by_id.get(number)
        if program is None:
            raise InvalidError(f"this client has no program {number}")
        if isinstance(program.definition, m.Failure):
            raise SpoiledError(program.definition)
        return program.definition

    def _schedule(self, number: int, arrangement: Arrangement) -> Turns[Schedule]:
        definition, schedules = self._definition(number), self.by_id[number].schedules
        if not definition.is_whole:
            raise InvalidError("the program lacks some of its steps")
        if arrangement in schedules:
            return schedules[arrangement]
        fuses = len(schedules) < _FUSED_ARRANGEMENTS
        schedule = yield from self._compiler.compile(definition, arrangement, fuses=fuses)
        if not fuses and len(schedules) * self.by_id[number].weight > _WEIGHT_OF_ARRANGEMENTS:
            schedules.popitem()
        schedules[arrangement] = schedule
        return schedule

    def _explain(self, request: pm.ExplainProgram) -> Turns[m.Result]:
        known = self.by_id[request.program].schedules if request.program in self.by_id else {}
        schedule = yield from self._schedule(request.program, next(iter(known), ()))
        return pm.Explanation(schedule.explain())

    def _run(self, command: m.Command, request: pm.RunProgram) -> Turns[m.Result]:
        number, ids, offsets, bits, seed, outputs, site = request
        storages, running = self._storages, self._running
        written: list[int] = []
        made: tuple[int, ...] = ()
        running.launch, mask = None, 0
        try:
            definition = self._definition(number)
            sizes, offsets = definition.input_sizes, offsets or (0,) * len(ids)
            if not len(ids) == len(offsets) == len(sizes):
                raise InvalidError(f"the program takes {len(sizes)} inputs")
            written = [ids[at] for at in definition.written]
            if len(outputs) != len(definition.outputs) or min(offsets, default=0) < 0:
                raise InvalidError("the outputs are not as many as said, or an offset is negative")
            numbers = definition.numbers(bits, seed)
            storages.check_unused(outputs)
            arrangement, starts = arrange(definition, ids, offsets)
            schedule = self.by_id[number].schedules.get(arrangement) or (
                yield from self._schedule(number, arrangement)
            )

            def blame(error: Exception, step: int) -> m.Failure:
                launch = schedule.launches[step]
                return self._fail(command, launch.name, error, launch.site)

            mask = running.watch(schedule, ids, blame)
            held = [
                storages.operand(each, size and offset + size)
                for each, offset, size in zip(ids, offsets, sizes, strict=True)
            ]
            for each in written:
                storages.target(each, 0)
            made = outputs
            for each, value in zip(outputs, definition.outputs, strict=True):
                storage = storages.allocator.allocate(definition.sizes[value], zeroed=False)
                held.append(storage)
                storages.by_id[each] = storage
            yield from running.run(schedule, held, starts, numbers, mask, blame)
            return _DONE
        except Exception as error:
            launch = running.launch
            name, site = (launch.name, launch.site) if launch else ("program", site)
            failure = self._earlier_failure((*ids, *made)) or self._fail(command, name, error, site)
            for each in made:
                storages.free(each)
            for each in outputs:
                storages.spoil(each, failure, intact=True)
            half_written: set[int] = set()
            if launch and not isinstance(error, RefusedError | SpoiledError):
                half_written = {ids[at] for at in launch.writes if at < len(ids)}
            for each in written:
                storages.spoil(each, failure, intact=each not in half_written)
            return failure
        finally:
            if mask:
                storages.doubts.unwatch()

    def _earlier_failure(self, numbers: tuple[int, ...]) -> m.Failure | None:
        """What the device found before the host failed, perhaps on the very data it had spoiled."""
        if not self._storages.doubts.open:
            return None
        self._storages.doubts.settle()
        involved = filter(None, map(self._storages.by_id.get, numbers))
        return next((each.failure for each in involved if each.failure), None)
