"""What the passes work on: a list of tasks, each after those whose values it reads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.expression import Access, Expr, Loop
from teletensor_worker.ops.graph import Node


class Loops(NamedTuple):
    """One loop, or several that each write a part of one value.

    With a `base`, what they leave unwritten has that value's bytes.
    """

    loops: tuple[Loop, ...]
    names: tuple[str, ...] = ()  # Of the ops that it stands for.
    base: int | None = None

    @property
    def only(self) -> Loop | None:
        """The loop, if it alone makes its values."""
        return self.loops[0] if len(self.loops) == 1 and self.base is None else None

    @property
    def reads(self) -> list[int]:
        read = [access.slot for loop in self.loops for _, access in loads(ex.walk(loop.roots))]
        return read if self.base is None else [*read, self.base]

    @property
    def writes(self) -> list[int]:
        return list({store.access.slot: None for loop in self.loops for store in loop.stores})


Task: TypeAlias = Node | Loops


def as_tasks(loops: Iterable[Loop], name: str) -> list[Loops]:
    by_value: dict[int, list[Loop]] = {}
    for loop in loops:
        by_value.setdefault(loop.stores[0].access.slot, []).append(loop)
    return [Loops(tuple(each), (name,)) for each in by_value.values()]


def loads(nodes: Iterable[Expr]) -> list[tuple[Expr, Access]]:
    return [(node, node.access) for node in nodes if node.op == ex.LOAD and node.access]


def merged_names(*names: Iterable[str]) -> tuple[str, ...]:
    return tuple({name: None for some in names for name in some})


def needed(tasks: Sequence[Task], kept: Iterable[int]) -> list[Task]:
    """Drops the stores that nothing reads. A node stays, since it may have a fault to report."""
    wanted, remaining = set(kept), []
    for task in reversed(tasks):
        if isinstance(task, Loops):
            stores = [[s for s in loop.stores if s.access.slot in wanted] for loop in task.loops]
            pairs = zip(task.loops, stores, strict=True)
            task = task._replace(loops=tuple(a._replace(stores=(*b,)) for a, b in pairs if b))
            if not task.loops:
                continue
        wanted.update(task.reads)
        remaining.append(task)
    return remaining[::-1]
