"""Undoes what libraries do to attention's operands when they cannot look at values.

In eager code transformers drops a mask that is merely causal, and leaves grouped keys as they are.
Under `torch.compile` it spells both out, which doubles the work.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node

from teletensor.torch import _private, _private_compiler
from teletensor.torch._aten.attention import attention, attention_backward
from teletensor.torch._graphs import is_random, tensors_of
from teletensor.torch._private_compiler import Graph

aten = torch.ops.aten


def _place(node: Node, name: str) -> int:
    return [each.name for each in _private.parameters(node.target)].index(name)


def _constants(graph: Graph) -> dict[Node, None]:
    """The nodes that are the same in every run, in order."""
    found: dict[Node, None] = {}
    for node in graph.graph.nodes:
        is_pure = node.op == "call_function" and not is_random(node) and not node.is_impure()
        if is_pure and all(each in found for each in node.all_input_nodes):
            found[node] = None
    return found


def _evaluate(target: Node, constants: dict[Node, None]) -> torch.Tensor:
    needed = {target}
    for node in reversed(constants):
        if node in needed:
            needed.update(node.all_input_nodes)
    values: dict[Node, Any] = {}
    for node in filter(needed.__contains__, constants):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)
    return values[target]


def _is_causal(node: Node, constants: dict[Node, None], queries: int, keys: int) -> bool | None:
    """False if it hides nothing, and None if it has to stay."""
    mask = _evaluate(node, constants)
    if mask.all():
        return False
    triangle = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    return True if (mask == triangle).all() else None


def drop_plain_masks(graph: Graph) -> None:
    """A mask that depends on no input is worked out now, on its worker."""
    constants = _constants(graph)
    verdicts: dict[tuple[object, ...], bool | None] = {}
    for node in graph.graph.nodes:
        if node.target not in (attention, attention_backward):
            continue
        query, key, mask = (node.args[_place(node, name)] for name in ("query", "key", "mask"))
        sizes = [tensors_of(each)[0].shape[2] for each in (query, key)]
        if mask not in constants or tensors_of(mask)[0].dtype != torch.bool:
            continue
        if all(type(size) is int for size in sizes):
            if (case := (mask, *sizes)) not in verdicts:
                judge = functools.partial(_is_causal, mask, constants, *sizes)
                verdicts[case] = _private_compiler.with_real_tensors(judge)
            if verdicts[case] is not None:
                node.update_arg(_place(node, "mask"), None)
                node.update_arg(_place(node, "causal"), verdicts[case])
    graph.graph.eliminate_dead_code()


def _sizes(node: Node) -> list[str]:
    """As text, since to compare open sizes would be to assume something of them."""
    return list(map(str, tensors_of(node)[0].shape))


def _unrepeated(node: Node) -> Node | None:
    """`x`, if this is `x[:, :, None].expand(...).reshape(...)`, with each head several times."""
    chain = [node]
    for target in (aten._unsafe_view, aten.clone, aten.expand, aten.unsqueeze):
        if chain[-1].target is not target.default:
            return None
        source = chain[-1].args[0]
        while source.target is aten.slice.Tensor and _sizes(source) == _sizes(source.args[0]):
            source = source.args[0]
        chain.append(source)
    merged, _, grown, spaced, own = map(_sizes, chain)
    is_repeat = [*own[:2], "1", *own[2:]] == spaced == [*grown[:2], "1", *grown[3:]]
    return chain[-1] if is_repeat and [own[0], *own[2:]] == [merged[0], *merged[2:]] else None


def share_keys(graph: Graph) -> None:
    for node in graph.graph.find_nodes(op="call_function", target=attention):
        places = [_place(node, "key"), _place(node, "value")]
        key, value = (_unrepeated(node.args[place]) for place in places)
        if key is not None and value is not None and _sizes(key)[1] == _sizes(value)[1]:
            node.update_arg(places[0], key)
            node.update_arg(places[1], value)
    graph.graph.eliminate_dead_code()
