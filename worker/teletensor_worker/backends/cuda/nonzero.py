"""Launches `nonzero.cu`: mark and count, wait for the count, then write rows or elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.divisor import divisor, struct
from teletensor_worker.backends.cuda.kernel import ADDRESS, WATCH, Kernel, word_type

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu, Launch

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
    mark_args: tuple[object, ...]
    across: bool  # `mark` ORs its bits into zeros, and leaves the counting to another kernel
    write: Kernel
    shape: object  # the kernels' `Shape`
    lead: int


class Marker:
    """The launches that mark and count, for one layout."""

    def __init__(self, gpu: Gpu, launch: Plan, most: int = 2**63 - 1) -> None:
        self.plan, self._gpu, tiles = launch, gpu, np.int64(launch.tiles)
        written = [ADDRESS] if launch.across else [ADDRESS, ADDRESS]
        arguments = ADDRESS, *launch.mark_args, *written
        self._mark = gpu.prepare(launch.mark, launch.mark_blocks, THREADS, *arguments)
        if launch.across:
            self._count = gpu.prepare(_COUNT, launch.tiles, THREADS, ADDRESS, tiles, ADDRESS)
        rest = np.uint64(gpu.landing.ctypes.data), np.int64(most), WATCH
        self._scan = gpu.prepare(_SCAN, 1, SCAN_THREADS, ADDRESS, tiles, ADDRESS, *rest)

    def __call__(self, x: int) -> tuple[Array, int, int]:
        """Returns scratch to keep, and the addresses of the marks and the first rows in it."""
        gpu, tiles = self._gpu, self.plan.tiles
        padded = tiles // 4 * 4 + 4
        scratch = (gpu.zeros if self.plan.across else gpu.empty)(tiles * THREADS + 2 * padded, "u8")
        marks = gpu.address(scratch)
        first_rows = marks + 8 * tiles * THREADS
        counts = first_rows + 8 * padded
        if self.plan.across:
            self._mark(x, marks)
            self._count(marks, counts)
        else:
            self._mark(x, marks, counts)
        self._scan(counts, first_rows, gpu.watch)
        return scratch, marks, first_rows

    def wait_for_count(self) -> int:
        """The kernel writes it to the host's memory, which saves a copy."""
        self._gpu.stream.synchronize()
        return int(self._gpu.landing[0])


@functools.lru_cache(maxsize=256)
def _for_nonzero(
    gpu: Gpu, shape: Shape, strides: Shape, dtype: DType, misalignment: int
) -> tuple[Marker, Launch]:
    found = plan(shape, strides, dtype, misalignment)
    arguments = ADDRESS, ADDRESS, found.shape, ADDRESS
    return Marker(gpu, found), gpu.prepare(found.write, found.tiles, THREADS, *arguments)


def nonzero(gpu: Gpu, x: Array, allocate: Callable[[int], Array]) -> None:
    """Fills `allocate(rows)`, an int64 (rows, x.ndim) array, with where `x` is not zero."""
    if x.size == 0:
        allocate(0)
        return
    address = gpu.address(x)
    mark, write = _for_nonzero(gpu, x.shape, x.strides, x.dtype, address % 16)
    _scratch, marks, first_rows = mark(address)
    out = allocate(
        rows := mark.wait_for_count()
    )  # The GPU is idle from the wait until the next launch.
    if rows and x.ndim:
        write(marks, first_rows, gpu.address(out))


@functools.lru_cache(maxsize=256)
def _for_masked_select(gpu: Gpu, x: Layout, mask: Layout) -> tuple[Marker, Launch]:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    of_x, of_mask = (space.broadcast_strides(each, len(shape)) for each in (x, mask))
    found, items = (
        plan(shape, of_mask, mask.dtype, mask.offset),
        space.pack(space.axes_of(shape, of_x), 1),
    )
    arguments = *[ADDRESS] * 4, items.argument, np.int64(found.tiles), np.int64(found.lead)
    kernel = _pick(x.dtype.itemsize, items.type)
    return Marker(gpu, found), gpu.prepare(kernel, found.tiles, THREADS, *arguments)


def masked_select(gpu: Gpu, x: Array, mask: Array, allocate: Callable[[int], Array]) -> None:
    """Fills `allocate(count)` with the elements of `x` under the mask. The two broadcast."""
    if x.size == 0 or mask.size == 0:
        allocate(0)
        return
    mark, write = _for_masked_select(gpu, gpu.layout(x), gpu.layout(mask))
    _scratch, marks, first_rows = mark(gpu.address(mask))
    out = allocate(count := mark.wait_for_count())
    if count:
        write(marks, first_rows, gpu.address(x), gpu.address(out))


def prepare_masked_scatter(
    gpu: Gpu, out: Layout, source: Layout, mask: Layout
) -> tuple[Marker, Launch]:
    """Only the source may be empty. The marker raises the op's flag if the source is too short.

    The launch takes the marks, the first rows, the addresses of `out` and `source`, and the watch.
    """
    of_mask = space.broadcast_strides(mask, len(out.shape))
    found = plan(out.shape, of_mask, mask.dtype, mask.offset % 16)
    available = math.prod(source.shape)
    walked = out, source if available else Layout(source.dtype, 0, (), ())
    places, elements = (space.pack(space.axes_of(x.shape, x.strides), 1) for x in walked)
    return Marker(gpu, found, available), gpu.prepare(
        *(_place(out.dtype.itemsize, places.type, elements.type), found.tiles, THREADS),
        *(*[ADDRESS] * 4, WATCH, places.argument, elements.argument),
        *(np.int64(found.tiles), np.int64(found.lead)),
    )


@functools.lru_cache(maxsize=1024)
def plan(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, misalignment: int) -> Plan:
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
    args: tuple[object, ...]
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
    return Plan(tiles, mark, blocks, args, runs is not None, _write(bits), packed, lead)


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


def _walk(dims: list[Dim], bits: int) -> object:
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


def _pick(itemsize: int, items: str) -> Kernel:
    return Kernel("nonzero.cu", f"write_picked<{word_type(itemsize)}, {items}>")


def _place(itemsize: int, places: str, elements: str) -> Kernel:
    return Kernel("nonzero.cu", f"write_placed<{word_type(itemsize)}, {places}, {elements}>")


def variants() -> Iterator[Kernel]:
    """Every kernel that `nonzero` can launch, and some of those that move elements."""
    yield from (_COUNT, _SCAN, _write(32), _write(64))
    yield from (_pick(2, "Space<i32, 1, 1>"), _pick(16, "Space<i64, 2, 1>"))
    yield _place(4, "Space<i64, 2, 1>", "Space<i32, 1, 1>")
    for itemsize in (1, 2, 4, 8):
        yield _contiguous(itemsize)
        for bits in (32, 64):
            yield _strided("along", itemsize, bits)
            yield _strided("across", itemsize, bits)
