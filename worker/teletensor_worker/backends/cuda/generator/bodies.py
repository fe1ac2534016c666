"""The shapes that a kernel takes: flat, through a square of shared memory, or by groups."""

import math
from collections.abc import Callable, Iterable, Sequence

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.geometry import (
    THREADS,
    Geometry,
    Square,
    ceil_div,
    passes,
)
from teletensor_worker.backends.cuda.generator.source import Source
from teletensor_worker.backends.cuda.generator.tiles import Place, Tile, offset, read
from teletensor_worker.backends.cuda.kernel import c_type
from teletensor_worker.backends.expression import Expr, Statistic, Store


def _uniform_values(source: Source, geometry: Geometry, nodes: list[Expr]) -> dict[Expr, str]:
    """Computes what is the same everywhere, and returns the names."""
    varying = ex.varying(nodes, range(len(geometry.loop.shape)))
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


def blocks(geometry: Geometry) -> int:
    if geometry.loop.reduced:
        return geometry.batches * geometry.parts
    if geometry.square:
        return math.prod(_squares(geometry, geometry.square).values())
    return ceil_div(geometry.groups, THREADS * geometry.depth)


def elementwise(source: Source, geometry: Geometry) -> None:
    loop, depth, width = geometry.loop, geometry.depth, geometry.width
    nodes = ex.walk(loop.roots)
    names = _uniform_values(source, geometry, nodes)

    def flat() -> Place:
        number = source.let("i", f"(block * {depth} + u) * {THREADS} + thread")
        last = source.size(geometry.groups - 1)
        digits = source.digits(f"min({number}, {last})", [*map(geometry.count, geometry.kept)])
        return Place(dict(enumerate(digits)), f"{number} <= {last}", width)

    locate = _stage(source, geometry, geometry.square, names) if geometry.square else flat
    inputs = [node for node in nodes if node.access and node not in names]
    tile = Tile(source, depth, width, locate, inputs, loop.stores, names)
    ignored = {f"const bool {source.name('fault')}": effect for effect in loop.effects}
    tile.compute(names, loop.stores, ignored)


def _squares(geometry: Geometry, square: Square) -> dict[int, int]:
    """How many there are along each dimension."""
    sides = {0: square.along, square.axis: square.down}
    return {at: ceil_div(size, sides.get(at, 1)) for at, size in enumerate(geometry.loop.shape)}


