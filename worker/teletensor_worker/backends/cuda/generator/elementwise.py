"""Writes the body of a kernel with no reduction: flat, or through squares of shared memory."""

import math
from collections.abc import Callable

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.geometry import (
    THREADS,
    Geometry,
    Square,
    ceil_div,
)
from teletensor_worker.backends.cuda.generator.source import Source
from teletensor_worker.backends.cuda.generator.tiles import (
    Place,
    Tile,
    offset,
    read,
    uniform_values,
)
from teletensor_worker.backends.cuda.kernel import c_type
from teletensor_worker.backends.expression import Expr


def blocks(geometry: Geometry) -> int:
    if geometry.square:
        return math.prod(_squares(geometry, geometry.square).values())
    return ceil_div(geometry.groups, THREADS * geometry.depth)


def write(source: Source, geometry: Geometry) -> None:
    loop, depth, width = geometry.loop, geometry.depth, geometry.width
    nodes = ex.walk(loop.roots)
    names = uniform_values(source, len(loop.shape), nodes)

    def flat() -> Place:
        number = source.let("i", f"(block * {depth} + u) * {THREADS} + thread")
        last = source.size(geometry.groups - 1)
        digits = source.digits(f"min({number}, {last})", [*map(geometry.count, geometry.kept)])
        return Place(dict(enumerate(digits)), f"{number} <= {last}", width)

    locate = _stage(source, geometry, geometry.square, names) if geometry.square else flat
    inputs = [node for node in nodes if node.access and node not in names]
    tile = Tile(source, depth, width, locate, inputs, loop.stores, names)
    tile.compute(
        names,
        loop.stores,
        {f"(void){{value}};  // {at}": effect for at, effect in enumerate(loop.effects)},
    )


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
