"""Writes the body of a kernel with no reduction: flat, in bands, or through shared memory."""

import functools
import math
from collections.abc import Callable

from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.geometry import (
    THREADS,
    Geometry,
    Square,
    ceil_div,
    is_banded_by,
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
    if band := _band(geometry):
        return ceil_div(band * geometry.count(0), THREADS)
    return ceil_div(geometry.groups, THREADS * geometry.depth)


def write(source: Source, geometry: Geometry) -> None:
    loop = geometry.loop
    nodes = ex.walk(loop.roots)
    names = uniform_values(source, len(loop.shape), nodes)
    if geometry.square:
        locate = _through_square(source, geometry, geometry.square, names)
    elif band := _band(geometry):
        locate = _in_bands(source, geometry, band)
    else:
        locate = functools.partial(_flat, source, geometry)
    inputs = [node for node in nodes if node.access and node not in names]
    tile = Tile(source, geometry.depth, geometry.width, locate, inputs, loop.stores, names)
    effects = {f"(void){{value}};  // {at}": effect for at, effect in enumerate(loop.effects)}
    tile.compute(names, loop.stores, effects)


def _flat(source: Source, geometry: Geometry) -> Place:
    number = source.let("i", f"(block * {geometry.depth} + u) * {THREADS} + thread")
    last = source.size(geometry.groups - 1)
    digits = source.digits(f"min({number}, {last})", [*map(geometry.count, geometry.kept)])
    return Place(dict(enumerate(digits)), f"{number} <= {last}", geometry.width)


def _band(geometry: Geometry) -> int:
    """How many runs lie between a thread's vectors, or 0 if that does not matter."""
    loop = geometry.loop
    accesses = (node.access for node in ex.walk(loop.roots) if node.access)
    if geometry.depth == 1 or not any(is_banded_by(loop, access) for access in accesses):
        return 0
    return ceil_div(loop.size // loop.shape[0], geometry.depth)


def _in_bands(source: Source, geometry: Geometry, band: int) -> Callable[[], Place]:
    outer, step = geometry.loop.shape[1:], source.size(band)
    along, first = source.digits(f"block * {THREADS} + thread", [geometry.count(0), band])

    def locate() -> Place:
        run, last = source.let("i", f"{first} + u * {step}"), source.size(math.prod(outer) - 1)
        digits = source.digits(f"min({run}, {last})", outer)
        is_real = f"{first} < {step} && {run} <= {last}"
        return Place(dict(enumerate([along, *digits])), is_real, geometry.width)

    return locate


def _squares(geometry: Geometry, square: Square) -> dict[int, int]:
    """How many there are along each dimension."""
    sides = {0: square.along, square.axis: square.down}
    return {at: ceil_div(size, sides.get(at, 1)) for at, size in enumerate(geometry.loop.shape)}


def _through_square(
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
