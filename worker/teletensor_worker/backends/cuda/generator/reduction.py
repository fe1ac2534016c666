"""Writes the body of a kernel that reduces, in as many passes over each group as it needs.

A group that fits in one tile for each lane is loaded once, and stays in registers. What is the same
all through a group is computed once, between the passes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.geometry import Geometry, passes
from teletensor_worker.backends.cuda.generator.source import Source
from teletensor_worker.backends.cuda.generator.tiles import Place, Tile, offset, uniform_values
from teletensor_worker.backends.cuda.kernel import c_type
from teletensor_worker.backends.expression import Expr, Statistic, Store

# By name, each with the nodes that are its results.
Accumulators: TypeAlias = dict[str, list[Expr]]


def blocks(geometry: Geometry) -> int:
    return geometry.loop.shares or geometry.batches * geometry.parts


def write(source: Source, geometry: Geometry) -> None:
    """For blocks that have their groups to themselves."""
    loop = geometry.loop
    subtotals = {source.name("sum"): store for store in loop.subtotals}
    if not subtotals:
        _Groups(source, geometry, "block").run({})
        return
    uses = {}
    for name, (_, subtotal) in subtotals.items():
        term, setting = subtotal.args
        scale, total = uniform_values(source, len(loop.shape), [setting])[setting], f"{name}[u][v]"
        source.line(f"float {name}[{geometry.depth}][{geometry.width}] = {{}};")
        uses[f"{total} = fmaf({{real}} ? {{value}} : 0, {scale}, {total});"] = term
    count, step = source.size(geometry.batches), source.size(loop.shares)
    source.line("#pragma unroll 1")
    with source.scope(f"for (Index batch = block; batch < {count}; batch += {step})"):
        _Groups(source, geometry, "batch").run(uses)
    _store_subtotals(source, geometry, subtotals)


def _store_subtotals(source: Source, geometry: Geometry, subtotals: Mapping[str, Store]) -> None:
    lanes, axes = geometry.lanes, sorted(geometry.loop.reduced)
    teams = f"{geometry.threads}, {lanes}"
    share = f"block * {source.size(geometry.length * geometry.width)}"
    with source.unrolled("u", geometry.depth):
        number = source.let("i", f"thread + u * {lanes}")
        digits = source.digits(number, [*map(geometry.count, axes)])
        is_real = f"thread < {lanes} && {number} < {source.size(geometry.length)}"
        place = Place(dict(zip(axes, digits, strict=True)), is_real, geometry.width)
        for name, (access, value) in subtotals.items():
            start = f"{share} + {offset(source, access.strides, place)}"
            target = f"{source.pointer(access.slot, value.dtype)}[{start} + v]"
            with source.unrolled("v", geometry.width):
                total = source.let("e", f"sum_teams<{teams}>({name}[u][v])", "float")
                source.line(f"if ({is_real}) {target} = {total};")


def write_part(source: Source, geometry: Geometry, scratch: int) -> None:
    """The only pass, over one part of each group."""
    batch, part = source.digits("block", [geometry.batches, geometry.parts])
    _Groups(source, geometry, batch, part).leave_states(scratch)


def write_merge(source: Source, geometry: Geometry, scratch: int, parts: int) -> None:
    _Groups(source, geometry, "block").merge_states(scratch, parts)


def _accumulator_type(node: Expr) -> str:
    assert isinstance(node.detail, Statistic)
    return f"{node.detail.accumulator}<{', '.join(c_type(arg.dtype) for arg in node.args)}>"


class _Groups:
    """Making one finds the thread's groups, and loads what is the same all through them."""

    def __init__(self, source: Source, geometry: Geometry, batch: str, part: str = "0") -> None:
        self._source, self._geometry, self._part = source, geometry, part
        loop, lanes, across = geometry.loop, geometry.lanes, geometry.across
        self._nodes = ex.walk(loop.roots)
        self._varying = ex.varying(self._nodes, loop.reduced)
        stores = [store for store in loop.stores if store not in loop.subtotals]
        self._by_element = [store for store in stores if loop.is_per_element(store)]
        self._by_group = [store for store in stores if not loop.is_per_element(store)]
        self._names = uniform_values(source, len(loop.shape), self._nodes)
        self._length = source.size(geometry.length)
        self._column = "v" if geometry.columns > 1 else "0"

        source.line(f"const int lane = thread / {across} % {lanes};")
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
        self._own = Tile(source, 1, place.width, lambda: place, inputs, self._by_group, self._names)
        for node, name in self._own.names.items():
            self._names[node] = name.replace("[u][v]", f"[0][{self._column}]")
        if lead := geometry.lead:
            start = (
                f"{source.size(lead.offset + lead.skew)} + {offset(source, lead.strides, place)}"
            )
            source.line(f"const Index head = -({start}) & {geometry.width - 1};")

    def run(self, last_uses: Mapping[str, Expr]) -> None:
        final = passes(self._geometry.loop)
        resident = self._tile("lane", self._nodes) if self._geometry.tiles == 1 else None
        ends = self._ends()
        self._compute_shared(0)
        for phase in range(1, final + 1):
            accumulators = self._accumulators(phase)
            stores, uses = (self._by_element, last_uses) if phase == final else ([], {})
            self._pass(accumulators, stores, uses, resident, ends)
            self._merge(accumulators, for_all=phase < final)
            if phase < final:
                self._compute_shared(phase)
        self._store_groups(final)

    def leave_states(self, scratch: int) -> None:
        accumulators = self._accumulators(1)
        states = f"{self._states(accumulators, scratch, self._geometry.parts)}[{self._part}]"
        self._compute_shared(0)
        self._pass(accumulators, self._by_element, {}, None, self._ends())
        self._merge(accumulators)
        with self._source.scope("if (is_active && lane == 0)"):
            self._for_columns(f"{states}.{name}[v] = {name}[v];" for name in accumulators)

    def merge_states(self, scratch: int, parts: int) -> None:
        source, accumulators = self._source, self._accumulators(1)
        states, count = self._states(accumulators, scratch, parts), source.size(parts)
        with source.scope(
            f"for (Index part = lane; part < {count}; part += {self._geometry.lanes})"
        ):
            self._for_columns(f"{a}[v].merge({states}[part].{a}[v]);" for a in accumulators)
        self._merge(accumulators)
        self._compute_shared(0)
        self._store_groups(1)

    def _store_groups(self, phase: int) -> None:
        """The other lanes skip the last steps, which are often in float64."""
        with self._source.scope("if (lane == 0)"):
            self._compute_shared(phase)
            self._own.compute(self._names, self._by_group, {})

    def _states(self, accumulators: Accumulators, scratch: int, parts: int) -> str:
        """Where the parts of the thread's groups leave their accumulators."""
        source = self._source
        source.line(
            f"struct States {{ {' '.join(map(self._declaration, accumulators.items()))} }};"
        )
        first = f"{source.pointer(scratch, 'States')} + group * {source.size(parts)}"
        return source.let("states", first, "auto")

    def _declaration(self, accumulator: tuple[str, list[Expr]]) -> str:
        name, nodes = accumulator
        return f"{_accumulator_type(nodes[0])} {name}[{self._geometry.columns}];"

    def _for_columns(self, statements: Iterable[str]) -> None:
        for statement in statements:
            with self._source.unrolled("v", self._geometry.columns):
                self._source.line(statement)

    def _accumulators(self, phase: int) -> Accumulators:
        alike: dict[tuple[str, tuple[Expr, ...]], list[Expr]] = {}
        for node in self._nodes:
            if node.op == ex.REDUCE and node.phase == phase:
                alike.setdefault((_accumulator_type(node), node.args), []).append(node)
        accumulators = {self._source.name("a"): nodes for nodes in alike.values()}
        for name, nodes in accumulators.items():
            self._source.line(self._declaration((name, nodes)))
            for node in nodes:
                assert isinstance(node.detail, Statistic)
                self._names[node] = f"{name}[{self._column}].{node.detail.result}()"
        return accumulators

    def _merge(self, accumulators: Accumulators, for_all: bool = False) -> None:
        geometry = self._geometry
        team = f"{geometry.threads}, {geometry.lanes}, {geometry.across}, {str(for_all).lower()}"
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

    def _inputs(self, nodes: Iterable[Expr]) -> list[Expr]:
        return [node for node in nodes if node.access and node in self._varying]

    def _tile(self, first: str, nodes: Iterable[Expr]) -> Tile:
        source, geometry = self._source, self._geometry
        axes, width = sorted(geometry.loop.reduced), geometry.width

        def locate() -> Place:
            wanted = source.let("i", f"{first} + u * {geometry.lanes}")
            last = f"{self._length} - 1"
            digits = source.digits(f"min({wanted}, {last})", [*map(geometry.count, axes)])
            coordinates = self._group | dict(zip(axes, digits, strict=True))
            place = Place(coordinates, f"is_active && {wanted} <= {last}", width)
            return place._replace(head="head", lead=geometry.lead) if geometry.lead else place

        inputs = self._inputs(nodes)
        return Tile(source, geometry.depth, width, locate, inputs, self._by_element, self._names)

    def _ends(self) -> Tile | None:
        """The elements before and after a row's aligned vectors. The first lanes take one each."""
        source, geometry = self._source, self._geometry
        if not geometry.lead:
            return None
        body = geometry.length * geometry.width
        count = source.size(geometry.loop.shape[0] - body)
        source.line(f"const bool has_end = {self._part} == 0 && lane < {count};")
        at = source.let("i", f"!has_end ? 0 : lane < head ? lane : lane + {source.size(body)}")
        place = Place(self._group | {0: at}, "is_active", 1)
        inputs = self._inputs(self._nodes)
        return Tile(source, 1, 1, lambda: place, inputs, self._by_element, self._names)

    def _pass(
        self,
        accumulators: Accumulators,
        stores: Sequence[Store],
        uses: Mapping[str, Expr],
        resident: Tile | None,
        ends: Tile | None,
    ) -> None:
        source, geometry = self._source, self._geometry
        lanes, depth, length = geometry.lanes, geometry.depth, self._length
        head, first = "", "lane"  # With no branch round it, a pass reuses what the last computed.
        if resident is None:
            start, step = f"{self._part} * {lanes * depth} + lane", lanes * depth * geometry.parts
            source.line("#pragma unroll 1")
            first = "first"
            head = f"for (Index first = {start}; first < {length}; first += {source.size(step)})"
        with source.scope(head):
            roots = [
                *(n for nodes in accumulators.values() for n in nodes[0].args),
                *(s.value for s in stores),
            ]
            tile = resident or self._tile("first", ex.walk(roots, self._names.__contains__))
            loads = f"loads_below<{lanes}, {depth}>({length} - {first})"
            self._fold(tile, loads, accumulators, stores, uses)
        if ends:
            with source.scope("if (has_end)"):
                self._fold(ends, "1", accumulators, stores, uses)

    def _fold(
        self,
        tile: Tile,
        loads: str,
        accumulators: Accumulators,
        stores: Sequence[Store],
        uses: Mapping[str, Expr],
    ) -> None:
        source, columns = self._source, self._geometry.columns
        operands = dict.fromkeys(arg for nodes in accumulators.values() for arg in nodes[0].args)
        samples = {operand: source.name("t") for operand in operands}
        for operand, name in samples.items():
            kind = f"Sample<{c_type(operand.dtype)}, {tile.depth}, {tile.width // columns}>"
            source.line(f"{kind} {name}[{columns}];")
        where = "[v].at[u][0]" if columns > 1 else "[0].at[u][v]"
        fills = {f"{name}{where} = {{value}};": operand for operand, name in samples.items()}
        tile.compute(self._names, stores, {**fills, **uses})
        self._for_columns(
            f"{name}[v].fold({loads}, {', '.join(f'{samples[x]}[v]' for x in nodes[0].args)});"
            for name, nodes in accumulators.items()
        )
