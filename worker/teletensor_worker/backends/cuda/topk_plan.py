"""Chooses the launches of a topk from shapes alone. `topk.py` carries the plan out.

A topk is a selection, which leaves the k winners of each slice in the order of their indices,
then a stable sort of those. Where k is a small share of the slice, the selection first prunes it
to its k best chunks, which is the same selection again, on one key per chunk. For a small k and
few slices, one kernel makes a shortlist in place of both selections and the sort.
"""

import functools
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

# Fixed by the kernels.
MAX_DIMS = 31
RUN = 8
MAX_THREADS = 1024
THREADS = 256
SECTOR_BYTES = 32
PRUNE_SPAN_BYTES = 2048
TOURNAMENT_ITEMS = 16
TOURNAMENT_THREADS = 128
SORT_ITEMS = 8
SORT_DIGITS = 256
SWEEP_THREADS = 512
SHORTLIST_ITEMS = 8
SHORTLIST_GROUPS = 256

# Where one method gives way to another, as measured on an H100.
WIDE_LENGTH = 2**31  # Longer slices need 64-bit indices.
TOURNAMENT_LENGTH = 32 * TOURNAMENT_ITEMS
TOURNAMENT_WORK = 2**14  # The most for k times the length, which its cost grows with.
TOURNAMENT_ROUNDS = 32  # More, one after another, pay only if slices are plenty.
TOURNAMENT_SLICES = 2048
COUNTING_LENGTH = 48  # A sort by counting takes the square of the length,
COUNTING_ELEMENTS = 2**16  # but with so few in all, it is only the latency that shows.
PRUNE_CHUNKS = 4  # The fewest chunks for each winner that make pruning pay.
PRUNE_ROW_LENGTH = 2048  # Up to here, one selection costs less than two.
PRUNE_ELEMENTS = 2**22  # With fewer, a launch costs more than pruning one tile saves.
BLOCK_LENGTH = 2**15  # Longer slices are shared between blocks, unless there are plenty.
MERGE_SEARCHES = 2**20  # So few cost less than the launches of a radix sort across the grid.
COPY_SPARE_BYTES = 32 * 2**20  # A copy may take this much beyond a quarter of the input.


def pack(layout: str, *fields: int) -> npt.NDArray[np.void]:
    """A struct to pass by value. CuPy would take 7 µs a launch to read a dtype with fields."""
    packed = struct.pack(layout, *fields)
    return np.array([packed], f"V{len(packed)}")


class Device(NamedTuple):
    multiprocessors: int
    max_shared_bytes: int


@dataclass(frozen=True)
class Layout:
    """Where the slices of one operand lie, in elements."""

    length: int
    step: int
    dims: tuple[tuple[int, int], ...]  # (size, stride) of the other dimensions, fastest first

    @functools.cached_property
    def slices(self) -> int:
        return math.prod(size for size, _ in self.dims)

    @property
    def side_by_side(self) -> bool:
        """Whether the next slice is nearer in memory than the next element."""
        return 0 < abs(self.dims[0][1]) < abs(self.step)

    @functools.cached_property
    def argument(self) -> npt.NDArray[np.void]:
        sizes, strides = zip(*self.dims, *[(1, 0)] * (MAX_DIMS - len(self.dims)), strict=True)
        fields = (self.slices, self.length, self.step, len(self.dims), *sizes, *strides)
        return pack(f"{len(fields)}q", *fields)


class Parts(NamedTuple):
    """How blocks share each slice."""

    number: int
    length: int


@dataclass(frozen=True)
class Pruning:
    chunk_shift: int
    chunks: "Selection"  # picks the best k, by the best key of each


