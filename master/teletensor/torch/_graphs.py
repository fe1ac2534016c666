"""What can be read off a graph from `torch.compile`, and the rewrites made before it is traced."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from teletensor.torch import _private
from teletensor.torch._private import NAME, Graph

aten = torch.ops.aten

_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_NEED_EXACT_STRIDES = {
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.view.dtype,
    aten.view_as_complex.default,
}


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Fake ones, with the shapes and devices of its results."""
    value = node.meta.get("val", node.meta.get("example_value"))
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def devices_of(graph: Graph) -> set[torch.device]:
    return {tensor.device for node in graph.graph.nodes for tensor in tensors_of(node)}


def needs_exact_strides(graph: Graph) -> bool:
    return any(node.target in _NEED_EXACT_STRIDES for node in graph.graph.nodes)


def obstacle(graph: Graph) -> str | None:
    """Why it cannot be one program, if so.

    A CPU tensor of rank 0 is sent as a number, and one that follows from constants is sent once.
    """
    if sum(device.type == NAME for device in devices_of(graph)) > 1:
        return "it spans several workers"
    varying: set[Node] = set()
    for node in graph.graph.nodes:
        tags = getattr(node.target, "tags", ())
        is_source = node.op == "placeholder" or torch.Tag.nondeterministic_seeded in tags
        if tensors_of(node) and (is_source or not varying.isdisjoint(node.all_input_nodes)):
            varying.add(node)
        leaves = node.target is aten.copy_.default or any(
            user.op == "output" for user in node.users
        )
        is_number = node.op == "placeholder" or not is_source
        for tensor in tensors_of(node):
            if tensor.device.type == NAME:
                continue
            if leaves or (node in varying and (tensor.dim() or not tensor.is_cpu or not is_number)):
                return f"it works on tensors on {tensor.device} too"
    return None


def write_in_place(graph: Graph) -> None:
    """An update of a few rows of an input, such as a cache, arrives as a copy of the whole of it."""
    for copy in graph.graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, update = copy.args[:2]
        if update.target in _IN_PLACE and update.args[0] is target and len(target.users) == 2:
            if not _is_returned(update):
                update.target = _IN_PLACE[update.target]
                copy.replace_all_uses_with(update)
                graph.graph.erase_node(copy)


def _is_returned(node: Node) -> bool:
    """Whether it, or a view of it, is a result."""
    return any(
        user.op == "output" or (getattr(user.target, "is_view", True) and _is_returned(user))
        for user in node.users
    )


def put_channels_last(graph: Graph) -> None:
    """Tensor cores want that, and the ops that follow a convolution keep the order of its result."""
    for node in list(graph.graph.nodes):
        places = {aten.convolution.default: (0,), aten.convolution_backward.default: (0, 1)}
        for place in places.get(node.target, ()):
            operand = node.args[place]
            rank = tensors_of(operand)[0].dim()
            if rank in (4, 5):
                with graph.graph.inserting_before(node):
                    order = [0, *range(2, rank), 1]
                    node.update_arg(place, graph.graph.call_function(_ordered, (operand, order)))


def allow_any_strides(graph: Graph) -> None:
    for node in graph.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default


def restore_inputs(graph: Graph) -> None:
    """Gives them the order in memory that they were traced with."""
    inputs = graph.graph.find_nodes(op="placeholder")
    for node in inputs:
        if (order := _traced_order(node)) is not None:
            with graph.graph.inserting_after(inputs[-1]):
                restored = graph.graph.call_function(_ordered, (node, order))
            node.replace_all_uses_with(restored, lambda user, new=restored: user is not new)


def restore_outputs(graph: Graph, count: int | None) -> None:
    """Gives the first `count` the order in memory that they were traced with."""
    output = graph.graph.output_node()
    results: list[Any] = list(output.args[0])
    with graph.graph.inserting_before(output):
        for at, node in enumerate(results[:count]):
            if node is not None and (order := _traced_order(node)) is not None:
                results[at] = graph.graph.call_function(_ordered, (node, order))
    output.args = (tuple(results),)


def _traced_order(node: Any) -> list[int] | None:
    """None for what has no order to get wrong, or is a view with gaps or repeats."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor) or value.dim() < 2:
        return None
    return _private.packed_order(value)


def _ordered(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    back = sorted(range(len(order)), key=order.__getitem__)
    return x.permute(order).contiguous().permute(back)
