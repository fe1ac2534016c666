"""Takes a definition through the passes, without holding up the worker's other clients."""

import time
from collections.abc import Generator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeAlias, TypeVar

from teletensor_worker.executor.plan import Planner
from teletensor_worker.executor.programs.arrangement import Arrangement
from teletensor_worker.executor.programs.definition import Definition
from teletensor_worker.executor.programs.placement import Placement, Task, place
from teletensor_worker.executor.programs.schedule import Binder, Launch
from teletensor_worker.executor.programs.values import to_values
from teletensor_worker.ops.graph import Fused

T = TypeVar("T")

# Work that now and then lets other clients have a turn. It may yield what it is waiting for.
Turns: TypeAlias = Generator[Future[Placement] | None, None, T]

TURN_SECONDS = 0.005
_INLINE_STEPS = 64  # The passes over so few take less than a turn.


class Schedule(NamedTuple):
    launches: list[Launch]
    arena: int  # Its bytes.


class Compiler:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._threads = ThreadPoolExecutor(4, "passes")

    def compile(
        self, definition: Definition, arrangement: Arrangement, *, fuses: bool
    ) -> Turns[Schedule]:
        fuses = fuses and self.planner.backend.gpu is not None
        if fuses or len(definition.steps) > _INLINE_STEPS:
            yield (future := self._threads.submit(self._passes, definition, arrangement, fuses))
            placement = future.result()
        else:
            placement = self._passes(definition, arrangement, fuses)
        binder = Binder(self.planner, placement, definition.inputs, len(definition.outputs))
        launches = []
        deadline = time.monotonic() + TURN_SECONDS
        for task in placement.tasks:
            launches.append(binder.bind(task))
            if time.monotonic() > deadline:
                yield None
                deadline = time.monotonic() + TURN_SECONDS
        return Schedule(launches, placement.arena)

    def _passes(self, definition: Definition, arrangement: Arrangement, fuses: bool) -> Placement:
        values = to_values(definition, arrangement)
        tasks: list[Task] = list(values.graph.nodes)
        placement = place(values, tasks)
        futures.wait([each for task in tasks if type(task) is Fused for each in task.compiling])
        return placement
