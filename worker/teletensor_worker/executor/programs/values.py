"""The first passes: writes become new values, and what nothing needs is dropped."""

from collections import Counter
from typing import NamedTuple

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Family, elementwise, indexing, linalg, random
from teletensor_worker.executor.programs.arrangement import Arrangement
from teletensor_worker.executor.programs.definition import Definition, Step
from teletensor_worker.ops.graph import Graph, Node, Operand, View

GUARDABLE = (indexing.index_select, indexing.gather)  # A GPU can check their indices first.

_OVERWRITING = (Family.ELEMENTWISE, Family.RANDOM)  # They set every element of their target.
_SAFE_FAMILIES: tuple[Family, ...] = (Family.CREATION, Family.REDUCTION, Family.SCAN, *_OVERWRITING)
_SAFE_FAMILIES += (Family.ORDER, Family.POOLING, Family.LAYER)
_SAFE = (linalg.matmul, linalg.affine, linalg.cross, linalg.cdist, indexing.cat)
_UNSAFE = (random.bernoulli, random.multinomial)
_UNSAFE_FOR_INTEGERS = (
    elementwise.floor_divide,
    elementwise.trunc_divide,
    elementwise.remainder,
    elementwise.fmod,
    elementwise.pow_,
)


class Values(NamedTuple):
    graph: Graph
    outputs: tuple[int, ...]  # The graph's results, in the program's order.
    versions: dict[int, int]  # For each value that a write to an input made, that input.


def may_fail(node: Node) -> bool:
    """Whether some data could make it fail. An op that is not known to be safe counts."""
    if node.op in _UNSAFE_FOR_INTEGERS:
        operands = (each.layout if type(each) is View else each for each in node.inputs)
        return all(each.dtype in dtypes.EXACT for each in operands)  # type: ignore[union-attr]
    return node.op in _UNSAFE or not (node.op in _SAFE or node.op.family in _SAFE_FAMILIES)


def is_harmless(node: Node | Step, position: int, read: Layout, written: Layout) -> bool:
    """Whether an op may take that input from the very bytes that it is writing to."""
    if read == written:
        return position == 0 or isinstance(node.op.rule, elementwise.Ufunc)
    return not read.may_overlap(written)


class _Renamer:
    def __init__(self, definition: Definition, arrangement: Arrangement) -> None:
        self.nodes: list[Node] = []
        self.sizes = list(definition.sizes)
        self.latest: dict[int, int] = {}  # For each value that has been written.
        self.versions: dict[int, int] = {}
        self._inputs = definition.inputs
        self._shifts = {shift.input: shift for shift in arrangement}
        for member, region, nbytes in arrangement:
            self.sizes[region] = max(self.sizes[region], nbytes + definition.sizes[member])

    def add(self, step: Step) -> None:
        op, inputs, attrs, target, outputs, site = step
        inputs = tuple(map(self._current, inputs))
        if target is None:
            self.nodes.append(Node(op, inputs, attrs, outputs, site))
            return
        original, layout = self._shifted(target)
        if 0 in layout.shape and op.family is Family.ELEMENTWISE:
            return
        old, size = self.latest.get(original, original), self.sizes[original]
        covers = layout.nbytes == size and min(layout.strides, default=0) >= 0
        base = None if covers and op.family in _OVERWRITING else old
        if base is not None:
            inputs = tuple(
                self._copied(each, site)
                if type(each) is View
                and each.value == old
                and not is_harmless(step, at, each.layout, layout)
                else each
                for at, each in enumerate(inputs)
            )
        new = self.latest[original] = self._new(size)
        if original < self._inputs:
            self.versions[new] = original
        self.nodes.append(Node(op, inputs, attrs, (View(new, layout),), site, base))

    def _new(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _shifted(self, view: View) -> View:
        if view.value not in self._shifts:
            return view
        _, region, nbytes = self._shifts[view.value]
        offset = view.layout.offset + nbytes // view.layout.dtype.itemsize
        return View(region, view.layout._replace(offset=offset))

    def _current(self, operand: Operand) -> Operand:
        if type(operand) is not View:
            return operand
        view = self._shifted(operand)
        return View(self.latest[view.value], view.layout) if view.value in self.latest else view

    def _copied(self, view: View, site: int) -> View:
        dtype, _, shape, _ = view.layout
        copy = View(self._new(view.layout.nbytes), Layout.contiguous(dtype, shape))
        attrs = {"shape": shape, "dtype": dtype}
        self.nodes.append(Node(elementwise.copy, (view,), attrs, (copy,), site))
        return copy


def to_values(definition: Definition, arrangement: Arrangement) -> Values:
    renamer = _Renamer(definition, arrangement)
    for step in definition.steps:
        renamer.add(step)
    latest = renamer.latest
    outputs = tuple(latest.get(value, value) for value in definition.outputs)
    updates = {new: value for value, new in latest.items() if value < definition.inputs}
    nodes = drop_dead(renamer.nodes, {*outputs, *updates})
    nodes = _without_last_copies(nodes, renamer.sizes, {*updates}, outputs)
    graph = Graph(
        nodes, renamer.sizes, definition.inputs, frozenset(outputs), updates, renamer.versions
    )
    return Values(graph, outputs, renamer.versions)


def _without_last_copies(
    nodes: list[Node], sizes: list[int], updates: set[int], results: tuple[int, ...]
) -> list[Node]:
    """A value that is only copied over an input, as for `out=`, is made as the input's next."""
    readers = Counter(value for node in nodes for value in node.reads)
    made = {value for node in nodes if node.base is None for value in node.writes}
    made -= {*results, *updates}
    names, kept = {}, []
    for node in nodes:
        source, (new, layout) = node.inputs[0] if node.inputs else None, node.outputs[0]
        if (
            node.op is elementwise.copy
            and node.base is None
            and new in updates
            and type(source) is View
            and source.value in made
            and readers[source.value] == 1
            and sizes[source.value] == sizes[new]
            and _are_alike(source.layout, layout)
        ):
            names[source.value] = new
        else:
            kept.append(node)
    return [
        node._replace(outputs=tuple(View(names.get(v, v), layout) for v, layout in node.outputs))
        for node in kept
    ]


def _are_alike(a: Layout, b: Layout) -> bool:
    """Whether a copy from one to the other would leave each byte where it is."""
    pairs = zip(a.shape, a.strides, b.strides, strict=False)
    return a[:3] == b[:3] and all(size == 1 or ours == theirs for size, ours, theirs in pairs)


def drop_dead(nodes: list[Node], needed: set[int]) -> list[Node]:
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.writes) or may_fail(node):
            needed.update(node.reads)
            kept.append(node)
    return kept[::-1]
