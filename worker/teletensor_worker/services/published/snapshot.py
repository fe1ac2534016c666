"""One worker's parts of a version, and how they travel to and from its data file."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout, contiguous_strides
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.errors import FileError
from teletensor_worker.runtime.memory import Allocator, Block
from teletensor_worker.services.published.disk import DataFile, Extent, Index, StoredPart

STEP_BYTES = 8 << 20  # Written or read by one command, between which other clients are served.
_CHUNK_BYTES = STEP_BYTES // 2
_ALIGNMENT = max(dtype.itemsize for dtype in dtypes.ALL)


class View(NamedTuple):
    block: Block
    layout: Layout


class Snapshot:
    """It is in memory, on disk, or both. Each of its views holds a block."""

    def __init__(
        self, views: Sequence[View], file: DataFile | None, index: Index | None = None
    ) -> None:
        self.views = views
        self.file = file
        self.index = index  # Set once the file is whole.
        self._steps: Iterator[bool] | None = None

    @property
    def nbytes(self) -> int:
        if not self.views and self.index:
            return self.index.nbytes
        return sum(block.nbytes for block in {view.block for view in self.views})

    @property
    def count(self) -> int:
        return len(self.index.parts if self.index else self.views)

    @property
    def is_stored(self) -> bool:
        return self.file is None or self.index is not None

    @property
    def is_lent(self) -> bool:
        """Whether anything else holds one of its blocks."""
        own = Counter(view.block for view in self.views)
        return any(block.holders > count for block, count in own.items())

    def alias(self) -> "Snapshot | None":
        """Another holder of its blocks, if it is in memory."""
        if self._steps or (self.count and not self.views):
            return None
        return Snapshot([View(block.hold(), layout) for block, layout in self.views], None)

    def store(self, backend: Backend) -> bool:
        """Writes some more. Returns whether all of it is safely on disk."""
        if self.file and not self.index:
            self._step(self._steps or self._write(backend, self.file))
        return self.is_stored

    def load(self, backend: Backend, allocator: Allocator) -> bool:
        """Reads some more. Returns whether all of it is in memory. If it raises, none is."""
        if self.file and self.index and (self._steps or not self.views):
            try:
                self._step(self._steps or self._read(backend, allocator, self.file, self.index))
            except Exception:
                self.unload()
                raise
        return self._steps is None

    def unload(self) -> None:
        for view in self.views:
            view.block.drop()
        self.views, self._steps = (), None

    def destroy(self) -> None:
        self.unload()
        if self.file:
            self.file.remove()

    def _step(self, steps: Iterator[bool]) -> None:
        self._steps = steps if next(steps, False) else None

    def _write(self, backend: Backend, file: DataFile) -> Iterator[bool]:
        runs, parts = _arrange(self.views)
        extents, unsynced = [], 0
        file.create()
        for block, layout in runs:
            checksum = 0
            for chunk in _chunks(backend.viewer(layout)(block.buffer)):
                if unsynced + chunk.nbytes > STEP_BYTES:
                    file.sync()  # One sync at the end would hold everyone up for the whole file.
                    unsynced = 0
                    yield True
                data = np.ascontiguousarray(backend.download(chunk)).reshape(-1).view(np.uint8).data
                file.append(data)
                checksum = zlib.crc32(data, checksum)
                unsynced += len(data)
            extents.append(Extent(layout.nbytes, checksum))
        file.sync()
        self.index = Index(tuple(extents), parts)

    def _read(
        self, backend: Backend, allocator: Allocator, file: DataFile, index: Index
    ) -> Iterator[bool]:
        file.check_size(index.nbytes)
        blocks: list[Block] = []
        try:
            for extent in index.extents:
                storage = allocator.allocate(extent.nbytes, zeroed=False)
                blocks.append(allocator.share(storage))
                allocator.release(storage)
            self.views = [View(blocks[part.extent].hold(), part.layout) for part in index.parts]
        finally:
            for block in blocks:
                block.drop()
        position = in_step = 0
        for block, extent in zip(blocks, index.extents, strict=True):
            checksum = 0
            layout = Layout.contiguous(dtypes.uint8, (block.nbytes,))
            for chunk in _chunks(backend.viewer(layout)(block.buffer)):
                if in_step + chunk.nbytes > STEP_BYTES:
                    in_step = 0
                    yield True
                data = file.read(position, chunk.nbytes)
                backend.upload(chunk, np.frombuffer(data, np.uint8))
                checksum = zlib.crc32(data, checksum)
                position += len(data)
                in_step += len(data)
            if checksum != extent.checksum:
                raise FileError(f"{file.path} is damaged: its checksum is wrong")


def _arrange(views: Sequence[View]) -> tuple[list[View], tuple[StoredPart, ...]]:
    """The runs of elements to write, and where each view then lies among them.

    The views of one block are written as the stretch of it that they span, which keeps their
    strides and what they share, unless their own elements are fewer bytes.
    """
    groups: dict[Block, dict[Layout, None]] = {}
    for block, layout in views:
        groups.setdefault(block, {})[layout] = None
    runs: list[View] = []
    places: dict[View, StoredPart] = {}
    for block, layouts in groups.items():
        spans = [layout.span() for layout in layouts if layout.nbytes] or [(0, 0)]
        start = min(start for start, _ in spans) // _ALIGNMENT * _ALIGNMENT
        nbytes = max(stop for _, stop in spans) - start
        if nbytes <= sum(_unrepeated(layout).nbytes for layout in layouts):
            for layout in layouts:
                offset = layout.offset - start // layout.dtype.itemsize if layout.nbytes else 0
                places[View(block, layout)] = StoredPart(len(runs), layout._replace(offset=offset))
            runs.append(View(block, Layout(dtypes.uint8, start, (nbytes,), (1,))))
            continue
        for layout in layouts:
            run = _unrepeated(layout)
            steps = zip(layout.strides, contiguous_strides(run.shape), strict=True)
            packed = layout._replace(offset=0, strides=tuple(old and new for old, new in steps))
            places[View(block, layout)] = StoredPart(len(runs), packed)
            runs.append(View(block, run))
    return runs, tuple(places[view] for view in views)


def _unrepeated(layout: Layout) -> Layout:
    steps = zip(layout.shape, layout.strides, strict=True)
    return layout._replace(shape=tuple(size if stride else min(size, 1) for size, stride in steps))


def _chunks(array: Array) -> Iterator[Array]:
    """Views that cover the array in row-major order."""
    if array.nbytes <= _CHUNK_BYTES:
        if array.nbytes:
            yield array
    elif rows := _CHUNK_BYTES // (array.nbytes // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in range(len(array)):
            yield from _chunks(array[row])
