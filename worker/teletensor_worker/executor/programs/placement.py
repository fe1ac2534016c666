"""Decides where each value lies: in an input, in a result, or in the arena that temporaries share.

A value takes over the place of one that is read for the last time, wherever its task allows that.
This is what turns values back into writes in place.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Family, elementwise
from teletensor_worker.executor.programs.arena import Life, pack, rounded
from teletensor_worker.executor.programs.values import GUARDABLE, Values, is_harmless, may_fail
from teletensor_worker.ops.graph import Fused, Node, View

Task: TypeAlias = Node | Fused
Pairs: TypeAlias = Sequence[tuple[int, int]]


class Placement(NamedTuple):
    """Places are numbered: the inputs, then the results, then the parts of the arena."""

    tasks: list[Task]  # With the copies that it needs.
    places: dict[int, int]  # By value.
    offsets: list[int]  # Of the parts of the arena.
    arena: int  # Its bytes.
    sizes: list[int]  # Of the inputs and the results.


def _patches(task: Task) -> Pairs:
    if isinstance(task, Fused):
        return task.patches
    return () if task.base is None else ((task.outputs[0].value, task.base),)


def _may_share(task: Task) -> Pairs:
    if isinstance(task, Fused):
        return task.may_share
    if not task.op.in_place:
        return ()
    ((new, layout),) = task.outputs
    views = [(at, each) for at, each in enumerate(task.inputs) if type(each) is View]
    if task.base is not None:
        olds = [task.base]
    elif task.op.family is Family.ELEMENTWISE:
        olds = [view.value for _, view in views]
    else:  # Such as a scatter, which in place touches only what it is asked to.
        olds = [view.value for at, view in views if at == 0 and view.layout == layout]
    harmed = {view.value for at, view in views if not is_harmless(task, at, view.layout, layout)}
    return [(new, old) for old in olds if old not in harmed]


def _whole_copy(new: int, old: int, nbytes: int) -> Node:
    words = (dtypes.int64, dtypes.int32, dtypes.int16, dtypes.uint8)
    dtype = next(each for each in words if not nbytes % each.itemsize)
    layout = Layout.contiguous(dtype, (nbytes // dtype.itemsize,))
    attrs = {"shape": layout.shape, "dtype": dtype}
    return Node(elementwise.copy, (View(old, layout),), attrs, (View(new, layout),))


class _Chains:
    """Joins values into chains, each of which has one place. A chain is named by its first."""

    def __init__(self, values: Values, tasks: Sequence[Task], on_gpu: bool) -> None:
        self._values = values
        self._guardable = GUARDABLE if on_gpu else ()
        self._graph = graph = values.graph
        self._last_read = {value: at for at, task in enumerate(tasks) for value in task.reads}
        for at, task in enumerate(tasks):
            for _, old in _patches(task):
                self._last_read[old] = max(self._last_read.get(old, at), at)
        self._last_read.update(dict.fromkeys((*graph.results, *graph.updates), len(tasks)))
        self.chains = {value: value for value in range(graph.inputs)}
        self._occupants = dict(self.chains)  # The latest value of each chain.
        self.tasks: list[Task] = []
        for at, task in enumerate(tasks):
            self._add(at, task)
        for value, home in graph.updates.items():
            if self.chains[value] != home:
                self.tasks.append(_whole_copy(home, value, graph.sizes[home]))

    def _add(self, at: int, task: Task) -> None:
        patches = dict(_patches(task))
        sharers = defaultdict(list)
        for new, old in _may_share(task):
            sharers[new].append(old)
        for new in task.writes:
            self._last_read.setdefault(new, at)
            chain = self._choose(at, new, patches.get(new), sharers[new], self._is_careful(task))
            self.chains[new], self._occupants[chain] = chain, new
            if new in patches and self.chains[patches[new]] != chain:
                self.tasks.append(_whole_copy(new, patches[new], self._graph.sizes[new]))
        self.tasks.append(task)

    def _is_careful(self, task: Task) -> bool:
        """Whether it writes nothing if its data is bad, and so may be trusted with an input."""
        if isinstance(task, Fused):
            return True
        return task.op.in_place or task.op in self._guardable or not may_fail(task)

    def _choose(
        self, at: int, new: int, patched: int | None, sharers: list[int], is_careful: bool
    ) -> int:
        graph = self._graph
        home = graph.updates.get(new, self._values.versions.get(new))
        if home is not None and new not in graph.results and is_careful:
            occupant = self._occupants[home]
            last_read = self._last_read.get(occupant, -1)
            shares = occupant in sharers and patched in (None, occupant)
            if last_read < at or (last_read == at and shares):
                return home
        for old in sharers:
            chain = self.chains[old]
            if (
                patched in (None, old)
                and chain >= graph.inputs
                and self._occupants[chain] == old
                and self._last_read[old] == at
                and graph.sizes[old] == graph.sizes[new]
            ):
                return chain
        return new


def place(values: Values, tasks: Sequence[Task], *, on_gpu: bool = False) -> Placement:
    graph, joined = values.graph, _Chains(values, tasks, on_gpu)
    chains = joined.chains
    numbers = {value: value for value in range(graph.inputs)}
    numbers |= {chains[value]: graph.inputs + at for at, value in enumerate(values.outputs)}
    last_use = {
        chains[value]: at
        for at, task in enumerate(joined.tasks)
        for value in (*task.reads, *task.writes)
    }
    lives = []
    for at, task in enumerate(joined.tasks):
        for value in task.writes:
            if (chain := chains[value]) not in numbers:
                numbers[chain] = len(numbers)
                lives.append(Life(at, last_use[chain], rounded(graph.sizes[chain])))
    places = {value: numbers[chain] for value, chain in chains.items()}
    sizes = [graph.sizes[value] for value in (*range(graph.inputs), *values.outputs)]
    return Placement(joined.tasks, places, *pack(lives), sizes)
