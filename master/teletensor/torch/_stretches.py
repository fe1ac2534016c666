"""Cuts a graph from `torch.compile` into stretches that each run on one worker, or on none.

Most graphs are one stretch. Others also copy between devices, or compute on the CPU: the numbers
that PyTorch passes as tensors, an optimizer's counts of steps, or a batch that is yet to be moved.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from teletensor.torch._graphs import tensors_of
from teletensor.torch._private import NAME, Kernel
from teletensor.torch._private_compiler import Graph


def _home(node: Node) -> torch.device | None:
    """The worker that can run it in a program, which takes CPU tensors of rank 0 as numbers."""
    given = [
        x for each in node.all_input_nodes for x in tensors_of(each) if x.dim() or not x.is_cpu
    ]
    devices = {x.device for x in (*given, *tensors_of(node))}
    return device if len(devices) == 1 and (device := devices.pop()).type == NAME else None


class _Stretch(NamedTuple):
    number: int
    device: torch.device | None


def _assign(graph: Graph) -> dict[Node, _Stretch]:
    """Nodes keep their order, except that those off the workers come first where they can."""
    opening = current = _Stretch(0, None)
    stretches: dict[Node, _Stretch] = {}
    for node in graph.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        sources = {stretches.get(each, opening) for each in node.all_input_nodes}
        is_about_tensors = any(map(tensors_of, (node, *node.all_input_nodes)))
        if node.target is operator.getitem:
            stretches[node] = max(sources)
        elif node.op == "get_attr":
            stretches[node] = opening
        elif not is_about_tensors or (not tensors_of(node) and _home(node) == current.device):
            stretches[node] = current  # Arithmetic on sizes.
        elif _home(node) is None and sources <= {opening} and not node.is_impure():
            stretches[node] = opening
        else:
            if _home(node) != current.device:
                current = _Stretch(current.number + 1, _home(node))
            stretches[node] = current
    return stretches


def _cut_out(nodes: list[Node]) -> tuple[Graph, list[Node], list[Node]]:
    """A graph of these nodes alone, with the nodes that are its inputs and its results."""
    inside, part = set(nodes), torch.fx.Graph()
    read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
    inputs = [node for node in read if node not in inside]
    results = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta = node.meta
    for node in nodes:
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([copies[node] for node in results])
    return Graph({}, part), inputs, results


def in_stretches(graph: Graph, as_program: Callable[[Graph, torch.device], Kernel]) -> Kernel:
    """A function that does what `graph` does, with a program for each stretch on a worker."""
    members: dict[_Stretch, list[Node]] = {}
    for node, stretch in _assign(graph).items():
        members.setdefault(stretch, []).append(node)
    whole = torch.fx.Graph()
    programs: list[Kernel] = []
    all_programs = whole.placeholder("programs")
    copies: dict[Node, Any] = {
        node: whole.node_copy(node) for node in graph.graph.find_nodes(op="placeholder")
    }
    for (_, device), nodes in sorted(members.items()):
        if device is None:
            for node in nodes:
                copies[node] = whole.node_copy(node, copies.__getitem__)
            continue
        part, inputs, results = _cut_out(nodes)
        program = whole.call_function(operator.getitem, (all_programs, len(programs)))
        called = whole.call_method("__call__", (program, *map(copies.__getitem__, inputs)))
        programs.append(as_program(part, device))
        for at, node in enumerate(results):
            copies[node] = whole.call_function(operator.getitem, (called, at))
    whole.node_copy(graph.graph.output_node(), copies.__getitem__)
    return functools.partial(Graph(graph, whole).forward, programs)
