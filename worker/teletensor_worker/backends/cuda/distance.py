"""Launches `distance.cu`, whose first lines name the three ways."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import shape_of, tile_shape, tiles
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.kernel import ADDRESS, Kernel, Late, Launch, c_type
from teletensor_worker.backends.cuda.space import Axis, ceil_div

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

# As in distance.cu.
THREADS = 256
SIDE = 64

TILE_USE = 8  # Tiles pay if one pair in so many exists,
WARP_WIDTH = 64  # and otherwise a pair gets a warp if it has so many coordinates.
LEAST_FLOAT_POWER = 0.25  # The root of a lesser power magnifies float's errors too much.
GREATEST_POWER = 1e30  # A float holds it, and no greater one gives other distances.
DOT_WIDTH, DOT_POINTS, DOT_WORK = 24, 48, 1 << 19  # With less, factors cost more than they save.
DOT_RUN = 2048  # Tensor cores truncate, so a sum's error grows with its length. This caps it.
MENDING_BLOCKS = 3  # On each multiprocessor. They mostly find nothing to do.
SCRATCH_BYTES = 60 << 20  # A third for each side's factors, and one for the products.
AMPLE_SCRATCH_BYTES = 960 << 20  # Where there is room, so that few launches do.

_NORMS = {0: "COUNT", 1: "MANHATTAN", 2: "EUCLIDEAN", math.inf: "GREATEST"}

Distances: TypeAlias = Callable[[int, int, int], None]  # Of the result's, a's and b's addresses.


class _Problem(NamedTuple):
    dtype: DType
    axes: tuple[Axis, ...]  # The batch's, then a's points and b's. The operands are out, a and b.
    coordinates: Axis
    p: float

    @property
    def working(self) -> DType:
        return dtypes.float64 if 0 < self.p < LEAST_FLOAT_POWER else dtypes.widen_half(self.dtype)

    @property
    def norm(self) -> str:
        return _NORMS.get(self.p, "POWER")

    @property
    def types(self) -> str:
        return f"{c_type(self.working)}, {c_type(self.dtype)}"

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def tiles(self) -> int:
        *batch, m, n = self.shape
        return math.prod(batch) * ceil_div(m, SIDE) * ceil_div(n, SIDE)

    @property
    def holds_dots(self) -> bool:
        """Whether the products can go straight into the result, in whole vectors."""
        return self.working == self.dtype and self.axes[-2].strides[0] % 4 == 0

    def argument(self) -> np.void:
        (m, (pitch, a_down, _)), (n, (_, _, b_down)) = self.axes[-2:]
        width, (_, a_across, b_across) = self.coordinates
        fields = m, n, width, pitch, a_down, a_across, b_down, b_across, min(self.p, GREATEST_POWER)
        return np.void(struct.pack("8qd", *fields))


def prepare(
    gpu: Gpu, out: Layout, a: Layout, b: Layout, p: float, budget: int = SCRATCH_BYTES
) -> Distances:
    """All have one dtype, `out` is contiguous, and nothing is empty."""
    *of_a, a_down, a_across = space.broadcast_strides(a, len(out.shape))
    *of_b, b_down, b_across = space.broadcast_strides(b, len(out.shape))
    axes = space.axes_of(out.shape, out.strides, (*of_a, a_down, 0), (*of_b, 0, b_down))
    problem = _Problem(out.dtype, tuple(axes), Axis(a.shape[-1], (0, a_across, b_across)), p)
    width, pairs = a.shape[-1], math.prod(out.shape)
    pays = min(out.shape[-2:]) >= DOT_POINTS and width >= DOT_WIDTH and pairs * width >= DOT_WORK
    if p == 2 and pays and 3 * SIDE * 8 * width <= budget:
        return _by_dots(gpu, problem, budget // 3)
    if pairs * TILE_USE >= problem.tiles * SIDE**2:
        return _by_tiles(gpu, problem, problem.tiles, None)
    team, items = 32 if width >= WARP_WIDTH else 1, space.pack(axes, 3)
    kernel = Kernel(
        "distance.cu", f"by_pairs<{team}, {problem.norm}, {problem.types}, {items.type}>"
    )
    blocks = ceil_div(pairs * team, THREADS)
    return gpu.prepare(kernel, blocks, THREADS, *[ADDRESS] * 3, items.argument, problem.argument())


def _by_tiles(gpu: Gpu, problem: _Problem, blocks: int, wanted: Late | None) -> Launch:
    batch = space.pack(problem.axes[:-2], 3)
    kernel = Kernel("distance.cu", f"by_tiles<{problem.norm}, {problem.types}, {batch.type}>")
    arguments = (*[ADDRESS] * 3, wanted, batch.argument, problem.argument())
    return gpu.prepare(kernel, blocks, THREADS, *arguments)


def _factors(dtype: DType) -> tuple[int, DType]:
    """How many terms each coordinate becomes, and their dtype."""
    return 3 if dtype == dtypes.float32 else 1, dtype if dtype == dtypes.float64 else dtypes.float16


def _by_dots(gpu: Gpu, problem: _Problem, budget: int) -> Distances:
    """Cuts the pairs into pieces whose factors fit the budget."""
    (terms, factor), width = _factors(problem.dtype), problem.dtype.itemsize
    *batch, m, n = problem.shape
    points = budget // (terms * factor.itemsize * (problem.coordinates.size + 8) + 16)
    pairs = points**2 if problem.holds_dots else budget // problem.working.itemsize
    across = _even(n, min(points, pairs // min(m, points, math.isqrt(pairs))))
    down = _even(m, min(points, pairs // across))
    count = min(points // max(down, across), pairs // (down * across))
    tile = (*tile_shape(batch, count if (down, across) == (m, n) else 1), down, across)

    @functools.cache
    def prepare_piece(shape: Shape) -> Distances:
        return _piece_by_dots(gpu, problem._replace(axes=tuple(space.cut(problem.axes, shape))))

    pieces = [
        (prepare_piece(shape_of(block)), space.corner(block, problem.axes, 3))
        for block in tiles(problem.shape, tile)
    ]

    def distances(out: int, a: int, b: int) -> None:
        for piece, (in_out, in_a, in_b) in pieces:
            piece(out + in_out * width, a + in_a * width, b + in_b * width)

    return distances


def _even(size: int, most: int) -> int:
    """The length of as few and as equal pieces as there can be, in whole tiles."""
    count = ceil_div(size, max(most // SIDE, 1) * SIDE)
    return min(ceil_div(size, count * SIDE) * SIDE, size)


def _piece_by_dots(gpu: Gpu, problem: _Problem) -> Distances:
    from teletensor_worker.backends.cuda.product import prepare_product

    terms, factor = _factors(problem.dtype)
    working, width, in_place = problem.working, problem.coordinates.size, problem.holds_dots
    batch, argument = space.pack(problem.axes[:-2], 3), problem.argument()
    (m, n), count, padded = problem.shape[-2:], batch.items, ceil_div(width, 8) * 8
    types, length = f"{problem.types}, {batch.type}", terms * padded
    columns = ceil_div(n, 4) * 4  # The products of any that are added are never read.
    pitch = problem.axes[-2].strides[0] if in_place else columns

    sizes = [(count * points + 3) * length * factor.itemsize for points in (m, n)]
    sizes += [count * each * working.itemsize for each in (2 * m, 2 * n, width)]
    sizes.append(0 if in_place else count * m * pitch * working.itemsize)
    sizes.append(problem.tiles)
    starts = np.cumsum([0, *(ceil_div(size, 256) * 256 for size in sizes)]).tolist()

    def launch(entry: str, threads: int, addresses: int, *args: np.generic) -> Launch:
        late, blocks = [ADDRESS] * addresses, ceil_div(threads, THREADS)
        kernel = Kernel("distance.cu", entry)
        return gpu.prepare(kernel, blocks, THREADS, *late, batch.argument, argument, *args)

    find_origin = launch(f"find_origin<{types}>", count * width, 2)
    make = f"make_factors<{terms}, {c_type(factor)}, {types}>"
    make_a = launch(make, 32 * count * m, 4, np.int64(padded), np.False_)
    make_b = launch(make, 32 * count * n, 4, np.int64(padded), np.True_)
    run = min(width, DOT_RUN) if terms == 3 else 0
    share = np.float64(1 / 16 + run / (run + 2 * DOT_RUN))
    finish = launch(f"from_dots<{types}>", problem.tiles * THREADS, 7, np.int64(pitch), share)
    mend = _by_tiles(
        gpu, problem, min(problem.tiles, MENDING_BLOCKS * gpu.multiprocessors), ADDRESS
    )

    dots = Layout(working, 0, (count, m, columns), (m * pitch, pitch, 1))
    cuts = [0, *range(2 * padded + DOT_RUN, length, DOT_RUN), length] if terms == 3 else [0, length]
    products = {}
    for first, last in itertools.pairwise(cuts):
        of_a = Layout(factor, 0, (count, m, last - first), (m * length, length, 1))
        of_b = Layout(factor, 0, (count, last - first, columns), (n * length, 1, length))
        products[first] = prepare_product(gpu, dots, of_a, of_b, [dots] * bool(first))

    def distances(out: int, a: int, b: int) -> None:
        scratch = gpu.empty(starts[-1], np.uint8)
        places = (gpu.address(scratch) + at for at in starts[:-1])
        of_a, of_b, on_a, on_b, origins, dots, given_up = places
        dots = out if in_place else dots
        find_origin(origins, b)
        make_a(of_a, on_a, origins, a)
        make_b(of_b, on_b, origins, b)
        for first, product in products.items():
            product(dots, of_a + 2 * first, of_b + 2 * first, *[dots] * bool(first))
        finish(out, a, b, dots, on_a, on_b, given_up)
        mend(out, a, b, given_up)

    return distances


def variants() -> Iterator[Kernel]:
    """Each norm and each dtype once."""
    batch, kinds = "Space<i32, 1, 3>", ["float, float", "float, bf16", "double, double"]
    entries = [f"by_tiles<{norm}, float, f16, {batch}>" for norm in (*_NORMS.values(), "POWER")]
    entries += [f"by_pairs<{team}, POWER, double, bf16, Space<i64, 3, 3>>" for team in (1, 32)]
    for types, factors in zip(kinds, ["3, f16", "1, f16", "1, double"], strict=True):
        entries += [f"{name}<{types}, {batch}>" for name in ("find_origin", "from_dots")]
        entries.append(f"make_factors<{factors}, {types}, {batch}>")
    return (Kernel("distance.cu", entry) for entry in entries)
