"""Chooses the launches of a topk from shapes alone. `topk.py` carries the plan out.

A topk is a selection, which leaves the k winners of each slice in the order of their indices,
then a stable sort of those. Where k is a small share of the slice, the selection first prunes it
to its k best chunks, which is the same selection again, on one key per chunk.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

# Fixed by the kernels.
MAX_DIMS = 31
RUN = 8
MAX_THREADS = 1024
THREADS = 256
TOURNAMENT_ITEMS = 16
TOURNAMENT_THREADS = 128
SORT_ITEMS = 8
SORT_DIGITS = 256

# Where one method gives way to another.
WIDE_LENGTH = 2**31  # Longer slices need 64-bit indices.
TOURNAMENT_LENGTH = 32 * TOURNAMENT_ITEMS
TOURNAMENT_K = 128  # Its cost grows with k times the length.
PRUNE_RATIO = 32  # Elements for each winner, from which pruning pays.
PRUNE_LENGTH = 1024
PRUNE_ELEMENTS = 2**22  # With fewer, a launch costs more than pruning one tile saves.
BLOCK_LENGTH = 2**15  # Longer slices are shared between blocks, unless there are plenty.

PRUNE_LOADS = 4
PRUNE_N = 8
PRUNE_BYTES = 32
SELECT_RUNS = 2
STREAM_THREADS = 512
SCATTER_THREADS = 512
WAVES = 8
COLUMN_COST = 4
MAX_CANDIDATES = 2**15

_LAYOUT = np.dtype(
    [
        *((name, np.int64) for name in ("slices", "length", "step", "rank")),
        *((name, np.int64, MAX_DIMS) for name in ("sizes", "strides")),
    ]
)
_SELECTION = np.dtype(
    [
        *((name, np.uint64) for name in ("k", "positions")),
        *((name, np.uint32) for name in ("chunk_shift", "digit_bits")),
        *((name, np.uint64) for name in ("parts", "part_length")),
    ]
)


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
    def argument(self) -> npt.NDArray[Any]:
        sizes, strides = zip(*self.dims, *[(1, 0)] * (MAX_DIMS - len(self.dims)), strict=True)
        fields = (self.slices, self.length, self.step, len(self.dims), sizes, strides)
        return np.array([fields], _LAYOUT)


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
    runs: int  # of RUN candidates, for each thread and tile
    parts: Parts

    @property
    def digit_bits(self) -> int:
        """Eight bins for each thread, up to 2,048."""
        return _log2(8 * min(self.threads, THREADS))

    @functools.cached_property
    def argument(self) -> npt.NDArray[Any]:
        shift = self.pruning.chunk_shift if self.pruning else 0
        return np.array([(self.k, self.positions, shift, self.digit_bits, *self.parts)], _SELECTION)


@dataclass(frozen=True)
class Tournament:
    team_shift: int


@dataclass(frozen=True)
class BlockSort:
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class GridSort:
    threads: int
    shared_bytes: int
    parts: Parts


@dataclass(frozen=True)
class Plan:
    source: Layout
    winners: Layout  # of scratch arrays that hold k elements of each slice
    target: Layout
    index_bytes: int
    selection: Selection | None  # None: the sort reads the input itself
    sort: Tournament | BlockSort | GridSort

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

    if length <= TOURNAMENT_LENGTH and k <= TOURNAMENT_K:
        return Plan(source, winners, target, index_bytes, None, _tournament(length))
    selection = _selection(source, k, itemsize, aligned, device) if k < length else None
    sort = _sort(winners, itemsize + index_bytes, device)
    return Plan(source, winners, target, index_bytes, selection, sort)


def prune_vector(itemsize: int) -> int:
    """How many elements a lane loads at once while it prunes rows."""
    return min(PRUNE_N, PRUNE_BYTES // itemsize)


def select_runs(itemsize: int) -> int:
    """As many runs as leave registers for a block of the greatest size."""
    return 1 if itemsize == 8 else SELECT_RUNS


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


def _parts(slices: int, length: int, tile: int, device: Device) -> Parts:
    """Cuts slices into whole tiles, in enough parts to fill the GPU."""
    wanted = ceil_div(WAVES * device.multiprocessors, slices)
    part_length = ceil_div(length, wanted * tile) * tile
    part_length = min(part_length, 2**30)  # Blocks count in 32 bits.
    return Parts(ceil_div(length, part_length), part_length)


def _selection(source: Layout, k: int, itemsize: int, aligned: bool, device: Device) -> Selection:
    slices, runs = source.slices, select_runs(itemsize)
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

    parts = Parts(1, positions)
    threads = 32 * ceil_div(positions, 32 * runs * RUN)
    if threads > MAX_THREADS:
        threads = STREAM_THREADS if slices > device.multiprocessors else MAX_THREADS
        if positions > BLOCK_LENGTH and (slices < 2 * device.multiprocessors or positions > 2**31):
            threads = THREADS
            parts = _parts(slices, positions, threads * runs * RUN, device)
    return Selection(source, k, pruning, positions, threads, runs, parts)


def _chunk_shift(source: Layout, k: int, itemsize: int) -> int:
    """The log2 of the chunk length, or 0 where pruning does not pay."""
    ratio = source.length // k
    if ratio < PRUNE_RATIO or source.length < PRUNE_LENGTH:
        return 0
    one_tile = source.length <= MAX_THREADS * select_runs(itemsize) * RUN
    if one_tile and source.slices * source.length < PRUNE_ELEMENTS:
        return 0
    # Chunks of c leave length / c keys and k * c candidates: the least in all near the square
    # root. A candidate in a strided slice costs more, as it drags in a whole sector of memory.
    chunk = math.isqrt(2 * ratio // (COLUMN_COST if source.side_by_side else 1))
    chunk = min(chunk, max(MAX_CANDIDATES // k, 2 * RUN), 32 * prune_vector(itemsize))
    return _log2(max(chunk, RUN, prune_vector(itemsize)))


def _tournament(length: int) -> Tournament:
    return Tournament(((length - 1) // TOURNAMENT_ITEMS).bit_length())


def _sort(winners: Layout, pair_bytes: int, device: Device) -> Tournament | BlockSort | GridSort:
    k = winners.length
    if k <= TOURNAMENT_K:
        return _tournament(k)
    thread_bytes = SORT_ITEMS * pair_bytes + 2 * SORT_DIGITS // 32
    fitting = (device.max_shared_bytes - 4096) // thread_bytes  # The rest is for static arrays.
    threads = 32 * ceil_div(k, 32 * SORT_ITEMS)
    if threads <= min(fitting, MAX_THREADS):
        return BlockSort(threads, threads * thread_bytes)
    threads = SCATTER_THREADS if fitting >= SCATTER_THREADS else THREADS
    parts = _parts(winners.slices, k, threads * SORT_ITEMS, device)
    return GridSort(threads, threads * thread_bytes, parts)