def _stage(
    source: Source, geometry: Geometry, square: Square, names: dict[Expr, str]
) -> Callable[[], Place]:
    """Fills the square along one side, and names its elements for reading along the other."""
    shape, counts = geometry.loop.shape, _squares(geometry, square)
    corner = dict(enumerate(source.digits("block", list(counts.values()))))
    sides = {0: square.along, square.axis: square.down}

    def within(fast: int, slow: int, width: int) -> dict[int, str]:
        number, across = f"(u * {THREADS} + thread)", sides[fast] // width
        return {fast: f"{number} % {across}", slow: f"{number} / {across}"}

    def locate(fast: int, slow: int, width: int) -> Place:
        coordinates, tests = dict(corner), []
        for axis, inner in within(fast, slow, width).items():
            step = width if axis == fast else 1
            wanted = source.let("i", f"{corner[axis]} * {sides[axis] // step} + {inner}")
            last = source.size(shape[axis] // step - 1)
            coordinates[axis] = source.let("c", f"min({wanted}, {last})")
            tests.append(f"{wanted} <= {last}")
        return Place(coordinates, " && ".join(tests), width, fast)

    buffers = {node: source.name("square") for node in square.loads}
    for node, name in buffers.items():  # The spare column spreads a column over the banks.
        source.line(f"__shared__ {c_type(node.dtype)} {name}[{square.along}][{square.down + 1}];")
    with source.unrolled("u", square.along * square.down // (THREADS * square.width)):
        place = locate(square.axis, 0, square.width)
        inner = within(square.axis, 0, square.width)
        for node, name in buffers.items():
            assert node.access is not None
            at = offset(source, node.access.strides, place)
            vector = source.let("x", read(source, node, place, at, names), "const auto")
            with source.unrolled("v", square.width):
                column = f"{inner[square.axis]} * {square.width} + v"
                source.line(f"{name}[{inner[0]}][{column}] = {vector}[v];")
    source.line("__syncthreads();")
    inner = within(0, square.axis, geometry.width)
    for node, name in buffers.items():
        names[node] = f"{name}[{inner[0]} * {geometry.width} + v][{inner[square.axis]}]"
    return lambda: locate(0, square.axis, geometry.width)


def accumulator_type(node: Expr) -> str:
    assert isinstance(node.detail, Statistic)
    return f"{node.detail.accumulator}<{', '.join(c_type(arg.dtype) for arg in node.args)}>"


class Groups:
    """A reduction, in as many passes over each group as its phases need.

    A group that fits in one tile for each lane is loaded once, and stays in registers. What is the
    same all through a group is computed once, between the passes.
    """

    def __init__(self, source: Source, geometry: Geometry) -> None:
        self._source, self._geometry = source, geometry
        loop, lanes, across = geometry.loop, geometry.lanes, geometry.across
        self._nodes = ex.walk(loop.roots)
        self._varying = ex.varying(self._nodes, loop.reduced)
        self._by_element = [s for s in loop.stores if loop.is_per_element(s)]
        self._by_group = [store for store in loop.stores if store not in self._by_element]
        self._names = _uniform_values(source, geometry, self._nodes)
        self._column = "v" if geometry.columns > 1 else "0"

        source.line(f"const int lane = thread / {across} % {lanes};")
        self._part, batch = "0", "block"
        if geometry.parts > 1:
            batch, self._part = source.digits("block", [geometry.batches, geometry.parts])
        seat = f"thread / {lanes * across} * {across} + thread % {across}"
        wanted = source.let("i", f"{batch} * {geometry.threads // lanes} + {seat}")
        last = source.size(geometry.groups - 1)
        source.line(f"const bool is_active = {wanted} <= {last};")
        source.line(f"const Index group = min({wanted}, {last});")
        digits = source.digits("group", [*map(geometry.count, geometry.kept)])
        self._group = dict(zip(geometry.kept, digits, strict=True))

        place = Place(self._group, "is_active && lane == 0", geometry.columns)
        shared = [n for n in self._nodes if n not in self._varying and n not in self._names]
        inputs = [node for node in shared if node.access]
        self._shared = [node for node in shared if not node.access]
        self._head = Tile(
            source, 1, place.width, lambda: place, inputs, self._by_group, self._names
        )
        for node, name in self._head.names.items():
            self._names[node] = name.replace("[u][v]", f"[0][{self._column}]")

    def whole(self) -> None:
        """Every pass, for a block that has its groups to itself."""
        final = passes(self._geometry.loop)
        resident = self._geometry.tiles == 1 and self._tile("lane", self._nodes, self._by_element)
        self._compute_shared(0)
        for phase in range(1, final + 1):
            accumulators = self._accumulators(phase)
            self._pass(accumulators, self._by_element if phase == final else [], resident or None)
            self._merge(accumulators)
            self._compute_shared(phase)
        self._head.compute(self._names, self._by_group, {})

    def partial(self, scratch: int, parts: int, is_merging: bool) -> None:
        """The only pass, over one part of each group, or else the merge of those parts."""
        source, geometry = self._source, self._geometry
        accumulators = self._accumulators(1)
        self._compute_shared(0)
        with source.scope("struct States"):
            for name, nodes in accumulators.items():
                source.line(f"{accumulator_type(nodes[0])} {name}[{geometry.columns}];")
        source.line(";")
        count = source.size(parts)
        states = source.let(
            "states", f"{source.pointer(scratch, 'States')} + group * {count}", "auto"
        )
        if is_merging:
            with source.scope(f"for (Index part = lane; part < {count}; part += {geometry.lanes})"):
                self._for_columns(f"{a}[v].merge({states}[part].{a}[v]);" for a in accumulators)
            self._merge(accumulators)
            self._compute_shared(1)
            self._head.compute(self._names, self._by_group, {})
        else:
            self._pass(accumulators, self._by_element, None)
            self._merge(accumulators)
            with source.scope("if (is_active && lane == 0)"):
                self._for_columns(f"{states}[{self._part}].{a}[v] = {a}[v];" for a in accumulators)

    def _for_columns(self, statements: Iterable[str]) -> None:
        for statement in statements:
            with self._source.unrolled("v", self._geometry.columns):
                self._source.line(statement)

    def _accumulators(self, phase: int) -> dict[str, list[Expr]]:
        """Declares those of one pass. Returns their names, each with the results that it gives."""
        alike: dict[tuple[str, tuple[Expr, ...]], list[Expr]] = {}
        for node in self._nodes:
            if node.op == ex.REDUCE and node.phase == phase:
                alike.setdefault((accumulator_type(node), node.args), []).append(node)
        accumulators = {self._source.name("a"): nodes for nodes in alike.values()}
        for name, nodes in accumulators.items():
            self._source.line(f"{accumulator_type(nodes[0])} {name}[{self._geometry.columns}];")
            for node in nodes:
                assert isinstance(node.detail, Statistic)
                self._names[node] = f"{name}[{self._column}].{node.detail.result}()"
        return accumulators

    def _merge(self, accumulators: Iterable[str]) -> None:
        geometry = self._geometry
        team = f"{geometry.threads}, {geometry.lanes}, {geometry.across}"
        self._for_columns(f"merge_lanes<{team}>({name}[v]);" for name in accumulators)

    def _compute_shared(self, phase: int) -> None:
        source, columns = self._source, self._geometry.columns
        nodes = [node for node in self._shared if node.phase == phase and node.op != ex.REDUCE]
        arrays = {node: source.name("g") for node in nodes}
        for node, name in arrays.items():
            source.line(f"{c_type(node.dtype)} {name}[{columns}];")
        if nodes:
            with source.unrolled("v", columns):
                known = dict(self._names)
                source.compute(nodes, known)
                for node, name in arrays.items():
                    source.line(f"{name}[v] = {known[node]};")
        self._names |= {node: f"{name}[{self._column}]" for node, name in arrays.items()}

    def _tile(self, first: str, nodes: Iterable[Expr], stores: Sequence[Store]) -> Tile:
        source, geometry = self._source, self._geometry
        axes = sorted(geometry.loop.reduced)

        def locate() -> Place:
            wanted = source.let("i", f"{first} + u * {geometry.lanes}")
            last = source.size(geometry.length - 1)
            digits = source.digits(f"min({wanted}, {last})", [*map(geometry.count, axes)])
            coordinates = self._group | dict(zip(axes, digits, strict=True))
            return Place(coordinates, f"is_active && {wanted} <= {last}", geometry.width)

        inputs = [node for node in nodes if node.access and node in self._varying]
        return Tile(source, geometry.depth, geometry.width, locate, inputs, stores, self._names)

    def _pass(
        self, accumulators: dict[str, list[Expr]], stores: Sequence[Store], resident: Tile | None
    ) -> None:
        source, geometry = self._source, self._geometry
        lanes, depth, columns = geometry.lanes, geometry.depth, geometry.columns
        length = source.size(geometry.length)
        head = f"if (const Index first = lane; first < {length})"
        if resident is None:
            start, step = f"{self._part} * {lanes * depth} + lane", lanes * depth * geometry.parts
            source.line("#pragma unroll 1")
            head = f"for (Index first = {start}; first < {length}; first += {source.size(step)})"
        with source.scope(head):
            operands = [arg for nodes in accumulators.values() for arg in nodes[0].args]
            roots = [*operands, *(value for _, value in stores)]
            tile = resident or self._tile("first", ex.walk(roots, self._names.__contains__), stores)
            samples = dict.fromkeys(operands, "")
            for operand in samples:
                samples[operand] = source.name("t")
                kind = f"Sample<{c_type(operand.dtype)}, {depth}, {geometry.width // columns}>"
                source.line(f"{kind} {samples[operand]}[{columns}];")
            where = "[v].at[u][0]" if columns > 1 else "[0].at[u][v]"
            tile.compute(self._names, stores, {name + where: x for x, name in samples.items()})
            source.line(
                f"const int loads = min(({length} - first - 1) / {lanes} + 1, Index({depth}));"
            )
            self._for_columns(
                f"{name}[v].fold(loads, {', '.join(f'{samples[x]}[v]' for x in nodes[0].args)});"
                for name, nodes in accumulators.items()
            )
