"""Launches `nonzero.cu`: mark and count, wait for the count, then write the rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from teletensor_worker.backends.cuda.divisor import divisor, struct
from teletensor_worker.backends.cuda.kernel import Kernel

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

# These four are also in the kernels.
THREADS = 256
TILE = 64 * THREADS
SCAN_THREADS = 1024
MAX_RANK = 32

# Marking across rows pays once a thread's run is half full, and the threads of a warp that read
# neighbouring addresses are enough to use most of a sector.
ACROSS_MIN_ROW = 16
ACROSS_MIN_NEIGHBOURS = 4

_COUNT = Kernel("nonzero.cu", "count_marks")
_SCAN = Kernel("nonzero.cu", "scan_counts")


class Dim(NamedTuple):
    size: int
    stride: int  # in memory, in elements
    pitch: int  # in row-major order

    def fields(self, bits: int) -> list[int]:
        return [*divisor(self.size, bits), self.stride, self.pitch]


class Plan(NamedTuple):
    tiles: int
    mark: Kernel
    mark_blocks: int
    mark_args: tuple[Any, ...]
    across: bool  # `mark` ORs its bits into zeros, and leaves the counting to another kernel
    write: Kernel
    shape: Any  # the kernels' `Shape`


def nonzero(gpu: Gpu, x: Any, allocate: Callable[[int], Any]) -> None:
    """Fills `allocate(rows)`, an int64 (rows, x.ndim) array, with where `x` is not zero."""
    if x.size == 0:
        allocate(0)
        return
    launch = plan(x.shape, x.strides, x.dtype, gpu.address(x) % 16)
    tiles, last = launch.tiles, np.int64(launch.tiles)
    counts, first_rows = gpu.empty(tiles + 4, np.uint32), gpu.empty(tiles + 4, np.int64)
    if launch.across:
        marks = gpu.zeros(tiles * THREADS, np.uint64)
        gpu.launch(launch.mark, launch.mark_blocks, THREADS, x, *launch.mark_args, marks)
        gpu.launch(_COUNT, tiles, THREADS, marks, last, counts)
    else:
        marks = gpu.empty(tiles * THREADS, np.uint64)
        gpu.launch(launch.mark, launch.mark_blocks, THREADS, x, *launch.mark_args, marks, counts)
    gpu.launch(_SCAN, 1, SCAN_THREADS, counts, last, first_rows)
    rows = gpu.read_int64(first_rows, tiles)
    out = allocate(rows)  # The GPU is idle from the read until the next launch.
    if rows and x.ndim:
        gpu.launch(launch.write, tiles, THREADS, marks, first_rows, launch.shape, out)


@functools.lru_cache(maxsize=1024)
def plan(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any], misalignment: int
) -> Plan:
    """`strides` are in bytes. `misalignment` is the first element's address modulo 16."""
    size, itemsize = math.prod(shape), dtype.itemsize
    pitches = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    dims = _merged(list(map(Dim, shape, (stride // itemsize for stride in strides), pitches)))
    contiguous = all(dim.stride == dim.pitch for dim in dims)
    lead = misalignment // itemsize if contiguous else 0
    tiles = -(-(lead + size) // TILE)
    reach = sum(dim.size * abs(dim.stride) for dim in dims)
    bits = 32 if max(tiles * TILE, reach) < 2**31 else 64

    word = np.dtype(f"u{itemsize}")
    mask = word.type(np.iinfo(word).max >> (dtype.kind not in "biu"))
    runs = None if contiguous else _runs_across(dims)
    blocks = tiles
    args: tuple[Any, ...]
    if contiguous:
        mark, args = _contiguous(itemsize), (np.int64(size), np.int64(lead), mask, np.int64(tiles))
    elif runs:
        mark = _strided("across", itemsize, bits)
        args = _walk(runs, bits), struct(dims[0].fields(bits), bits), mask
        blocks = -(-math.prod(dim.size for dim in runs) // THREADS)
    else:
        mark, args = _strided("along", itemsize, bits), (_walk(dims, bits), mask, np.int64(tiles))

    fields = [tiles, lead, len(shape)]
    for pitch, length in zip(pitches, shape, strict=True):
        fields += [*divisor(pitch, bits), *divisor(length, bits)]
    packed = struct(fields, bits, 3 + 6 * MAX_RANK)
    return Plan(tiles, mark, blocks, args, runs is not None, _write(bits), packed)


def _merged(dims: list[Dim]) -> list[Dim]:
    """The fewest dimensions that visit the same elements in the same order, innermost first."""
    merged: list[Dim] = []
    for dim in reversed(dims):
        if merged and dim.stride == merged[-1].size * merged[-1].stride:
            merged[-1] = merged[-1]._replace(size=merged[-1].size * dim.size)
        elif dim.size > 1:
            merged.append(dim)
    return merged


def _runs_across(dims: list[Dim]) -> list[Dim] | None:
    """A walk over runs of 32 elements in memory order, if that beats walking along the rows."""
    row, *outer = dims
    outer.sort(key=lambda dim: abs(dim.stride) or math.inf)
    closer = [dim for dim in outer if 0 < abs(dim.stride) < abs(row.stride)]
    if row.size < ACROSS_MIN_ROW or math.prod(dim.size for dim in closer) < ACROSS_MIN_NEIGHBOURS:
        return None
    return [*closer, Dim(-(-row.size // 32), 32 * row.stride, 32), *outer[len(closer) :]]


def _walk(dims: list[Dim], bits: int) -> Any:
    fields = [math.prod(dim.size for dim in dims), len(dims)]
    fields += [field for dim in dims for field in dim.fields(bits)]
    return struct(fields, bits, 2 + 5 * MAX_RANK)


def _contiguous(itemsize: int) -> Kernel:
    marks = "u16" if itemsize == 1 else "u8"
    return Kernel("nonzero.cu", f"mark_contiguous<u{8 * itemsize}, {marks}>")


def _strided(direction: str, itemsize: int, bits: int) -> Kernel:
    return Kernel("nonzero.cu", f"mark_{direction}_rows<u{8 * itemsize}, i{bits}>")


def _write(bits: int) -> Kernel:
    return Kernel("nonzero.cu", f"write_rows<i{bits}>")


def variants() -> Iterator[Kernel]:
    """Every kernel that `nonzero` can launch."""
    yield from (_COUNT, _SCAN, _write(32), _write(64))
    for itemsize in (1, 2, 4, 8):
        yield _contiguous(itemsize)
        for bits in (32, 64):
            yield _strided("along", itemsize, bits)
            yield _strided("across", itemsize, bits)
