"""Writes the loads, the arithmetic and the stores of one thread's tile."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from teletensor_protocol.layout import Shape
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.geometry import is_aligned
from teletensor_worker.backends.cuda.generator.source import Source
from teletensor_worker.backends.cuda.kernel import c_type
from teletensor_worker.backends.expression import Access, Expr, Store


class Place(NamedTuple):
    """Where a vector is, as C++. Dimensions that it leaves out are at 0."""

    coordinates: Mapping[int, str]  # Along `axis`, they count vectors.
    is_real: str  # Past the end, a thread reads the last vector again, and drops the result.
    width: int
    axis: int = 0


def offset(source: Source, strides: Shape, place: Place) -> str:
    terms = []
    for axis, coordinate in place.coordinates.items():
        step = place.width if axis == place.axis else 1
        if strides[axis] == 1:
            terms.append(f"{coordinate} * {step}")
        elif strides[axis]:
            terms.append(f"{coordinate} * {source.size(strides[axis] * step)}")
    return " + ".join(terms) or "0"


def read(source: Source, node: Expr, place: Place, at: str, names: Mapping[Expr, str]) -> str:
    """The vector of a node that has an access, given the offset that the strides come to."""
    access, kind, width = node.access, c_type(node.dtype), place.width
    assert access is not None
    start, stride = f"({source.size(access.offset)} + {at})", access.strides[place.axis]
    is_whole = is_aligned(access, width, place.axis)
    if node.op == ex.LOAD and is_whole:
        return f"load<{width}>({source.pointer(access.slot, node.dtype)} + {start})"
    if node.op == ex.DRAW and is_whole:
        return f"{node.detail}<{kind}, {width}>({names[node.args[0]]}, {start})"
    step = str(stride) if stride in (0, 1) else source.size(stride)
    if node.op == ex.LOAD:
        element = f"{source.pointer(access.slot, node.dtype)}[i]"
    elif node.op == ex.DRAW:
        element = f"{node.detail}<{kind}, 1>({names[node.args[0]]}, i)[0]"
    else:
        element = "i"
    return f"gather<{kind}, {width}>({start}, {step}, [&](Index i) {{ return {element}; }})"


class Tile:
    """`depth` vectors, counted by `u`, of `width` elements, counted by `v`.

    Making one writes the loads, all together so that they overlap.
    """

    def __init__(
        self,
        source: Source,
        depth: int,
        width: int,
        locate: Callable[[], Place],
        inputs: Sequence[Expr],
        stores: Sequence[Store],
        names: Mapping[Expr, str],
    ) -> None:
        """`names` has the values that are known already, and `inputs` the nodes to read."""
        self._source, self._depth, self._width = source, depth, width
        self._is_real = source.name("real")
        accesses = [node.access for node in inputs if node.access] + [s.access for s in stores]
        self._offsets = {strides: "" for _, _, strides, _ in accesses}
        self._offsets = {strides: source.name("at") for strides in self._offsets}
        vectors = {node: source.name("x") for node in inputs}
        self.names = {node: f"{name}[u][v]" for node, name in vectors.items()}

        source.line(f"bool {self._is_real}[{depth}];")
        for name in self._offsets.values():
            source.line(f"Index {name}[{depth}];")
        for node, name in vectors.items():
            kind = "Packed" if self._is_packed(node) else "Loose"
            source.line(f"{kind}<{c_type(node.dtype)}, {width}> {name}[{depth}];")
        with source.unrolled("u", depth):
            place = locate()
            source.line(f"{self._is_real}[u] = {place.is_real};")
            for strides, name in self._offsets.items():
                source.line(f"{name}[u] = {offset(source, strides, place)};")
            for node, name in vectors.items():
                source.line(
                    f"{name}[u] = {read(source, node, place, self._at(node.access), names)};"
                )

    def _is_packed(self, node: Expr) -> bool:
        return node.op == ex.LOAD and bool(node.access and is_aligned(node.access, self._width))

    def _at(self, access: Access | None) -> str:
        assert access is not None
        return f"{self._offsets[access.strides]}[u]"

    def compute(
        self, names: Mapping[Expr, str], stores: Sequence[Store], copies: Mapping[str, Expr]
    ) -> None:
        """Writes the stores, and assigns each of `copies` to the C++ that it is listed under."""
        source, known = self._source, {**names, **self.names}
        with source.unrolled("u", self._depth):
            results = [source.name("y") for _ in stores]
            for result, (_, value) in zip(results, stores, strict=True):
                source.line(f"Loose<{c_type(value.dtype)}, {self._width}> {result};")
            targets = {f"{y}.at[v]": value for y, (_, value) in zip(results, stores, strict=True)}
            targets |= copies
            with source.unrolled("v", self._width):
                source.compute(ex.walk(targets.values(), known.__contains__), known)
                for target, value in targets.items():
                    source.line(f"{target} = {known[value]};")
            for result, (access, value) in zip(results, stores, strict=True):
                start = f"({source.size(access.offset)} + {self._at(access)})"
                address = f"{source.pointer(access.slot, value.dtype)} + {start}"
                source.line(f"if ({self._is_real}[u]) store({address}, {result});")
