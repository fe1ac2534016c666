"""Runs the passes over a program, and hands back what the executor launches."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from teletensor_protocol.ops import Family, Op, linalg
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.launches import Launches
from teletensor_worker.backends.expression import Expr
from teletensor_worker.backends.symbols import Symbol
from teletensor_worker.errors import RefusedError
from teletensor_worker.ops import lowering
from teletensor_worker.ops.fusion import crossing, grouping, inlining, parts, sharing
from teletensor_worker.ops.fusion.tasks import Loops, Task, as_tasks, loads, needed
from teletensor_worker.ops.graph import Constant, Fused, Graph, Node, Operand, View

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_FIRST_PARAMETER = -16  # Parameters take the slots from here down, and values their own numbers.


def schedule(graph: Graph, multiprocessors: int) -> list[Task]:
    """Appends the sizes of the values that it adds to `graph.sizes`."""
    kept = graph.results.union(graph.updates)

    def allocate(nbytes: int) -> int:
        graph.sizes.append(nbytes)
        return len(graph.sizes) - 1

    nodes = sharing.share(graph, kept)
    if len(nodes) == 1 and graph.updates and _may_reorder_terms(nodes[0].op):
        return [*nodes]  # With `out=`, it gives the same bits as without.
    tasks = [task for node in nodes for task in _lower(node, allocate)]
    tasks = needed(inlining.inline(needed(tasks, kept), kept, graph.sizes), kept)
    for _ in range(2):  # A loop joins one group, and may tie it to another.
        tasks = needed(grouping.group(tasks, multiprocessors, graph.updates), kept)
    return needed(crossing.cross(tasks, allocate, multiprocessors, graph.updates), kept)


def fuse(graph: Graph, gpu: "Gpu") -> list[Node | Fused]:
    """Any thread may call it. The kernels start compiling."""
    tasks = schedule(graph, gpu.multiprocessors)
    return [_generate(task, graph, gpu) if isinstance(task, Loops) else task for task in tasks]


def _may_reorder_terms(op: Op) -> bool:
    """Whether its generated kernel may round otherwise than its written one."""
    return op.family is Family.REDUCTION or op is linalg.matmul


def _lower(node: Node, allocate: Callable[[int], int]) -> list[Task]:
    outputs = [lowering.Operand(*view) for view in node.outputs]
    built = lowering.lower(node.op, outputs, [*map(_input, node.inputs)], node.attrs, allocate)
    if built is None or _may_fail(node, built):
        return [node]
    tasks = as_tasks(built.loops, node.op.name)
    return [*tasks[:-1], tasks[-1]._replace(base=node.base)]


def _input(operand: Operand) -> lowering.Input:
    if isinstance(operand, View):
        return lowering.Operand(*operand)
    if isinstance(operand, Constant):
        return lowering.setting(*operand)
    return Symbol(Expr(ex.NUMBER, operand.dtype, detail=_FIRST_PARAMETER - operand.position))


def _may_fail(node: Node, built: lowering.Builder) -> bool:
    """Such a node runs by itself, so that its fault can name its line."""
    for check, numbers in built.number_checks:
        if any(number.op == ex.NUMBER for number in numbers):
            # A master checks a distribution's parameters, and bad ones harm no other client.
            if node.op.family is not Family.RANDOM:
                return True
            continue
        try:
            check([number.element().item() for number in numbers])
        except RefusedError:
            return True
    return bool(built.checks)


def _generate(task: Loops, graph: Graph, gpu: "Gpu") -> Fused:
    is_watched = any(value in graph.updates or value in graph.versions for value in task.writes)
    launches = Launches([task.loops], None, gpu.multiprocessors, is_watched)
    for kernel in launches.kernels:
        gpu.compile(kernel)
    slots, writes = list(launches.slots), task.writes
    return Fused(
        label=", ".join(task.names),
        writes=tuple(writes),
        reads=tuple(slot for slot in slots[len(writes) :] if slot >= 0),
        parameters=tuple(_FIRST_PARAMETER - slot for slot in slots if slot < 0),
        prepare=lambda: launches.prepare(gpu),
        patches=() if task.base is None else ((writes[0], task.base),),
        may_share=tuple(_may_share(task, graph)),
        guarded=is_watched,
        launches=len(launches.kernels),
    )


def _may_share(task: Loops, graph: Graph) -> Iterator[tuple[int, int]]:
    if task.base is not None and parts.runs_in_place(task):
        yield task.writes[0], task.base
    if (loop := task.only) is None:
        return
    nodes = ex.walk(loop.roots)
    per_group = [s for s in loop.stores if loop.reduced and not loop.is_per_element(s)]
    # A group's results are stored by one lane, which does not wait for the others to finish.
    inner = [arg for node in nodes if node.op == ex.REDUCE for arg in node.args]
    inner += [store.value for store in loop.stores if store not in per_group]
    read_by_all = {access.slot for _, access in loads(ex.walk(inner))}
    for slot in dict.fromkeys(access.slot for _, access in loads(nodes)):
        for store in loop.stores:
            is_safe = store not in per_group or slot not in read_by_all
            is_safe &= store not in loop.subtotals
            is_alike = graph.sizes[slot] == graph.sizes[store.access.slot]
            if is_safe and is_alike and parts.reads_only_at(loop, slot, store):
                yield store.access.slot, slot
