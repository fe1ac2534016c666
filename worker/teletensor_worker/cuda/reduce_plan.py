"""Chooses the geometry of a reduction: which thread reads what. kernels/reduce.cu has the terms.

The dimensions are put in memory order and merged where they line up. If the fastest is reduced,
neighbouring threads share a group. If it is kept, they take neighbouring groups. Either way a warp
reads neighbouring addresses. Groups are then shared among more lanes, and at last among blocks,
until there are enough threads to keep the memory busy.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy.typing as npt

from teletensor_worker.cuda.divisor import divisor, struct

# As in reduce.cu.
THREADS = 256
MAX_DIMS = 32
DIM_FIELDS = 5
MAX_STATE_BYTES = 24

VECTOR_BYTES = 16
WARP = 32
TILE_BYTES = 64  # What a thread has in flight.
MAX_DEPTH = 16
MAX_WIDTH = 4  # Each of a load's groups has a state of its own in registers.
MERGE_DEPTH = 4
MIN_RAGGED_LOADS = 32  # A shorter line's loose ends cost more than its vector loads save.
SHORT_LINE_BYTES = 128
ACROSS_BYTES = 512
MAX_ACROSS = 128
MIN_LANES = 1
RESIDENT_BLOCKS = 4  # On one multiprocessor, as the kernel's launch bounds promise.
LANE_WAVES = 4
PART_WAVES = 1
GRID_WAVES = 8
MIN_TILES = 2  # For each thread of a part, to pay for its merges.


class Dim(NamedTuple):
    size: int
    stride: int  # In elements of the input.
    weight: int  # What a step adds to the index: among results if kept, in the group if reduced.

    @property
    def step(self) -> tuple[int, int]:
        return self.stride, self.weight

    def in_loads_of(self, count: int) -> "Dim":
        return Dim(self.size // count, self.stride * count, self.weight * count)


class Access(NamedTuple):
    """The shape of a tile, which is compiled into the kernel."""

    run: int
    width: int
    depth: int


class Accesses(NamedTuple):
    scalar: Access
    along: Access
    across: Access


MERGE_ACCESS = Access(1, 1, MERGE_DEPTH)


def accesses(itemsize: int) -> Accesses:
    """Every shape of tile that a first pass may use."""

    def access(run: int, width: int) -> Access:
        return Access(run, width, min(MAX_DEPTH, TILE_BYTES // (run * width * itemsize)))

    count = VECTOR_BYTES // itemsize
    return Accesses(access(1, 1), access(count, 1), access(1, min(count, MAX_WIDTH)))


@dataclass(frozen=True)
class Pass:
    """One launch. Dimensions are listed fastest first."""

    access: Access
    groups: tuple[Dim, ...]  # The first is counted in loads of `access.width`.
    line: Dim
    lines: tuple[Dim, ...]
    line_loads: int
    line_tiles: int
    lines_first: bool
    across: int
    lanes: int
    parts: int

    @property
    def teams(self) -> int:
        return THREADS // (self.across * self.lanes)

    @property
    def batches(self) -> int:
        return _ceil_div(_count(self.groups), self.teams * self.across)

    @property
    def results(self) -> int:
        return _count(self.groups) * self.access.width

    @property
    def scratch_bytes(self) -> int:
        return self.parts * self.results * MAX_STATE_BYTES if self.parts > 1 else 0

    def blocks(self, multiprocessors: int) -> int:
        return min(self.batches * self.parts, multiprocessors * RESIDENT_BLOCKS * GRID_WAVES)


def plan(
    shape: Sequence[int],
    strides: Sequence[int],
    dims: Sequence[int],
    *,
    itemsize: int,
    address: int,
    indexed: bool,
    multiprocessors: int,
) -> tuple[Pass, ...]:
    """No pass if there is no result, else one, and a second if the first leaves several parts.

    `strides` are in elements. `indexed` says whether the op needs to know where an element lies.
    """
    kept = _simplify([(shape[d], strides[d]) for d in range(len(shape)) if d not in dims], True)
    reduced = _simplify([(shape[d], strides[d]) for d in dims], indexed)
    if _count(kept) == 0:
        return ()
    access, loads = _choose_access(kept, reduced, itemsize, address)
    first = _share(kept, reduced, access, loads, itemsize, multiprocessors, may_split=True)
    if first.parts == 1:
        return (first,)
    kept, reduced = [Dim(first.results, 1, 1)], [Dim(first.parts, first.results, 0)]
    if first.results == 1:
        kept = []
    return first, _share(
        kept, reduced, MERGE_ACCESS, None, MAX_STATE_BYTES, multiprocessors, may_split=False
    )


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _count(dims: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def _pace(dim: Dim) -> float:
    """Orders dimensions by memory. An expanded one reads nothing new, so it goes last."""
    return abs(dim.stride) or math.inf


def _simplify(sizes_and_strides: list[tuple[int, int]], weighted: bool) -> list[Dim]:
    """Drops dimensions of size 1, sorts the rest fastest first and merges those that line up."""
    dims, weight = [], int(weighted)
    for size, stride in reversed(sizes_and_strides):
        if size == 0:
            return [Dim(0, 0, 0)]
        if size > 1:
            dims.append(Dim(size, stride, weight))
        weight *= size
    merged: list[Dim] = []
    for dim in sorted(dims, key=_pace):
        if merged and dim.step == merged[-1].in_loads_of(merged[-1].size).step:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * dim.size)
        else:
            merged.append(dim)
    return merged


def _is_fastest(dims: list[Dim], others: list[Dim]) -> bool:
    return bool(dims) and (not others or _pace(dims[0]) < _pace(others[0]))


def _choose_access(
    kept: list[Dim], reduced: list[Dim], itemsize: int, address: int
) -> tuple[Access, int | None]:
    """The widest loads that the layout allows and, if they run along a line, how many it holds."""
    scalar, along, across = accesses(itemsize)

    def aligned(count: int, others: list[Dim]) -> bool:
        return address % (count * itemsize) == 0 and all(d.stride % count == 0 for d in others)

    if reduced and reduced[0].stride == 1:
        size = reduced[0].size
        starts_aligned = aligned(along.run, kept + reduced[1:])
        loads = (size if starts_aligned else size - (along.run - 1)) // along.run
        # Tiles are cut from one line, so many short lines are better read across, one by one.
        enough = 1 if len(reduced) == 1 else along.depth
        if loads >= (enough if loads * along.run == size else MIN_RAGGED_LOADS):
            return along, loads
    elif kept and kept[0].stride == kept[0].weight == 1:
        whole = kept[0].size % across.width == 0
        return across if whole and aligned(across.width, kept[1:] + reduced) else scalar, None
    return scalar, None


def _share(
    kept: list[Dim],
    reduced: list[Dim],
    access: Access,
    loads: int | None,
    itemsize: int,
    multiprocessors: int,
    *,
    may_split: bool,
) -> Pass:
    """Cuts the groups into tiles, and shares those among lanes and parts."""
    by_rows = _is_fastest(reduced, kept)
    if access.width > 1:
        kept = [kept[0].in_loads_of(access.width), *kept[1:]]
    lines = reduced.copy() or [Dim(1, 0, 0)]
    fastest = lines[0]
    lines_first = False
    if loads is None:
        if fastest.size < access.depth * (WARP if by_rows else 1):
            lines_first = max(dim.size for dim in lines) > fastest.size
        line = max(lines, key=lambda dim: dim.size) if lines_first else fastest
        loads = line.size
    else:
        line = fastest
    lines.remove(line)
    line_tiles = _ceil_div(loads, access.depth)
    groups, tiles = _count(kept), line_tiles * _count(lines)
    wave = multiprocessors * RESIDENT_BLOCKS

    # The fewest threads that read whole cache lines together.
    if by_rows:
        across = 1
        lanes = min(WARP, _power_of_two(fastest.size if lines_first else line_tiles))
        lanes = max(lanes, min(MIN_LANES, _power_of_two(loads + 1) // 2))
    else:
        columns = kept[0].size if kept else 1
        across = min(MAX_ACROSS, _power_of_two(ACROSS_BYTES // (access.width * itemsize)))
        if not may_split:
            across = 4
        if columns <= min(2 * across, MAX_ACROSS):
            across = columns
        lanes = max(1, min(_power_of_two(WARP // across), tiles)) if across == columns else 1

    # More lanes, while threads are short. Short lines use their cache lines up only together with
    # their neighbours in other groups, so those must stay in the same block.
    short = by_rows and fastest.size * itemsize < SHORT_LINE_BYTES and may_split
    while across * lanes * 2 <= THREADS and lanes < tiles:
        if groups * lanes >= THREADS * (1 if short else wave * LANE_WAVES):
            break
        if groups * lanes >= THREADS * wave and tiles < 2 * lanes * MIN_TILES:
            break
        lanes *= 2
    if lanes > 1:
        lanes = THREADS // (THREADS // (across * lanes) * across)  # Leave few threads spare.

    if not lines:  # Give every lane as many tiles, and start each on the same alignment.
        line_tiles = min(loads, _ceil_div(line_tiles, lanes) * lanes)
    batches = _ceil_div(groups, THREADS // (across * lanes) * across)
    parts = max(1, min(wave * PART_WAVES // batches, tiles // (lanes * MIN_TILES)))
    if not may_split or batches * 2 > wave:
        parts = 1
    return Pass(
        access,
        tuple(kept),
        line,
        tuple(lines),
        loads,
        line_tiles,
        lines_first,
        across,
        lanes,
        parts,
    )


def pack(launch: Pass) -> npt.NDArray[Any]:
    """The kernel's `Plan` argument."""
    table: list[tuple[int, ...]] = []

    def divide_by(value: int) -> tuple[int, ...]:
        return divisor(max(value, 1), 64)  # A count of zero is never divided by.

    def space(dims: tuple[Dim, ...]) -> tuple[int, ...]:
        begin = len(table)
        table.extend((*divide_by(dim.size), *dim.step) for dim in dims[:-1])
        return _count(dims), begin, len(table), *(dims[-1].step if dims else (0, 0))

    loads, long_tiles = divmod(launch.line_loads, max(launch.line_tiles, 1))
    body = launch.line_loads * launch.access.run
    edges, lines = launch.line.size - body, _count(launch.lines)
    fields = [
        *space(launch.groups),
        *space(launch.lines),
        *launch.line.step,
        *(step * launch.line_tiles * launch.access.run for step in launch.line.step),
        *(lines * launch.line_tiles, long_tiles, loads, launch.lines_first),
        *divide_by(lines if launch.lines_first else launch.line_tiles),
        *(body, lines * edges, *divide_by(edges)),
        *(launch.teams, launch.lanes, launch.across, launch.parts, *divide_by(launch.batches)),
    ]
    length = len(fields) + MAX_DIMS * DIM_FIELDS
    return struct([*fields, *itertools.chain(*table)], 64, length)