@dataclass(frozen=True)
class Selection:
    source: Layout
    k: int
    pruning: Pruning | None
    positions: int  # candidates in each slice, with the padding that aligns them
    threads: int
    parts: Parts

    @property
    def digit_bits(self) -> int:
        """Eight bins for each thread, up to 2,048."""
        return _log2(8 * min(self.threads, THREADS))

    @property
    def shared_bytes(self) -> int:
        """Room for those bins, or for a list of a tile's winners."""
        return 32 * self.threads

    @functools.cached_property
    def argument(self) -> npt.NDArray[np.void]:
        shift = self.pruning.chunk_shift if self.pruning else 0
        return pack("2Q2I2Q", self.k, self.positions, shift, self.digit_bits, *self.parts)


@dataclass(frozen=True)
class Batches:
    """Strided slices are copied into rows of `pitch` elements, and selected from there."""

    pitch: int
    selections: tuple[Selection, ...]  # one for each batch of slices, in order


@dataclass(frozen=True)
class Tournament:
    team_shift: int


@dataclass(frozen=True)
class Counting:
    blocks: int


@dataclass(frozen=True)
class TileSort:
    threads: int
    shared_bytes: int
    tiles: int  # in each slice; several are merged


@dataclass(frozen=True)
class GridSort:
    threads: int
    shared_bytes: int
    tiles: int  # in each slice
    blocks: int  # of a sweep, which take tiles until none is left
    parts: Parts  # for counting the digits


@dataclass(frozen=True)
class Shortlist:
    pruning: Pruning | None
    threads: int
    team_shift: int
    shared_bytes: int

    @functools.cached_property
    def chunks(self) -> npt.NDArray[np.void]:
        """The `Chunks` of topk_shortlist.cu."""
        if not self.pruning:
            return pack("4q", 0, 0, 0, 0)
        best = self.pruning.chunks.source
        return pack("4q", best.length, self.pruning.chunk_shift, best.step, best.dims[0][1])


@dataclass(frozen=True)
class Plan:
    source: Layout
    winners: Layout  # of scratch arrays that hold k elements of each slice
    target: Layout
    index_bytes: int
    selection: Selection | Batches | None  # None: the sort reads the input itself
    sort: Tournament | Shortlist | Counting | TileSort | GridSort

    @property
    def slices(self) -> int:
        return self.source.slices


