"""What can be read off a graph from `torch.compile`, and the rewrites made before it is traced."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from teletensor.torch import _private_compiler
from teletensor.torch._private_compiler import Graph

aten = torch.ops.aten

_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_CONVOLVED = {aten.convolution.default: (0,), aten.convolution_backward.default: (0, 1)}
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


def convolves(graph: Graph) -> bool:
    return any(node.target in _CONVOLVED for node in graph.graph.nodes)


def needs_exact_strides(graph: Graph) -> bool:
    return any(node.target in _NEED_EXACT_STRIDES for node in graph.graph.nodes)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def save_random_numbers(graph: Graph) -> None:
    """A checkpointed block would draw them again, by a way that PyTorch has for CUDA alone."""
    for node in filter(is_random, graph.graph.nodes):
        for each in (node, *(user for user in node.users if user.target is operator.getitem)):
            if "recompute" in each.meta:
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def write_in_place(graph: Graph) -> None:
    """An update of a few rows of an input, such as a cache, arrives as a copy of all of it."""
    for copy in graph.graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, update = copy.args[:2]
        is_of_target = update.target in _IN_PLACE and update.args[0] is target
        if is_of_target and len(target.users) == 2 and not _is_returned(update):
            update.target = _IN_PLACE[update.target]
            copy.replace_all_uses_with(update)
            graph.graph.erase_node(copy)


def _is_returned(node: Node) -> bool:
    """Whether it, or a view of it, is a result."""
    return any(
        user.op == "output" or (getattr(user.target, "is_view", True) and _is_returned(user))
        for user in node.users
    )


def put_channels_last(graph: Graph, visible: int | None) -> None:
    """Tensor cores want that, and the ops that follow a convolution keep its result's order.

    The first `visible` results, or all, keep the order that they were traced with.
    """
    _restore_outputs(graph, visible)
    for node in list(graph.graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        for place in _CONVOLVED.get(node.target, ()):
            operand = node.args[place]
            if (rank := tensors_of(operand)[0].dim()) in (4, 5):
                with graph.graph.inserting_before(node):
                    node.update_arg(place, _in_order(operand, [0, *range(2, rank), 1]))


def restore_inputs(graph: Graph) -> None:
    """Gives them the order in memory that they were traced with."""
    inputs = graph.graph.find_nodes(op="placeholder")
    for node in inputs:
        if (order := _traced_order(node)) is not None:
            with graph.graph.inserting_after(inputs[-1]):
                restored = _in_order(node, order)
            node.replace_all_uses_with(restored, lambda user, new=restored: user is not new)


def _restore_outputs(graph: Graph, count: int | None) -> None:
    output = graph.graph.output_node()
    results: list[Any] = list(output.args[0])
    with graph.graph.inserting_before(output):
        for at, node in enumerate(results[:count]):
            if node is not None and (order := _traced_order(node)) is not None:
                results[at] = _in_order(node, order)
    output.args = (tuple(results),)


def _traced_order(node: object) -> list[int] | None:
    """None for what has no order to get wrong, or is a view with gaps or repeats."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor) or value.dim() < 2:
        return None
    return _private_compiler.packed_order(value)


def _in_order(node: Node, order: list[int]) -> Node:
    new = node.graph.call_function(_ordered, (node, order))
    new.meta["val"] = node.meta["val"]
    return new


def _ordered(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    back = sorted(range(len(order)), key=order.__getitem__)
    return x.permute(order).contiguous().permute(back)
