"""Finds values that have the same bytes as another, so that only one of them is made."""

from collections.abc import Callable

from teletensor_protocol.ops import Family
from teletensor_protocol.ops.elementwise import copy
from teletensor_worker.ops.graph import Constant, Graph, Node, View


def share(graph: Graph, kept: frozenset[int]) -> list[Node]:
    """Each of `kept` is still made."""
    same: dict[int, int] = {}  # An earlier value that stands for it.
    names: dict[int, int] = {}  # The kept value that an earlier one is made as.
    calls: dict[tuple[object, ...], Node] = {}
    # A value that is changed in place would have to be copied for its other readers.
    patched = {node.base for node in graph.nodes} | {
        node.reads[0]
        for node in graph.nodes
        if node.op.in_place and node.op.family is Family.INDEXING
    }
    own = patched | kept
    nodes = []

    def is_temporary(value: int) -> bool:
        return value >= graph.inputs and value not in kept and value not in names

    for node in graph.nodes:
        node = _renamed(node, lambda value: same.get(value, value))
        source = _copied_value(node, graph.sizes)
        if source is not None and node.writes[0] not in kept:
            same[node.writes[0]] = source
        elif source is not None and is_temporary(source):
            same[node.writes[0]], names[source] = source, node.writes[0]
        elif (first := calls.get(key := _key(node))) and own.isdisjoint(node.writes):
            same.update(zip(node.writes, first.writes, strict=True))
        else:
            nodes.append(node)
            if patched.isdisjoint(node.writes):
                calls[key] = node
    return [_renamed(node, lambda value: names.get(value, value)) for node in nodes]


def _copied_value(node: Node, sizes: list[int]) -> int | None:
    if node.op is not copy or node.base is not None:
        return None
    (source,), (out,) = node.inputs, node.outputs
    if not isinstance(source, View) or source.layout != out.layout:
        return None
    return source.value if sizes[source.value] == sizes[out.value] else None


def _key(node: Node) -> tuple[object, ...]:
    if node.base is not None:
        return tuple(node.writes)
    # By their text, since 0.0 equals -0.0.
    inputs = tuple((type(x), repr(x) if isinstance(x, Constant) else x) for x in node.inputs)
    return node.op, inputs, repr(node.attrs), tuple(out.layout for out in node.outputs)


def _renamed(node: Node, name: Callable[[int], int]) -> Node:
    if all(name(value) == value for value in (*node.reads, *node.writes)):
        return node
    return node._replace(
        inputs=tuple(
            View(name(x.value), x.layout) if isinstance(x, View) else x for x in node.inputs
        ),
        outputs=tuple(View(name(x.value), x.layout) for x in node.outputs),
        base=None if node.base is None else name(node.base),
    )