@functools.lru_cache(maxsize=1024)
def plan_topk(
    shape: tuple[int, ...],
    byte_strides: tuple[int, ...],
    itemsize: int,
    aligned: bool,
    k: int,
    dim: int,
    device: Device,
) -> Plan:
    """Plans a topk that has a result. `aligned`: the input starts on a multiple of RUN elements."""
    length = shape[dim]
    strides = [stride // itemsize for stride in byte_strides]
    result_shape = (*shape[:dim], k, *shape[dim + 1 :])
    result_strides = [math.prod(result_shape[d + 1 :]) for d in range(len(shape))]
    # Slices are numbered in the input's memory order, since it is the larger operand.
    others = sorted(
        (d for d in reversed(range(len(shape))) if d != dim),
        key=lambda d: abs(strides[d]) or math.inf,
    )
    source = Layout(length, strides[dim], _merged((shape[d], strides[d]) for d in others))
    target = Layout(k, result_strides[dim], _merged((shape[d], result_strides[d]) for d in others))
    winners = _rows(source.slices, k)
    index_bytes = 8 if length > WIDE_LENGTH else 4

    counting = _counting(winners)
    if not (counting and k == length) and (tournament := _tournament(source, k)):
        return Plan(source, winners, target, index_bytes, None, tournament)
    selection: Selection | Batches | None = None
    if k < length:
        selection = _selection(source, k, itemsize, aligned, device)
        if shortlist := _shortlist(selection, itemsize, device):
            return Plan(source, winners, target, index_bytes, None, shortlist)
        selection = _batches(selection, itemsize, device) or selection
    sort = counting or _tournament(winners, k) or _sort(winners, itemsize, index_bytes, device)
    return Plan(source, winners, target, index_bytes, selection, sort)


def prune_vector(itemsize: int) -> int:
    """How many neighbours a lane takes at once while it prunes rows."""
    return min(2 * RUN, SECTOR_BYTES // itemsize)


def select_runs(itemsize: int) -> int:
    """Runs for each thread of a selection: as many as leave registers for the largest block."""
    return 1 if itemsize == 8 else 2


def select_tile(itemsize: int, threads: int = MAX_THREADS) -> int:
    """How many candidates a block holds in its registers."""
    return threads * select_runs(itemsize) * RUN


def sweep_items(itemsize: int) -> int:
    """Elements for each thread of a sweep: as many as leave registers for two blocks."""
    return 12 if itemsize == 8 else 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _log2(n: int) -> int:
    return n.bit_length() - 1


def _merged(dims: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged) or ((1, 0),)


def _rows(slices: int, length: int) -> Layout:
    return Layout(length, 1, _merged([(slices, length)]))


def _parts(slices: int, length: int, tile: int, device: Device, each: int = 4) -> Parts:
    """Cuts slices into whole tiles, in enough parts to fill the GPU."""
    wanted = ceil_div(each * device.multiprocessors, slices)
    part_length = ceil_div(length, wanted * tile) * tile
    part_length = min(part_length, 2**30)  # Blocks count in 32 bits.
    return Parts(ceil_div(length, part_length), part_length)


def _selection(source: Layout, k: int, itemsize: int, aligned: bool, device: Device) -> Selection:
    slices = source.slices
    aligned = aligned and all(stride % RUN == 0 for _, stride in source.dims)
    positions = source.length + (RUN - 1 if source.step == 1 and not aligned else 0)

    pruning = None
    if shift := _chunk_shift(source, k, itemsize):
        chunks = ceil_div(positions, 1 << shift)
        best = _rows(slices, chunks)
        if source.side_by_side:
            best = Layout(chunks, slices, ((slices, 1),))
        pruning = Pruning(shift, _selection(best, k, itemsize, True, device))
        positions = k << shift

    plenty = slices >= 2 * device.multiprocessors
    if positions > (WIDE_LENGTH if plenty else BLOCK_LENGTH):
        parts = _parts(slices, positions, select_tile(itemsize, THREADS), device)
        return Selection(source, k, pruning, positions, THREADS, parts)
    threads = min(32 * ceil_div(positions, select_tile(itemsize, 32)), MAX_THREADS)
    return Selection(source, k, pruning, positions, threads, Parts(1, positions))


def _chunk_shift(source: Layout, k: int, itemsize: int) -> int:
    """The log2 of the chunk length, or 0 where pruning does not pay."""
    ratio, vector = source.length // k, prune_vector(itemsize)
    least = RUN if source.side_by_side else max(RUN, vector)
    shortest = TOURNAMENT_LENGTH if source.side_by_side else PRUNE_ROW_LENGTH
    if ratio < PRUNE_CHUNKS * least or source.length <= shortest:
        return 0
    if source.length <= select_tile(itemsize) and source.slices * source.length < PRUNE_ELEMENTS:
        return 0
    # Chunks of c leave length / c keys and k * c candidates: the least in all near the square
    # root. A candidate in a strided slice costs more, as it drags in a whole sector of memory.
    chunk = math.isqrt(ratio // 2 if source.side_by_side else 2 * ratio)
    chunk = min(chunk, max(BLOCK_LENGTH // k, 2 * RUN), 32 * vector)
    return _log2(max(chunk, least))


def _batches(direct: Selection, itemsize: int, device: Device) -> Batches | None:
    """Plans to copy the slices if `direct` would read all of them, strided, more than once."""
    source = direct.source
    if source.step == 1 or direct.pruning or source.length <= select_tile(itemsize):
        return None
    pitch = ceil_div(source.length, SECTOR_BYTES) * SECTOR_BYTES  # whole sectors, at any width
    budget = source.slices * source.length // 4 + COPY_SPARE_BYTES // itemsize
    if pitch > budget:
        return None
    count = ceil_div(source.slices, budget // pitch)
    sizes = ((source.slices + batch) // count for batch in range(count))
    layouts = (Layout(source.length, 1, _merged([(size, pitch)])) for size in sizes)
    selections = (_selection(rows, direct.k, itemsize, True, device) for rows in layouts)
    return Batches(pitch, tuple(selections))


def _tournament(source: Layout, k: int) -> Tournament | None:
    if source.length > TOURNAMENT_LENGTH or source.length * k > TOURNAMENT_WORK:
        return None
    if k > TOURNAMENT_ROUNDS and source.slices < TOURNAMENT_SLICES:
        return None
    return Tournament(((source.length - 1) // TOURNAMENT_ITEMS).bit_length())


def _shortlist(selection: Selection, itemsize: int, device: Device) -> Shortlist | None:
    """Plans one kernel for all that follows the pruning, if a block can hold the candidates.

    It saves launches at the cost of work, so it pays while each slice has a multiprocessor.
    """
    source, k, pruning = selection.source, selection.k, selection.pruning
    most = max(pruning.chunks.source.length, selection.positions) if pruning else source.length
    needed = 1 << (ceil_div(most, SHORTLIST_ITEMS) - 1).bit_length()
    groups = max(1 << (2 * k - 1).bit_length(), 32)
    threads = max(needed, groups)
    shared_bytes = (16 if itemsize == 8 else 8) * k * ceil_div(most, groups)
    if groups > SHORTLIST_GROUPS or threads > MAX_THREADS or source.slices > device.multiprocessors:
        return None
    if source.length > WIDE_LENGTH or shared_bytes + 8192 > device.max_shared_bytes:
        return None
    return Shortlist(pruning, threads, _log2(threads // groups), shared_bytes)


def _counting(winners: Layout) -> Counting | None:
    is_small = winners.length <= THREADS and winners.slices * winners.length <= COUNTING_ELEMENTS
    if winners.length > COUNTING_LENGTH and not is_small:
        return None
    return Counting(ceil_div(winners.slices, THREADS // winners.length))


def _sort(winners: Layout, itemsize: int, index_bytes: int, device: Device) -> TileSort | GridSort:
    k = winners.length
    thread_bytes = SORT_ITEMS * (itemsize + index_bytes) + 2 * SORT_DIGITS // 32
    fitting = (device.max_shared_bytes - 4096) // thread_bytes  # The rest is for static arrays.
    most_threads = min(fitting // 32 * 32, MAX_THREADS)
    tiles = ceil_div(k, most_threads * SORT_ITEMS)

    # To merge, each element searches every other tile. That beats the radix sort's passes over
    # memory for up to one search for every four bytes of key, or if the job is small.
    searches = tiles - 1
    small = itemsize >= 4 and searches * winners.slices * k <= MERGE_SEARCHES
    if small or searches <= itemsize // 4:
        threads = 32 * ceil_div(k, tiles * 32 * SORT_ITEMS)
        return TileSort(threads, threads * thread_bytes, ceil_div(k, threads * SORT_ITEMS))
    return _grid_sort(winners, itemsize, index_bytes, device)


def _grid_sort(winners: Layout, itemsize: int, index_bytes: int, device: Device) -> GridSort:
    k, items = winners.length, sweep_items(itemsize)
    thread_bytes = items * (itemsize + index_bytes) + 2 * SORT_DIGITS // 32
    fitting = (device.max_shared_bytes - 4096) // thread_bytes
    threads = SWEEP_THREADS if fitting >= SWEEP_THREADS else SORT_DIGITS
    tiles = ceil_div(k, threads * items)
    blocks = min(winners.slices * tiles, 4 * device.multiprocessors)
    parts = _parts(winners.slices, k, SORT_DIGITS * SORT_ITEMS, device, each=8)
    return GridSort(threads, threads * thread_bytes, tiles, blocks, parts)
