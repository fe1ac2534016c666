"""The files in a `--state-dir`. docs/storage.md describes them.

A version exists from the moment that its record is renamed into place, which is after its data and
the record have been synced. It ends when the record is removed. So whatever a kill leaves beside
the records is rubbish, and is removed at the next start.
"""

import contextlib
import errno
import hashlib
import logging
import os
import re
import secrets
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from teletensor_protocol import codec, schema
from teletensor_protocol.messages.published import WORKER_ID_BYTES
from teletensor_worker.errors import FileError, StartupError
from teletensor_worker.services.published.records import Index, Record

log = logging.getLogger(__name__)

FORMAT = 2

_RECORD = re.compile(r"([0-9a-f]{32})\.([0-9a-f]{32})\.([0-9]{1,19})\.(committed|settled)")
_NON_RECORD = re.compile(r"[0-9a-f]{32}\.[0-9a-f]{32}\.(data|log|[0-9]+\.partial)")
_CHECKSUM_BYTES = 4
_SLOW_TO_FREE_BYTES = 64 << 20


class DiskFullError(FileError):
    pass


def key_of(name: str) -> str:
    """Stands for a name in file names, and so still tells whose a damaged record is."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


@contextlib.contextmanager
def _reporting(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else FileError
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class DataFile:
    """It is opened for each use, so that any number of them can wait their turn."""

    def __init__(self, path: Path, *, exists: bool) -> None:
        self.path = path
        self.is_ours = exists

    def create(self) -> None:
        with _reporting("write", self.path):
            self.path.touch(0o600, exist_ok=False)
        self.is_ours = True

    def write(self, position: int, data: bytes | memoryview) -> None:
        with _reporting("write", self.path), open(self.path, "r+b") as file:
            file.seek(position)
            file.write(data)

    def sync(self) -> None:
        with _reporting("write", self.path):
            _sync(self.path)

    def check_size(self, nbytes: int) -> None:
        with _reporting("read", self.path):
            size = self.path.stat().st_size
        if size != nbytes:
            raise FileError(f"{self.path} is damaged: it has {size} bytes, not {nbytes}")

    def read(self, position: int, nbytes: int) -> bytes:
        with _reporting("read", self.path), open(self.path, "rb") as file:
            file.seek(position)
            data = file.read(nbytes)
        if len(data) < nbytes:
            raise FileError(f"{self.path} is damaged: it ends early")
        return data

    def remove(self, *, wait: bool = False) -> None:
        """The system frees a file's blocks at its last close, which another thread can wait for."""
        if not self.is_ours:
            return
        self.is_ours = False
        try:
            if not wait and self.path.stat().st_size >= _SLOW_TO_FREE_BYTES:
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    self.path.unlink()
                finally:
                    threading.Thread(target=os.close, args=(descriptor,), daemon=True).start()
            else:
                self.path.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("cannot remove %s: %s", self.path, error.strerror)


