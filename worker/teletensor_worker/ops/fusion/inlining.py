"""Computes an elementwise value where it is read, through whatever view the reader has of it.

That pays if there is one reader, which then saves a write and a read. It also pays for any number
of readers if the value is cheap: a few steps on no more bytes than it has itself, as a widening
cast or a mask made from positions is.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends import spaces
from teletensor_worker.backends.expression import Access, Expr, Loop
from teletensor_worker.backends.spaces import Dim
from teletensor_worker.ops.fusion import parts
from teletensor_worker.ops.fusion.tasks import Loops, Task, loads, merged_names

_MAX_NODES = 160
_MAX_LOADS = 12
_CHEAP_STEPS = 10
_SMALL_ELEMENTS = 1 << 17  # A launch takes longer than any arithmetic on so few.


class _Definition(NamedTuple):
    loop: Loop  # Collapsed, so its store's strides are 1 and the products of its sizes.
    names: tuple[str, ...]
    nodes: int
    loads: int
    is_cheap: bool
    bears_repeating: bool  # Even for each element of a broadcast.


def inline(tasks: Sequence[Task], kept: frozenset[int], sizes: Sequence[int]) -> list[Task]:
    """A task whose value is no longer read stays in the list."""
    readers = Counter(value for task in tasks for value in task.reads)
    stored = kept.union(*(task.reads for task in tasks if not isinstance(task, Loops)))
    definitions: dict[int, _Definition] = {}
    in_parts: dict[int, Loops] = {}
    result = []
    for task in tasks:
        if isinstance(task, Loops):
            value, *others = task.writes
            is_private = not others and readers[value] == 1 and value not in stored
            task = _rewrite(
                task, definitions, sizes, is_shared=not is_private and value not in stored
            )
            for slot in filter(in_parts.__contains__, task.reads):
                task = parts.spread(task, in_parts[slot]) or task
            if (loop := task.only) and not loop.reduced:
                definition = _define(loop, task.names, is_stored=value in stored)
                if definition.is_cheap or is_private:
                    definitions[value] = definition
            elif is_private and task.base is None and len(task.loops) > 1:
                in_parts[value] = task
        result.append(task)
    return result


def _rewrite(
    task: Loops, definitions: dict[int, _Definition], sizes: Sequence[int], is_shared: bool
) -> Loops:
    absorbed = _absorb_all(task, definitions)
    if task.base is not None and (whole := parts.as_whole(absorbed, sizes, definitions)):
        return _absorb_all(whole, definitions)
    # Where several read a widened value, it is the narrow one that should be stored.
    if is_shared and task.only and not task.only.reduced:
        alone = _absorb_all(task, {})
        widens, is_cheap = (
            _define(each.loops[0], (), each is alone).is_cheap for each in (alone, absorbed)
        )
        if widens and not is_cheap:
            return alone
    return absorbed


def _define(loop: Loop, names: tuple[str, ...], is_stored: bool) -> _Definition:
    nodes = ex.walk(loop.roots)
    read = loads(nodes)
    varying = ex.varying(nodes, range(len(loop.shape)))
    steps = [node for node in nodes if node.args and node in varying]
    # What is broadcast stays in the cache.
    streamed = sum(x.dtype.itemsize for x, access in read if access.count(loop.shape) == loop.size)
    own = loop.stores[0].value.dtype.itemsize
    is_cheap = len(steps) <= _CHEAP_STEPS and all(node.op != ex.DRAW for node in nodes)
    is_cheap &= streamed < own if is_stored else streamed <= own
    is_light = len(read) <= 1 and all(node.cost <= 1 for node in steps)
    return _Definition(loop, names, len(nodes), len(read), is_cheap, is_cheap and is_light)


def _absorb_all(task: Loops, definitions: dict[int, _Definition]) -> Loops:
    absorbed = [_absorb(spaces.collapsed(loop), definitions) for loop in task.loops]
    names = merged_names(*(each.names for _, used in absorbed for each in used), task.names)
    return Loops(tuple(loop for loop, _ in absorbed), names, task.base)


def _absorb(loop: Loop, definitions: dict[int, _Definition]) -> tuple[Loop, list[_Definition]]:
    nodes = ex.walk(loop.roots)
    read = loads(nodes)
    room, load_room = _MAX_NODES - len(nodes), _MAX_LOADS - len(read)
    dims = [Dim(size, axis) for axis, size in enumerate(loop.shape)]
    chosen: dict[int, _Definition] = {}
    for node, access in read:
        definition = definitions.get(access.slot)
        if definition is None or definition.loop.stores[0].value.dtype != node.dtype:
            continue
        repeats = loop.size > max(access.count(loop.shape), _SMALL_ELEMENTS)
        fits = definition.nodes <= room and definition.loads - 1 <= load_room
        if not fits or (repeats and not definition.bears_repeating):
            continue
        shape = tuple(dim.size for dim in dims)
        if path := spaces.follow(shape, spaces.moved(access, dims), definition.loop.shape):
            dims = [Dim(size, dims[at].axis, dims[at].step * step) for size, at, step in path.own]
            room, load_room = room - definition.nodes, load_room - definition.loads + 1
            chosen[access.slot] = definition
    if not chosen:
        return loop, []
    loop = spaces.reshaped(loop, dims)

    def replace(node: Expr, access: Access) -> Expr:
        if node.op != ex.LOAD or access.slot not in chosen:
            return node
        source = chosen[access.slot].loop
        path = spaces.follow(loop.shape, access, source.shape)
        if not path or len(path.own) > len(loop.shape) or source.roots[0].dtype != node.dtype:
            return node
        return spaces.reshaped(source, path.theirs, path.origin).stores[0].value

    return spaces.collapsed(loop.rewritten(replace)), list(chosen.values())
