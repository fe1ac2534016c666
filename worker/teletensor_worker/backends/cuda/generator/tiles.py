"""Writes the loads, the arithmetic and the stores of one thread's tile."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from teletensor_protocol.layout import Shape
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.geometry import is_aligned, is_congruent
from teletensor_worker.backends.cuda.generator.source import Source
from teletensor_worker.backends.cuda.kernel import c_type
from teletensor_worker.backends.expression import Access, Expr, Store


class Place(NamedTuple):
    """Where a vector is, as C++. Dimensions that it leaves out are at 0."""

    coordinates: Mapping[int, str]  # Along `axis`, they count vectors.
    is_real: str  # Past the end, a thread reads the last vector again, and drops the result.
    width: int
    axis: int = 0
    head: str = "0"  # The elements along `axis` that come before the first vector.
    lead: Access | None = None  # The access that the head brings to an aligned address.

    def is_whole(self, access: Access) -> bool:
        """Whether the vector is one aligned run of memory."""
        if self.lead:
            return is_congruent(access, self.lead, self.width)
        return is_aligned(access, self.width, self.axis)


def offset(source: Source, strides: Shape, place: Place) -> str:
    terms = []
    for axis, coordinate in place.coordinates.items():
        if axis == place.axis:
            coordinate = f"({coordinate} * {place.width} + {place.head})"
        if strides[axis] == 1:
            terms.append(coordinate)
        elif strides[axis]:
            terms.append(f"{coordinate} * {source.size(strides[axis])}")
    return " + ".join(terms) or "0"


def read(source: Source, node: Expr, place: Place, at: str, names: Mapping[Expr, str]) -> str:
    """The vector of a node that has an access, given the offset that the strides come to."""
    access, kind, width = node.access, c_type(node.dtype), place.width
    assert access is not None
    start, stride = f"({source.size(access.offset)} + {at})", access.strides[place.axis]
    is_whole = place.is_whole(access)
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


def uniform_values(source: Source, rank: int, nodes: list[Expr]) -> dict[Expr, str]:
    """Computes what is the same everywhere, and returns the names."""
    varying = ex.varying(nodes, range(rank))
    names: dict[Expr, str] = {}
    for node in nodes:
        if node in varying or node.phase:
            continue
        if node.access is None:
            source.compute([node], names)
        else:
            vector = read(source, node, Place({}, "true", 1), "0", names)
            names[node] = source.let("e", f"{vector}[0]", f"const {c_type(node.dtype)}")
    return names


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
        self._source, self.depth, self.width = source, depth, width
        self._is_real = source.name("real")
        accesses = [node.access for node in inputs if node.access] + [s.access for s in stores]
        distinct = dict.fromkeys(access.strides for access in accesses)
        self._offsets = {strides: source.name("at") for strides in distinct}
        vectors = {node: source.name("x") for node in inputs}
        self.names = {node: f"{name}[u][v]" for node, name in vectors.items()}

        declare = source.bookmark()
        declare(f"bool {self._is_real}[{depth}];")
        with source.unrolled("u", depth):
            place = locate()
            source.line(f"{self._is_real}[u] = {place.is_real};")
            for strides, name in self._offsets.items():
                declare(f"Index {name}[{depth}];")
                source.line(f"{name}[u] = {offset(source, strides, place)};")
            for node, name in vectors.items():
                is_packed = node.op == ex.LOAD and node.access and place.is_whole(node.access)
                kind = "Packed" if is_packed else "Loose"
                declare(f"{kind}<{c_type(node.dtype)}, {width}> {name}[{depth}];")
                vector = read(source, node, place, self._at(node.access), names)
                source.line(f"{name}[u] = {vector};")

    def _at(self, access: Access | None) -> str:
        assert access is not None
        return f"{self._offsets[access.strides]}[u]"

    def compute(
        self, names: Mapping[Expr, str], stores: Sequence[Store], uses: Mapping[str, Expr]
    ) -> None:
        """Writes the stores, and each of `uses`: a statement about a `{value}` that is `{real}`."""
        source, known = self._source, {**names, **self.names}
        with source.unrolled("u", self.depth):
            results = {source.name("y"): store for store in stores}
            for result, (_, value) in results.items():
                source.line(f"Loose<{c_type(value.dtype)}, {self.width}> {result};")
            uses = {f"{y}.at[v] = {{value}};": value for y, (_, value) in results.items()} | {
                **uses
            }
            with source.unrolled("v", self.width):
                source.compute(ex.walk(uses.values(), known.__contains__), known)
                for statement, value in uses.items():
                    source.line(statement.format(value=known[value], real=f"{self._is_real}[u]"))
            for result, (access, value) in results.items():
                start = f"({source.size(access.offset)} + {self._at(access)})"
                address = f"{source.pointer(access.slot, value.dtype)} + {start}"
                source.line(f"if ({self._is_real}[u]) store({address}, {result});")
