"""Chooses the geometry of a reduction: which thread reads what. kernels/reduce.cu has the terms.

The dimensions are put in memory order and merged where they line up. If the fastest is reduced,
neighbouring threads share a group. If it is kept, they take neighbouring groups. Either way a warp
reads neighbouring addresses. How many lanes and blocks then share a group is left to a small cost
model. Its constants were tuned on an H100.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from teletensor_worker.backends.cuda.divisor import divisor, struct

# As in reduce.cu.
THREADS = 256
MAX_DIMS = 32
DIM_FIELDS = 5
MAX_STATE_BYTES = 24

WARP = 32
VECTOR_BYTES = 16
CACHE_LINE_BYTES = 128

# Tiles.
TILE_BYTES = 64  # What a thread has in flight.
MAX_DEPTH = 16
MAX_WIDTH = 4  # Each of a load's groups has a state of its own in registers.
MIN_RAGGED = 96  # A shorter line's loose ends cost more than its vector loads save.
MAX_SHORT = 16  # Groups up to this size go to `reduce_short` if no vector load suits them,
MAX_SHORT_ALIGNED = 8  # and up to this size even if one does.

# Threads.
ACROSS_BYTES = 512  # What a block reads in one piece when its threads take neighbouring groups.
MAX_ACROSS = 128
MERGE_ACROSS = 4  # Few, since a second pass is all latency and needs lanes more.
MIN_VECTOR_LANES = 4  # Their loads are 64 bytes in one piece, which is what the memory fetches.
TILES_PER_LANE = 2  # In a row too short to give a whole warp that many.
BATCHES_PER_BLOCK = 4
GRID_WAVES = 8

# Estimated costs, in units of the time that a full card takes to read one tile per thread.
MERGE_COST = 1.5  # Finding a group, merging its lanes and storing the result.
SECOND_PASS_COST = 1.5
WAVE_LATENCY = 0.15  # The share of a wave's time that it takes however few blocks it has.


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
    spread: int = 1  # The groups that a thread reads with separate loads, in `reduce_short`.

    @property
    def resident_blocks(self) -> int:
        """On one multiprocessor, as the launch bounds promise."""
        return 3 if self.width > 1 else 4


class Accesses(NamedTuple):
    scalar: Access
    along: Access
    across: Access


MERGE_ACCESS = Access(1, 1, 4)
SHORT_ACCESS = Access(1, 1, 4, spread=4)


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
    line: Dim  # The reduced dimension that tiles are cut from.
    lines: tuple[Dim, ...]  # The other reduced dimensions.
    line_loads: int
    line_tiles: int
    lines_first: bool
    by_rows: bool  # Whether the fastest dimension of all is a reduced one.
    across: int = 1
    lanes: int = 1
    parts: int = 1

    @property
    def teams(self) -> int:
        return THREADS // (self.across * self.lanes)

    @property
    def batches(self) -> int:
        return _ceil_div(_count(self.groups), self.teams * self.across * self.access.spread)

    @property
    def results(self) -> int:
        return _count(self.groups) * self.access.width

    @property
    def scratch_bytes(self) -> int:
        return self.parts * self.results * MAX_STATE_BYTES if self.parts > 1 else 0

    def blocks(self, multiprocessors: int) -> int:
        """A block does a few batches to pay for its start, if that still leaves many waves."""
        items = self.batches * self.parts
        many = multiprocessors * self.access.resident_blocks * GRID_WAVES
        return min(items, max(many, items // BATCHES_PER_BLOCK))

    def cost(self, multiprocessors: int) -> float:
        """Sharing a group more widely costs merges, but fills the card or evens out its waves."""
        wave = multiprocessors * self.access.resident_blocks
        full, rest = divmod(self.batches * self.parts, wave)
        waves = full + (WAVE_LATENCY + (1 - WAVE_LATENCY) * rest / wave if rest else 0)
        tiles = self.line_loads * _count(self.lines) / self.access.depth
        tiles_each = max(1, tiles / (self.lanes * self.parts))
        return waves * (tiles_each + MERGE_COST) + SECOND_PASS_COST * (self.parts > 1)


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
    most = MAX_SHORT_ALIGNED if access.run > 1 else MAX_SHORT
    if access.width == 1 and len(reduced) <= 1 and _count(reduced) <= most:
        return (_cut(kept, reduced, SHORT_ACCESS, None),)

    def cheapest(options: Iterable[Pass]) -> Pass:
        return min(options, key=lambda option: option.cost(multiprocessors))

    across = min(MAX_ACROSS, ACROSS_BYTES // (access.width * itemsize))
    options = _lane_options(_cut(kept, reduced, access, loads), across, itemsize)
    first = cheapest(options + _part_options(options[-1], multiprocessors))
    if first.parts == 1:
        return (first,)
    kept = [Dim(first.results, 1, 1)] if first.results > 1 else []
    second = _cut(kept, [Dim(first.parts, first.results, 0)], MERGE_ACCESS, None)
    return first, cheapest(_lane_options(second, MERGE_ACROSS, MAX_STATE_BYTES))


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
        if loads >= enough and (loads * along.run == size or size >= MIN_RAGGED):
            return along, loads
    elif kept and kept[0].stride == kept[0].weight == 1:
        whole = kept[0].size % across.width == 0
        return across if whole and aligned(across.width, kept[1:] + reduced) else scalar, None
    return scalar, None


def _cut(kept: list[Dim], reduced: list[Dim], access: Access, loads: int | None) -> Pass:
    """Cuts the groups into tiles. The result gives each group to one thread."""
    lines = reduced.copy() or [Dim(1, 0, 0)]
    line = fastest = lines[0]
    by_rows = not kept or _pace(fastest) < _pace(kept[0])
    if loads is None:
        # If the fastest dimension cannot fill its threads' tiles, cut them from the longest.
        if fastest.size < access.depth * (WARP if by_rows else 1):
            line = max(lines, key=lambda dim: dim.size)
        loads = line.size
    lines.remove(line)
    if access.width > 1:
        kept = [kept[0].in_loads_of(access.width), *kept[1:]]
    tiles = _ceil_div(loads, access.depth)
    return Pass(access, tuple(kept), line, tuple(lines), loads, tiles, line != fastest, by_rows)


def _lane_options(alone: Pass, across: int, itemsize: int) -> list[Pass]:
    """Ways to share a group within a block, from the fewest lanes that read whole cache lines."""
    tiles = alone.line_tiles * _count(alone.lines)
    most = tiles
    if alone.by_rows:
        fastest = alone.lines[0] if alone.lines_first else alone.line
        if alone.lines_first:
            neighbours = fastest.size
        else:
            fewest = min(alone.line_tiles, MIN_VECTOR_LANES if alone.access.run > 1 else 2)
            neighbours = max(fewest, _ceil_div(alone.line_tiles, TILES_PER_LANE))
        across, lanes = 1, min(WARP, _power_of_two(neighbours))
        if fastest.size * itemsize < CACHE_LINE_BYTES:
            # The rest of each cache line belongs to other groups, which must stay in the block.
            most = min(most, _ceil_div(THREADS, _count(alone.groups)))
    elif alone.groups[0].size <= min(2 * across, MAX_ACROSS):
        across = alone.groups[0].size
        lanes = max(1, min(_power_of_two(WARP // across), tiles))
    else:
        lanes = 1

    options = [_with_lanes(alone, across, lanes)]
    while across * lanes * 2 <= THREADS and lanes < most:
        lanes *= 2
        options.append(_with_lanes(alone, across, lanes))
    return options


def _with_lanes(alone: Pass, across: int, lanes: int) -> Pass:
    if lanes > 1:  # Take on the threads that would be spare.
        teams = THREADS // (across * lanes)
        lanes = THREADS // (teams * across)
    tiles = alone.line_tiles
    if not alone.lines:  # Give every lane as many tiles, and every load the same alignment.
        tiles = min(alone.line_loads, _ceil_div(tiles, lanes) * lanes)
    return replace(alone, line_tiles=tiles, across=across, lanes=lanes)


def _part_options(whole: Pass, multiprocessors: int) -> list[Pass]:
    """Ways to share a group among blocks that come to a whole number of waves, or nearly."""
    wave = multiprocessors * whole.access.resident_blocks
    most = whole.line_tiles * _count(whole.lines) // whole.lanes
    counts = (min(most, waves * wave // whole.batches) for waves in (1, 2, 3, 4))
    return [replace(whole, parts=parts) for parts in counts if parts > 1]


def pack(launch: Pass) -> npt.NDArray[np.void]:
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
