"""One client's open files. A request that fails closes its file, so no half-written one commits."""

import contextlib
import operator
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.formats.common import LIBRARIES, FormatError
from teletensor_protocol.formats.disk import UnknownFormatError
from teletensor_protocol.formats.draft import Draft
from teletensor_protocol.formats.reader import Reader
from teletensor_protocol.messages import files
from teletensor_worker.errors import BadValueError, FileError, InvalidError, MissingError
from teletensor_worker.executor.plan import Planner
from teletensor_worker.executor.service import Service
from teletensor_worker.runtime.storages import Storages
from teletensor_worker.services.files.folder import DataDir
from teletensor_worker.services.files.isolation import IsolatedReader, Parser

T = TypeVar("T")

_MAX_CLIENT_FILES = 128
_MAX_WORKER_FILES = 256  # A draft takes two descriptors, of the 1,024 that a process often gets.
_PAGE_BYTES = limits.MAX_HEADER_BYTES // 2
_PAGE_PATHS = 1 << 14
_PAGE_TENSORS = 256
_SYNC_BYTES = 32 << 20  # So that the last sync does not hold up all clients for long.


@dataclass
class _Open:
    path: str
    file: Reader | IsolatedReader | Draft
    unsynced: int = 0
    finished_at: tuple[float, float] | None = None


class FileService(Service):
    requests = files.Request

    def __init__(self, folder: DataDir, storages: Storages, planner: Planner) -> None:
        self._folder = folder
        self._storages = storages
        self._planner = planner
        self._open: dict[int, _Open] = {}
        self._parser = Parser(folder)

    def written(self, request: files.Request) -> tuple[int, ...]:
        return (request.storage,) if isinstance(request, files.ReadFile) else ()

    def close(self) -> None:
        self._parser.stop()
        for handle in list(self._open):
            self._close(handle)

    def serve(self, request: files.Request) -> m.Result:
        try:
            return self._serve(request)
        finally:
            if not self._parser.open:
                self._parser.stop()

    def _serve(self, request: files.Request) -> m.Result:
        if isinstance(request, files.FindFiles):
            with _blaming(os.fsdecode(request.pattern)):
                return self._find(request)
        if isinstance(request, files.CloseFile):
            self._close(request.handle)
            return m.Done()
        try:
            if isinstance(request, files.OpenFile | files.CreateFile | files.JoinFile):
                path = os.fsdecode(request.path)
                with _blaming(path):
                    return self._start(request, path)
            if request.handle not in self._open:
                raise InvalidError(f"this client has no file {request.handle}")
            entry = self._open[request.handle]
            with _blaming(entry.path, request.name if isinstance(request, files.ReadFile) else ""):
                if isinstance(request, files.CommitFile) and request.seconds is not None:
                    return m.Scalar.of(
                        np.int64(self._commit_within(request.handle, request.seconds))
                    )
                entry.finished_at = None
                self._use(request, entry)
            return m.Done()
        except Exception:
            self._close(request.handle)
            raise

    def _find(self, request: files.FindFiles) -> files.FoundFiles:
        found = map(os.fsencode, self._folder.find(os.fsdecode(request.pattern)))
        paths = sorted(path for path in found if path > request.after)
        page = _page(paths[:_PAGE_PATHS])
        return files.FoundFiles(page, len(page) < len(paths))

    def _start(
        self, request: files.OpenFile | files.CreateFile | files.JoinFile, path: str
    ) -> m.Result:
        if isinstance(request, files.OpenFile):
            if request.first < 0:
                raise InvalidError("the first tensor's number is negative")
            reader = self._reader(request.handle, path, request.stamp)
            tensors = _page(reader.describe_some(request.first, _PAGE_TENSORS))
            return files.FileContents(reader.stamp, reader.digest(), reader.count, tensors)
        creates = isinstance(request, files.CreateFile)
        if len(request.token) != files.TOKEN_BYTES and (request.token or not creates):
            raise InvalidError(f"a token has {files.TOKEN_BYTES} bytes")
        self._make_room(request.handle)
        draft = self._folder.draft(path, request.token)
        self._keep(request.handle, path, draft)
        if isinstance(request, files.CreateFile):
            draft.create(_checked_offset(request.size))
        else:
            draft.join()
        return m.Done()

    def _reader(self, handle: int, path: str, stamp: bytes) -> Reader | IsolatedReader:
        held = self._open[handle].file if handle in self._open else None
        if isinstance(held, Reader | IsolatedReader) and (held.path, held.stamp) == (path, stamp):
            held.check_current()
            return held
        self._make_room(handle)
        source = self._folder.identify(path)
        self._folder.check_served(source.format)
        reader = (
            IsolatedReader(self._parser, source, stamp)
            if source.format in LIBRARIES
            else Reader(self._folder, source, stamp)
        )
        self._keep(handle, path, reader)
        return reader

    def _use(self, request: files.Request, entry: _Open) -> None:
        match request, entry.file:
            case files.ReadFile() as read, Reader() | IsolatedReader() as reader:
                self._read(read, reader)
            case files.SkipFile(_, name, element), Reader() as reader:
                reader.skip(name, element)
            case files.WriteFileHeader(_, member, offset, data), Draft() as draft:
                draft.write(member, _checked_offset(offset), data)
            case files.WriteFile() as write, Draft() as draft:
                self._write(write, draft)
                entry.unsynced += write.layout.nbytes
                if entry.unsynced >= _SYNC_BYTES:
                    entry.unsynced = 0
                    draft.sync()
            case files.CommitFile(handle), Draft() as draft:
                draft.finish()
                draft.commit()
                self._close(handle)
            case _:
                raise InvalidError("the file is not open for that")

    def _commit_within(self, handle: int, seconds: float) -> bool:
        entry = self._open[handle]
        if not isinstance(entry.file, Draft):
            raise InvalidError("the file is not open for that")
        since = entry.finished_at
        if since and max(map(operator.sub, _clocks(), since)) <= seconds:
            entry.file.commit()
            self._close(handle)
            return True
        entry.file.finish()
        entry.finished_at = _clocks()
        return False

    def _read(self, request: files.ReadFile, reader: Reader | IsolatedReader) -> None:
        _, name, source, number, layout = request
        view = self._planner.view(layout)
        storage = self._storages.writable(number, view.needs)
        if (source.dtype, source.shape) != (layout.dtype, layout.shape) or layout.overlaps_itself():
            raise InvalidError("the view does not fit the block, or its elements overlap")
        data = np.asarray(reader.read(name, source), order="C")
        self._planner.backend.upload(view.over(storage.buffer), data)

    def _write(self, request: files.WriteFile, draft: Draft) -> None:
        _, member, offset, number, layout = request
        view = self._planner.view(layout)
        if layout.nbytes > files.MAX_BLOCK_BYTES:
            raise InvalidError(f"a block has at most {files.MAX_BLOCK_BYTES} bytes")
        array = view.over(self._storages.usable(number, view.needs).buffer)
        draft.write(member, _checked_offset(offset), self._planner.backend.download(array))

    def _make_room(self, handle: int) -> None:
        self._close(handle)
        if len(self._open) >= _MAX_CLIENT_FILES or self._folder.open_files >= _MAX_WORKER_FILES:
            raise FileError("too many loads and saves are under way on this worker")

    def _keep(self, handle: int, path: str, file: Reader | IsolatedReader | Draft) -> None:
        self._open[handle] = _Open(path, file)
        self._folder.open_files += 1

    def _close(self, handle: int) -> None:
        if entry := self._open.pop(handle, None):
            self._folder.open_files -= 1
            with contextlib.suppress(OSError, ValueError):
                entry.file.close()


