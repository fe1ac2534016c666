"""Lets sums down the columns ride along with a kernel that goes row by row over the same data.

A layer norm's gradient needs both, and so does `x.T @ f(x @ w)`. Each block of the row kernel
keeps subtotals for the rows that it takes, and a small kernel then adds those up.
"""

import bisect
import math
from collections.abc import Callable, Container, Sequence

from teletensor_protocol import dtypes
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends import spaces
from teletensor_worker.backends.cuda.generator import geometry
from teletensor_worker.backends.expression import Access, Expr, Loop, Statistic, Store
from teletensor_worker.backends.symbols import Symbol
from teletensor_worker.ops.fusion.joining import join
from teletensor_worker.ops.fusion.tasks import Loops, Task, loads, merged_names
from teletensor_worker.ops.lowering import setting

_SHARES = 4  # For each multiprocessor.
_MIN_ROWS = 8  # For each share. With fewer, the subtotals are as much traffic as they save.
_MAX_SUBTOTALS = 48  # A thread's registers for them.
_MAX_TEAMS = 1024  # The rows that a block takes at once.
_CANDIDATES = 4


def cross(
    tasks: Sequence[Task],
    allocate: Callable[[int], int],
    multiprocessors: int,
    updates: Container[int],
) -> list[Task]:
    """As in grouping, `updates` are not put off."""
    turns = [[task] for task in tasks]
    reads = [task.reads for task in tasks]
    made = {value: turn for turn, task in enumerate(tasks) for value in task.writes}
    first_read = {value: turn for turn in reversed(range(len(tasks))) for value in reads[turn]}
    by_rows: dict[int, list[int]] = {}
    for turn, task in enumerate(tasks):
        if isinstance(task, Loops) and task.only and 0 in task.only.reduced:
            for value in dict.fromkeys([*task.writes, *reads[turn]]):
                by_rows.setdefault(value, []).append(turn)

    for turn, task in enumerate(tasks):
        if not isinstance(task, Loops) or not task.only or not _sums_columns(task.only):
            continue
        earliest = max((made.get(value, 0) for value in reads[turn]), default=0)
        deadline = min(turn if v in updates else first_read.get(v, len(tasks)) for v in task.writes)
        for other in _within(by_rows, reads[turn], earliest, deadline):
            rows = turns[other][0]
            assert isinstance(rows, Loops)
            # What the row kernel's other riders make comes too late for this one.
            if any(value in rider.writes for rider in turns[other][1:] for value in reads[turn]):
                continue
            if pair := _ride(rows.loops[0], task.only, allocate, multiprocessors):
                turns[other][0] = Loops(pair[:1], merged_names(rows.names, task.names))
                turns[other].append(Loops(pair[1:], task.names))
                turns[turn] = []
                made.update(dict.fromkeys(task.writes, other))
                first_read.update({v: min(first_read[v], other) for v in reads[turn]})
                break
    return [task for turn in turns for task in turn]


def _within(turns: dict[int, list[int]], values: list[int], start: int, stop: int) -> list[int]:
    found: set[int] = set()
    for value in values:
        listed = turns.get(value, [])
        at = bisect.bisect_left(listed, start)
        found.update(turn for turn in listed[at : at + _CANDIDATES] if turn < stop)
    return sorted(found)[:_CANDIDATES]


def _sums_columns(loop: Loop) -> bool:
    statistics = [node for node in ex.walk(loop.roots) if node.op == ex.REDUCE]
    return (
        bool(statistics)
        and 0 not in loop.reduced
        and geometry.passes(loop) == 1
        and all(
            (n.detail, n.args[0].dtype) == (Statistic("Sum"), dtypes.float32) for n in statistics
        )
    )


def _ride(
    rows: Loop, columns: Loop, allocate: Callable[[int], int], multiprocessors: int
) -> tuple[Loop, Loop] | None:
    """The row kernel with the subtotals, and the loop that finishes `columns` from them."""
    shares = _SHARES * multiprocessors
    kept = [1 if axis in columns.reduced else size for axis, size in enumerate(columns.shape)]
    width, down = math.prod(kept), min(columns.reduced)
    if rows.size != columns.size or columns.size < width * shares * _MIN_ROWS:
        return None
    strides = tuple(math.prod(kept[:axis]) * (size > 1) for axis, size in enumerate(kept))
    # Subtotals are floats, so terms are scaled down by the most rows that a share can take.
    headroom = 2.0 ** (columns.size // width // shares + _MAX_TEAMS).bit_length()
    shrinkage = setting(dtypes.float32, 1 / headroom)
    subtotals, sums = [], {}
    for node in (node for node in ex.walk(columns.roots) if node.op == ex.REDUCE):
        access = Access(allocate(4 * width * shares), 0, strides)
        subtotal = Expr(ex.SUBTOTAL, dtypes.float32, *node.args, shrinkage.expr, detail=shares)
        subtotals.append(Store(access, subtotal))
        access = access._replace(strides=(*strides[:down], width, *strides[down + 1 :]))
        part = Expr(ex.LOAD, dtypes.float32, access=access)
        total = Symbol(Expr(ex.REDUCE, node.dtype, part, detail=node.detail))
        sums[node] = (total * setting(node.dtype, headroom)).expr
    results = [store for store in columns.stores if not columns.is_per_element(store)]
    rider = Loop(columns.shape, (*filter(columns.is_per_element, columns.stores), *subtotals))

    own = [
        access
        for _, access in loads(ex.walk(rider.roots))
        if access.count(rider.shape) == rider.size
    ]
    pairs = [(a, b) for b in own for a in spaces.accesses(rows) if a.slot == b.slot]
    joined = join(rows, pairs[0][0], rider, pairs[0][1], multiprocessors) if pairs else None
    if joined is None or not _has_room(joined, multiprocessors):
        return None
    values = ex.rewrite([store.value for store in results], lambda node, _: node, sums)
    stores = tuple(Store(store.access, value) for store, value in zip(results, values, strict=True))
    return joined, Loop((*kept[:down], shares, *kept[down + 1 :]), stores, frozenset([down]))


def _has_room(loop: Loop, multiprocessors: int) -> bool:
    """Whether the subtotals run along the rows, and a row's share of them fits in registers."""
    loop = spaces.collapsed(loop)
    for access, _ in loop.subtotals:
        along = {axis for axis, stride in enumerate(access.strides) if stride}
        if along != loop.reduced or access.strides[0] != 1:
            return False
    chosen = geometry.reduction(loop, multiprocessors)
    return chosen.tiles == 1 and len(loop.subtotals) * chosen.depth * chosen.width <= _MAX_SUBTOTALS
