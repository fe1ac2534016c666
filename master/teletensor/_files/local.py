"""Files on this machine, streamed through a few blocks of its memory."""

from __future__ import annotations

import contextlib
import errno
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from teletensor._client import transfers
from teletensor._core.backing import Backing
from teletensor._files.parts import BLOCK_BYTES, File, Task, content_of, naming, no_match
from teletensor._files.pipeline import Pipeline
from teletensor._files.progress import Progress
from teletensor._files.pytorch import PyTorchFile
from teletensor_protocol.blocks import blocks
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import patterns, reader
from teletensor_protocol.formats.common import Container, Section
from teletensor_protocol.formats.disk import Disk, check_regular
from teletensor_protocol.formats.store_draft import new_draft
from teletensor_protocol.layout import Layout

_LOAD_BYTES = 4 << 20  # In a block. With less, Python's part in each one shows beside its copy.
_UNDER_WAY_BYTES = 2 * BLOCK_BYTES
_MAX_BATCH = 1024


class LocalDisk(Disk):
    def open(self, path: str) -> io.FileIO:
        check_regular(os.stat(path))
        return io.FileIO(path)

    def names_in(self, folder: str) -> dict[str, bool]:
        return patterns.names_in(folder)

    def open_pytorch(self, path: str) -> Container:
        return PyTorchFile(path)


class FileSource:
    """The files of one load. One is open at a time, however many parts there are."""

    def __init__(self) -> None:
        self._reader: reader.Reader | None = None

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def describe(self, given: Sequence[str]) -> list[File]:
        files = []
        for path in (path for each in given for path in _expand(os.path.expanduser(each))):
            with naming(path):
                opened = self._open(path, None)
                tensors = {each.name: each for each in opened.describe_some(0, opened.count)}
            files.append(File(path, tensors, {None: opened.stamp}))
        return files

    def fill(self, tasks: Sequence[Task], pipeline: Pipeline) -> None:
        for task in tasks:
            for block, meetings in task.blocks(_LOAD_BYTES):
                read, met = partial(self._read, task, block), list(filter(None, meetings))
                if len(met) == 1 and met[0][0].layout.shape == block.shape:
                    pipeline.write(met[0][0], read)
                else:
                    array = read(None)
                    for target, key in met:
                        pipeline.write(target, partial(np.copyto, src=array[(*key, ...)]))
                    del array  # It may be a view of a large chunk.
                pipeline.limit(_LOAD_BYTES)  # The workers take one block while we read the next.

    def _read(self, task: Task, block: Layout, out: HostArray | None) -> HostArray:
        path, name = task.file.path, task.stored.name
        with naming(path, name):
            return self._open(path, task.file.stamps[None]).read(name, block, out)

    def _open(self, path: str, stamp: bytes | None) -> reader.Reader:
        if self._reader is None or (self._reader.path, self._reader.stamp) != (path, stamp):
            self.close()
            disk = LocalDisk()
            self._reader = reader.Reader(disk, disk.identify(path), stamp)
        return self._reader


def _expand(path: str) -> Iterable[str]:
    if not patterns.is_pattern(path) or os.path.lexists(path):
        return [path]
    if paths := patterns.expand(path, patterns.names_in):
        return sorted(paths)
    raise FileNotFoundError(errno.ENOENT, no_match(path).capitalize(), path)


def save(
    path: str,
    format: str,
    sections: Iterable[Section],
    tensors: Mapping[str, Backing],
    progress: Progress,
) -> None:
    path = os.path.expanduser(path)
    target = os.path.realpath(path)  # A link stays, and its target changes.
    with naming(path), contextlib.closing(new_draft(target, format)) as draft:
        draft.create(0)
        for member, offset, data in _fetched(_blocks(sections, tensors)):
            draft.write(member, offset, data)
            progress.advance(0 if isinstance(data, bytes) else data.nbytes)
        draft.finish()
        draft.commit()


def _blocks(
    sections: Iterable[Section], tensors: Mapping[str, Backing]
) -> Iterator[tuple[str, int, bytes | Backing]]:
    for member, offset, content in sections:
        if isinstance(content, bytes):
            yield member, offset, content
            continue
        data = content_of(content, tensors)
        for key in blocks(data.layout.shape, BLOCK_BYTES // data.layout.dtype.itemsize):
            block = data.index(key)
            yield member, offset, block
            offset += block.nbytes


def _fetched(
    pieces: Iterator[tuple[str, int, bytes | Backing]],
) -> Iterator[tuple[str, int, bytes | HostArray]]:
    """Downloads several blocks at once, so that small tensors share a round trip."""
    while True:
        batch: list[tuple[str, int, bytes | HostArray]] = []
        pairs, nbytes = [], 0
        for member, offset, block in pieces:
            if isinstance(block, bytes):
                batch.append((member, offset, block))
                nbytes += len(block)
            else:
                array = np.empty(block.layout.shape, block.layout.dtype)
                batch.append((member, offset, array))
                pairs += block.destinations(array)
                nbytes += array.nbytes
            if nbytes > _UNDER_WAY_BYTES - BLOCK_BYTES or len(batch) >= _MAX_BATCH:
                break
        if not batch:
            return
        if pairs:
            transfers.download(pairs)
        yield from batch
