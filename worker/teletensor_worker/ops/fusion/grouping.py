"""Joins loops that visit the same elements, so that what one writes or reads the next has at hand.

A loop joins a group whose values it reads, or one that reads the same large input. It may be an
elementwise step, another reduction over the same dimensions, or a step on each group's results.
That is all it takes to make one kernel of a softmax, a layer norm or their gradients.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends import spaces
from teletensor_worker.backends.cuda.generator.geometry import passes, suits_one_block
from teletensor_worker.backends.expression import Access, Expr, Loop
from teletensor_worker.backends.spaces import Dim
from teletensor_worker.ops.fusion.tasks import Loops, Task, loads, merged_names

_MAX_NODES = 320
_MAX_LOADS = 20
_MAX_STORES = 32  # Most are dropped afterwards, having been read only inside the group.
_MAX_STATISTICS = 8
_MAX_RANK = 8
_RECENT_READERS = 3
_SMALL_ELEMENTS = 1 << 14  # The order in which so few are visited does not matter.


@dataclass(eq=False)
class _Group:
    task: Task
    turn: int  # Groups run in this order.
    is_read: bool = False  # Until it is, it may still move to the end.
    accesses: list[Access] = field(default_factory=list)  # If it is open to other loops.


def group(tasks: Sequence[Task], multiprocessors: int) -> list[Task]:
    """The tasks' loops must be collapsed. Every store stays, even if it is no longer read."""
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
        for source in sources:
            source.is_read |= source is not home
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
            if home in tried or not home.accesses or (home.turn < latest and home.is_read):
                continue
            tried.add(home)
            assert isinstance(home.task, Loops)
            for theirs in (each for each in home.accesses if each.slot == access.slot):
                joined = _join(home.task.loops[0], theirs, loop, access)
                if joined and _is_worthwhile(joined, multiprocessors):
                    home.task = Loops((joined,), merged_names(home.task.names, task.names))
                    home.turn = turn if home.turn < latest else home.turn
                    return home
    return None


def _is_worthwhile(loop: Loop, multiprocessors: int) -> bool:
    nodes = ex.walk(loop.roots)
    return (
        len(nodes) <= _MAX_NODES
        and len(loads(nodes)) <= _MAX_LOADS
        and len(loop.stores) <= _MAX_STORES
        and len(loop.shape) <= _MAX_RANK
        and sum(node.op == ex.REDUCE for node in nodes) <= _MAX_STATISTICS
        and (passes(loop) <= 1 or suits_one_block(loop, multiprocessors))
    )


def _join(first: Loop, at_first: Access, second: Loop, at_second: Access) -> Loop | None:
    """One loop for both, in which the two accesses are the same."""
    pairs = _common_dims(first, at_first, second, at_second)
    if pairs is None:
        return None
    leads_alike = pairs[0][1][1:] == (0, 1) or second.size < first.size
    if not leads_alike and first.size > _SMALL_ELEMENTS:
        return None
    first = spaces.reshaped(first, [dim for dim, _ in pairs])
    second = spaces.reshaped(second, [dim for _, dim in pairs])
    if first.reduced and second.reduced and first.reduced != second.reduced:
        return None
    made = {store.access.slot: store for store in first.stores}
    for node, access in loads(ex.walk(second.roots)):
        store = made.get(access.slot)
        if store and (store.access, store.value.dtype) != (access, node.dtype):
            return None  # Another thread makes that element.

    def forward(node: Expr, access: Access) -> Expr:
        return made[access.slot].value if node.op == ex.LOAD and access.slot in made else node

    stores = first.stores + second.rewritten(forward).stores
    return Loop(first.shape, stores, first.reduced | second.reduced)


def _common_dims(
    first: Loop, at_first: Access, second: Loop, at_second: Access
) -> list[tuple[Dim, Dim]] | None:
    """Dimensions that both loops can take, as steps in each one's own. They keep the first's order.

    The accesses decide for the dimensions along which they move. The others pair up in order.
    """

    def split(loop: Loop, access: Access) -> tuple[list[Dim], list[Dim]]:
        dims = [Dim(size, axis) for axis, size in enumerate(loop.shape) if size > 1]
        moving = sorted((d for d in dims if d.stride(access)), key=lambda d: abs(d.stride(access)))
        return moving, [dim for dim in dims if dim not in moving]

    (moving, still), (other_moving, other_still) = split(first, at_first), split(second, at_second)
    pairs = _pair_up(moving, other_moving)
    if pairs is None or at_first.offset != at_second.offset:
        return None
    if any(a.stride(at_first) != b.stride(at_second) for a, b in pairs):
        return None
    if still and not other_still:  # The second loop visits each of the first one's groups once.
        is_whole_groups = {dim.axis for dim in still} == first.reduced and not second.reduced
        rest = [(dim, Dim(dim.size, 0, 0)) for dim in still] if is_whole_groups else None
    else:
        rest = _pair_up(still, other_still)
    if rest is None:
        return None
    return sorted(pairs + rest, key=lambda pair: pair[0][1:]) or [(Dim(1, 0, 0), Dim(1, 0, 0))]


def _pair_up(first: Sequence[Dim], second: Sequence[Dim]) -> list[tuple[Dim, Dim]] | None:
    """Splits two lists of dimensions into pieces of equal sizes."""
    ends = [
        list(itertools.accumulate((d.size for d in dims), int.__mul__, initial=1))
        for dims in (first, second)
    ]
    cuts = sorted({*ends[0], *ends[1]})
    if ends[0][-1] != ends[1][-1] or any(b % a for a, b in itertools.pairwise(cuts)):
        return None

    def pieces(dims: Sequence[Dim], bounds: list[int]) -> Iterator[Dim]:
        for start, stop in itertools.pairwise(cuts):
            at = sum(bound <= start for bound in bounds) - 1
            yield Dim(stop // start, dims[at].axis, start // bounds[at])

    return list(zip(pieces(first, ends[0]), pieces(second, ends[1]), strict=True))
