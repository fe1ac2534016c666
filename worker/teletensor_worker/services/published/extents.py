"""Writes a version's parts whole to a data file, and reads them back, a step at a time."""

import zlib
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks
from teletensor_protocol.codec import HostArray
from teletensor_protocol.layout import Layout, contiguous_strides
from teletensor_worker.backends.base import Key
from teletensor_worker.errors import FileError
from teletensor_worker.runtime.memory import Block
from teletensor_worker.services.published.disk import DataFile
from teletensor_worker.services.published.keys import Integers
from teletensor_worker.services.published.records import Extent, Index, StoredLayout, StoredPart
from teletensor_worker.services.published.revisions import Heap, Revision, row_bytes

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]  # Other clients are served at each yield.

STEP_BYTES = 8 << 20
_CHUNK_BYTES = STEP_BYTES // 2
_ALIGNMENT = max(dtype.itemsize for dtype in dtypes.ALL)


class Cursor:
    """Goes through a file, summing what passes, and pausing after every STEP_BYTES."""

    def __init__(self, heap: Heap, file: DataFile, position: int = 0) -> None:
        self.position = position
        self.checksum = 0
        self._heap, self._file = heap, file
        self._in_step = 0

    def write(self, source: Callable[[], Block], layout: Layout) -> Steps[None]:
        """`source` is called anew for each chunk, since a revision moves between commands."""
        backend = self._heap.backend
        for key in blocks(layout.shape, _CHUNK_BYTES // layout.dtype.itemsize):
            shape = tuple(each.stop - each.start for each in key)
            yield from self._before_writing(layout._replace(shape=shape).nbytes)
            view: Key = (*key, ...)
            self._write(backend.download(self._heap.array(source(), layout)[view]))

    def write_host(self, values: HostArray) -> Steps[None]:
        for key in blocks(values.shape, _CHUNK_BYTES // values.itemsize):
            yield from self._before_writing(values[key].nbytes)
            self._write(values[key])

    def write_rows(self, revision: Revision, positions: Integers) -> Steps[None]:
        heap, size = self._heap, row_bytes(revision.layout)
        for (key,) in blocks(positions.shape, _CHUNK_BYTES // size) if size else ():
            yield from self._before_writing(len(positions[key]) * size)
            table = heap.rows(revision.block(), revision.layout.shape[0], size)
            rows = table.take(heap.backend.xp.asarray(positions[key]), axis=0)
            self._write(heap.backend.download(rows))

    def read(self, block: Block, nbytes: int) -> Steps[None]:
        layout = Layout.contiguous(dtypes.uint8, (nbytes,))
        for (key,) in blocks(layout.shape, _CHUNK_BYTES):
            data = np.frombuffer((yield from self.read_host(key.stop - key.start)), np.uint8)
            self._heap.backend.upload(self._heap.array(block, layout)[key], data)

    def read_host(self, nbytes: int) -> Steps[bytes]:
        yield from self.spend(nbytes)
        data = self._file.read(self.position, nbytes)
        self._note(data)
        return data

    def spend(self, nbytes: int) -> Steps[None]:
        if self._is_due(nbytes):
            yield

    def check(self, checksum: int) -> None:
        if self.checksum != checksum:
            raise FileError(f"{self._file.path} is damaged: its checksum is wrong")

    def _before_writing(self, nbytes: int) -> Steps[None]:
        if self._is_due(nbytes):
            self._file.sync()  # One sync at the end would hold everyone up for the whole file.
            yield

    def _is_due(self, nbytes: int) -> bool:
        is_due = self._in_step + nbytes > STEP_BYTES
        self._in_step = nbytes + (0 if is_due else self._in_step)
        return is_due

    def _write(self, values: HostArray) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        self._file.write(self.position, data)
        self._note(data)

    def _note(self, data: bytes | memoryview) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self.position += len(data)


def write(heap: Heap, file: DataFile, parts: Sequence[Revision]) -> Steps[Index]:
    runs, places = _arrange(parts)
    cursor, extents = Cursor(heap, file), []
    file.create()
    for revision, layout in runs:
        cursor.checksum = 0
        yield from cursor.write(revision.block, layout)
        extents.append(Extent(layout.nbytes, cursor.checksum))
    file.sync()
    return Index(tuple(extents), places)


def read(heap: Heap, file: DataFile, index: Index, sizes: Sequence[int]) -> Steps[list[Revision]]:
    """Each extent gets a block of its size in `sizes`, which may leave it room to grow."""
    file.check_size(index.nbytes)
    cursor, made = Cursor(heap, file), []
    try:
        for nbytes in sizes:
            made.append(heap.allocator.new_block(nbytes))
        for block, extent in zip(made, index.extents, strict=True):
            cursor.checksum = 0
            yield from cursor.read(block, extent.nbytes)
            cursor.check(extent.checksum)
        return [Revision.of(heap, made[at].hold(), stored.layout) for at, stored in index.parts]
    finally:
        for block in made:
            block.drop()


class _Run(NamedTuple):
    revision: Revision
    layout: Layout


def _arrange(parts: Sequence[Revision]) -> tuple[list[_Run], tuple[StoredPart, ...]]:
    """The runs of elements to write, and where each part then lies among them.

    The parts in one block are written as the stretch of it that they span, which keeps their
    strides and what they share, unless their own elements are fewer bytes.
    """
    groups: dict[tuple[Block, Revision | None], dict[Layout, Revision]] = {}
    for part in parts:
        groups.setdefault(part.origin, {})[part.layout] = part
    runs: list[_Run] = []
    places: dict[tuple[object, Layout], StoredPart] = {}
    for origin, layouts in groups.items():
        spans = [layout.span() for layout in layouts if layout.nbytes] or [(0, 0)]
        start = min(start for start, _ in spans) // _ALIGNMENT * _ALIGNMENT
        nbytes = max(stop for _, stop in spans) - start
        if nbytes <= sum(_unrepeated(layout).nbytes for layout in layouts):
            for layout in layouts:
                offset = layout.offset - start // layout.dtype.itemsize if layout.nbytes else 0
                moved = StoredLayout.of(layout._replace(offset=offset))
                places[origin, layout] = StoredPart(len(runs), moved)
            longest = max(layouts.values(), key=lambda part: part.layout.span()[1])
            runs.append(_Run(longest, Layout(dtypes.uint8, start, (nbytes,), (1,))))
            continue
        for layout, part in layouts.items():
            run = _unrepeated(layout)
            steps = zip(layout.strides, contiguous_strides(run.shape), strict=True)
            packed = layout._replace(offset=0, strides=tuple(old and new for old, new in steps))
            places[origin, layout] = StoredPart(len(runs), StoredLayout.of(packed))
            runs.append(_Run(part, run))
    return runs, tuple(places[part.origin, part.layout] for part in parts)


def _unrepeated(layout: Layout) -> Layout:
    steps = zip(layout.shape, layout.strides, strict=True)
    return layout._replace(shape=tuple(size if stride else min(size, 1) for size, stride in steps))
