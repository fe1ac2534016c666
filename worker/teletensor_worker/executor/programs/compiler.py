"""Takes a definition through the passes, without holding up the worker's other clients."""

import functools
import itertools
import logging
import time
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from teletensor_protocol.limits import format_size
from teletensor_worker.errors import DeviceLostError, RefusedError
from teletensor_worker.executor.plan import Planner, too_large
from teletensor_worker.executor.programs.arrangement import Arrangement
from teletensor_worker.executor.programs.definition import Definition
from teletensor_worker.executor.programs.placement import Placement, place
from teletensor_worker.executor.programs.replay import Replayer, Stage, may_be_worth_replaying
from teletensor_worker.executor.programs.schedule import Binder, Launch
from teletensor_worker.executor.programs.values import to_values
from teletensor_worker.ops.fusion import fuse

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

log = logging.getLogger(__name__)

T = TypeVar("T")

# Work that now and then lets other clients have a turn. It may yield what it is waiting for.
Turns: TypeAlias = Generator[Future[Any] | None, None, T]

TURN_SECONDS = 0.005
_MAX_EXPLAINED_CHARS = 500_000
_INLINE_STEPS = 32  # The passes over so few take less than a turn.


class Schedule:
    def __init__(
        self,
        gpu: "Gpu | None",
        definition: Definition,
        placement: Placement,
        launches: list[Launch],
    ) -> None:
        self.inputs = definition.inputs
        self.written = tuple(definition.written)
        self.arena = placement.arena
        self.remark = ""
        self.can_fail = False
        self.is_guarded = True  # Each of its writes to an input tests the error flags.
        is_in_doubt = False
        for at, launch in enumerate(launches):
            if not launch.guarded and any(buffer < self.inputs for buffer in launch.writes):
                self.is_guarded = False
                if is_in_doubt:
                    launches[at] = launch._replace(settles_first=True, capturable=False)
                    is_in_doubt = False
            is_in_doubt |= launch.can_fail
            self.can_fail |= launch.can_fail
        self.launches = launches
        self.steps = [(launch, launch.run) for launch in launches]
        self.replayer = None
        if gpu is not None and may_be_worth_replaying(launches, self.arena):
            self.replayer = Replayer(gpu, launches, placement.sizes, self.inputs, self.arena)

    def explain(self) -> str:
        launches = "1 launch" if len(self.launches) == 1 else f"{len(self.launches)} launches"
        lines = [f"{launches} and {format_size(self.arena)} of temporaries"]
        if self.replayer:
            lines[0] += f", {self.replayer.explain()}"
        lines += filter(None, [self.remark])
        for summary, group in itertools.groupby(launch.summary for launch in self.launches):
            count = len(list(group))
            lines.append(f"  {summary}" + (f", {count} times" if count > 1 else ""))
        return "\n".join(lines)[:_MAX_EXPLAINED_CHARS]


class Compiler:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.stage = Stage(planner.backend)
        self._threads = ThreadPoolExecutor(4, "passes")

    def compile(
        self, definition: Definition, arrangement: Arrangement, *, fuses: bool
    ) -> Turns[Schedule]:
        backend = self.planner.backend
        if definition.largest > backend.total_memory:
            raise too_large(definition.largest, backend)
        if backend.gpu is None or not fuses:
            return (yield from self._compile(definition, arrangement, None))
        try:
            return (yield from self._compile(definition, arrangement, backend.gpu))
        except (RefusedError, MemoryError, DeviceLostError):
            raise
        except Exception:  # A bug of ours, which need cost the client no more than speed.
            log.exception("fusing a program failed, so it will run step by step")
        schedule = yield from self._compile(definition, arrangement, None)
        schedule.remark = "Fusing failed. The worker's log says why."
        return schedule

    def _compile(
        self, definition: Definition, arrangement: Arrangement, fusing_on: "Gpu | None"
    ) -> Turns[Schedule]:
        passes = functools.partial(_passes, definition, arrangement, fusing_on)
        if len(definition.steps) > _INLINE_STEPS:
            yield (future := self._threads.submit(passes))
            placement = future.result()
        else:
            placement = passes()
        binder = Binder(self.planner, placement, definition.inputs, len(definition.outputs))
        launches = []
        deadline = time.monotonic() + TURN_SECONDS
        for number, task in enumerate(placement.tasks):
            launches.append(binder.bind(task, number))
            if time.monotonic() > deadline:
                yield None
                deadline = time.monotonic() + TURN_SECONDS
        schedule = Schedule(self.planner.backend.gpu, definition, placement, launches)
        for compiling in binder.awaited:
            if not compiling.done():
                yield compiling
            compiling.result()
        return schedule


def _passes(definition: Definition, arrangement: Arrangement, gpu: "Gpu | None") -> Placement:
    values = to_values(definition, arrangement)
    tasks = values.graph.nodes if gpu is None else fuse(values.graph, gpu)
    return place(values, tasks, on_gpu=gpu is not None)