class Files:
    """A data file and its log, which last as long as some version holds them."""

    def __init__(self, stem: Path, id: bytes, *, exist: bool) -> None:
        self.id = id
        self.data = DataFile(Path(f"{stem}.data"), exists=exist)
        self.log = DataFile(Path(f"{stem}.log"), exists=exist and Path(f"{stem}.log").exists())
        self.log_end = 0
        self._holders = 0

    @property
    def is_intact(self) -> bool:
        return self.data.is_ours

    def hold(self) -> Self:
        self._holders += 1
        return self

    def drop(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.remove()

    def remove(self, *, wait: bool = False) -> None:
        self.log.remove(wait=wait)
        self.data.remove(wait=wait)

    def reserve(self, nbytes: int) -> range:
        """A place in the log."""
        if not self.log.is_ours:
            self.log.create()
        self.log_end += nbytes
        return range(self.log_end - nbytes, self.log_end)

    def give_back(self, place: range) -> None:
        """A place in the middle of the log stays there, unused, until the log is folded."""
        if place.stop == self.log_end:
            self.log_end = place.start
            self.trim_log()

    def trim_log(self) -> None:
        if not self.log_end:
            self.log.remove()
        with contextlib.suppress(OSError):
            if self.log.path.stat().st_size > self.log_end:
                os.truncate(self.log.path, self.log_end)


class RecordFile:
    def __init__(self, folder: Path, key: str, id: bytes, number: int, is_settled: bool) -> None:
        self.key, self.id, self.number, self.is_settled = key, id, number, is_settled
        self._folder = folder

    @property
    def path(self) -> Path:
        return self._path("settled" if self.is_settled else "committed")

    def write(self, record: Record) -> None:
        body, partial = record.pack(), self._path("partial")
        with _reporting("write", self.path):
            try:
                with open(partial, "wb", opener=_private) as file:
                    file.write(_checksum(body) + body)
                _sync(partial)
                _sync(self._folder)  # The data file's name must get there before the record's.
                partial.rename(self.path)
                _sync(self._folder)
            except OSError:
                for path in (partial, self.path):
                    with contextlib.suppress(OSError):
                        path.unlink()
                raise

    def read(self) -> Record:
        with _reporting("read", self.path):
            data = self.path.read_bytes()
        checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        try:
            if checksum != _checksum(body):
                raise ValueError("its checksum is wrong")
            record: Record = schema.parser(Record)(codec.unpack(body))
            found = key_of(record.name), record.version.id, record.version.number
            if found != (self.key, self.id, self.number):
                raise ValueError("it belongs to another version")
            extents, parts = record.data or Index((), ())
            if {part.extent for part in parts} != set(range(len(extents))) or any(
                stored.layout.check() > extents[extent].nbytes for extent, stored in parts
            ):
                raise ValueError("its views do not fit its data")
        except ValueError as error:
            raise FileError(f"{self.path} is damaged: {error}") from None
        return record

    def settle(self) -> None:
        """By its name alone, so that it needs no space."""
        with _reporting("rename", self.path):
            if not self.is_settled:
                self.path.rename(self._path("settled"))
                self.is_settled = True
            _sync(self._folder)

    def remove(self) -> None:
        with _reporting("remove", self.path):
            self.path.unlink(missing_ok=True)
            _sync(self._folder)

    def _path(self, suffix: str) -> Path:
        return self._folder / f"{self.key}.{self.id.hex()}.{self.number}.{suffix}"


def _is_loose(name: str, key: str = "") -> bool:
    return name.startswith(key) and bool(_NON_RECORD.fullmatch(name))


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


class StateDir:
    """Locked for as long as this object lives. Files that are not ours are left alone."""

    def __init__(self, path: Path) -> None:
        try:
            self.path = path.expanduser().absolute()
            self._make()
            self._check_format()  # First, since even the lock would be a change.
            self.identity = self._lock()
            self._check_format()
            (self.path / "format-1").touch(0o600)
            self._is_format_2 = (self.path / "format-2").exists()
            _sync(self.path)
            if not os.access(self.path, os.W_OK):
                raise StartupError(f"--state-dir {path} is read-only")
            self.found = self._scan()
        except (OSError, RuntimeError) as error:  # The latter for a `~user` who does not exist.
            raise StartupError(f"cannot use --state-dir {path}: {error}") from None

    def files(self, key: str, id: bytes, *, exist: bool) -> Files:
        return Files(self.path / f"{key}.{id.hex()}", id, exist=exist)

    def record_file(self, key: str, id: bytes, number: int) -> RecordFile:
        return RecordFile(self.path, key, id, number, is_settled=False)

    def upgrade(self) -> None:
        """Comes before anything that a release which reads only format 1 would misread."""
        if not self._is_format_2:
            with _reporting("write", marker := self.path / "format-2"):
                marker.touch(0o600)
                _sync(self.path)
            self._is_format_2 = True

    def files_under(self, key: str) -> list[Files]:
        ids = {name.split(".")[1] for name in os.listdir(self.path) if _is_loose(name, key)}
        return [self.files(key, bytes.fromhex(id), exist=True) for id in ids]

    def sweep(self, wanted: Iterable[Files]) -> None:
        """Removes what a kill has left behind."""
        kept = {file.path.name for each in wanted for file in (each.data, each.log)}
        for name in os.listdir(self.path):
            if _is_loose(name) and name not in kept:
                DataFile(self.path / name, exists=True).remove(wait=True)

    def _make(self) -> None:
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        for folder in missing:
            _sync(folder.parent)

    def _check_format(self) -> None:
        for name in os.listdir(self.path):
            if (match := re.fullmatch(r"format-([0-9]+)", name)) and int(match[1]) > FORMAT:
                raise StartupError(
                    f"--state-dir {self.path} is in format {match[1]}, and this release reads only "
                    f"formats 1 to {FORMAT}; upgrade teletensor, or give another folder"
                )

    def _lock(self) -> bytes:
        """Returns an id that survives a restart, and that a copy of the folder does not have."""
        import fcntl  # Windows has none, and no --state-dir.

        descriptor = _private(str(self.path / "lock"), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise StartupError(
                f"--state-dir {self.path} is in use by another worker; each needs its own"
            ) from None
        weakref.finalize(self, os.close, descriptor).atexit = False
        if not (seed := os.read(descriptor, 64)):
            seed = secrets.token_hex(16).encode()
            with contextlib.suppress(OSError):  # A full disk must not keep us from serving it.
                os.write(descriptor, seed)
                os.fsync(descriptor)
        seed += str(os.fstat(descriptor).st_ino).encode()
        return hashlib.sha256(seed).digest()[:WORKER_ID_BYTES]

    def _scan(self) -> list[RecordFile]:
        matches = [match for name in os.listdir(self.path) if (match := _RECORD.fullmatch(name))]
        return [
            RecordFile(self.path, key, bytes.fromhex(id), int(number), state == "settled")
            for key, id, number, state in (match.groups() for match in matches)
        ]