def _clocks() -> tuple[float, float]:
    """The first stands still while the machine sleeps, and the second can be set back."""
    return time.monotonic(), time.time()


@contextlib.contextmanager
def _blaming(path: str, name: str = "") -> Iterator[None]:
    """Names the file as the client does, which tells it nothing of where the folder is."""
    try:
        yield
    except FileNotFoundError as error:
        raise MissingError(f"{path!r}: {error.strerror}") from None
    except UnknownFormatError as error:  # Another worker may have such a folder.
        raise MissingError(f"{path!r}: {error}") from None
    except OSError as error:
        raise FileError(f"{path!r}: {error.strerror}") from None
    except FormatError as error:
        where = f"{name[:200]!r} in {path!r}" if name else repr(path)
        raise BadValueError(f"{where}: {error}") from None
    except ValueError as error:
        raise InvalidError(str(error)) from None


def _checked_offset(offset: int) -> int:
    if not 0 <= offset <= limits.MAX_BYTES - files.MAX_BLOCK_BYTES:
        raise InvalidError(f"no file has a byte {offset}")
    return offset


def _page(items: Iterable[T]) -> tuple[T, ...]:
    """As many as fit in an answer."""
    page: list[T] = []
    room = _PAGE_BYTES
    for item in items:
        room -= len(codec.pack(item))
        if room < 0 and not page:
            raise FormatError("a name in it is too long")
        if room < 0:
            break
        page.append(item)
    return tuple(page)
