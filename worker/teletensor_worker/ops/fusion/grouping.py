"""Joins loops that visit the same elements, so that what one writes or reads the next has at hand.

A loop joins a group whose values it reads, or one that reads the same large input. It may be an
elementwise step, another reduction over the same dimensions, or a step on each group's results.
That is all it takes to make one kernel of a softmax, a layer norm or their gradients.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.expression import Access
from teletensor_worker.ops.fusion.joining import join
from teletensor_worker.ops.fusion.tasks import Loops, Task, loads, merged_names

_RECENT_READERS = 3


@dataclass(eq=False)
class _Group:
    task: Task
    turn: int  # Groups run in this order.
    is_fixed: bool = False  # Until something reads from it, it may still move to the end.
    accesses: list[Access] = field(default_factory=list)  # If it is open to other loops.


def group(tasks: Sequence[Task], multiprocessors: int, updates: Container[int] = ()) -> list[Task]:
    """The tasks' loops must be collapsed. Every store stays, even if it is no longer read.

    `updates` are never put off past a node, since that might fail and so prevent them.
    """
    updating: list[_Group] = []
    groups: list[_Group] = []
    makers: dict[int, _Group] = {}
    readers: dict[int, list[_Group]] = {}
    for turn, task in enumerate(tasks):
        reads = task.reads
        sources = list({makers[value]: None for value in reads if value in makers})
        home = None
        if isinstance(task, Loops) and task.only:
            home = _find_home(task, turn, sources, makers, readers, multiprocessors)
        if home is None:
            groups.append(home := _Group(task, turn))
        if isinstance(home.task, Loops) and (loop := home.task.only):
            read = [access for _, access in loads(ex.walk(loop.roots))]
            home.accesses = [*(store.access for store in loop.stores), *read]
            for value in reads:
                others = [each for each in readers.get(value, []) if each is not home]
                readers[value] = [home, *others][:_RECENT_READERS]
        makers.update(dict.fromkeys(task.writes, home))
        if not isinstance(task, Loops):
            sources, updating = sources + updating, []
        elif any(value in updates for value in task.writes):
            updating.append(home)
        for source in sources:
            source.is_fixed |= source is not home
    return [each.task for each in sorted(groups, key=lambda each: each.turn)]


def _find_home(
    task: Loops,
    turn: int,
    sources: Sequence[_Group],
    makers: dict[int, _Group],
    readers: dict[int, list[_Group]],
    multiprocessors: int,
) -> _Group | None:
    """Adds the task to the group with which it shares the most elements, if it can join any."""
    (loop,) = task.loops
    read = [access for _, access in loads(ex.walk(loop.roots))]
    read.sort(key=lambda access: -access.count(loop.shape))
    latest = max((source.turn for source in sources), default=-1)
    tried = set()
    for access in read:
        homes = [makers[access.slot]] if access.slot in makers else []
        if access.count(loop.shape) == loop.size:
            homes += readers.get(access.slot, [])
        for home in homes:
            if home in tried or not home.accesses or (home.turn < latest and home.is_fixed):
                continue
            tried.add(home)
            assert isinstance(home.task, Loops)
            for theirs in (each for each in home.accesses if each.slot == access.slot):
                if joined := join(home.task.loops[0], theirs, loop, access, multiprocessors):
                    home.task = Loops((joined,), merged_names(home.task.names, task.names))
                    home.turn = turn if home.turn < latest else home.turn
                    return home
    return None
