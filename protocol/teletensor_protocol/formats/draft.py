"""A file that is being written, and that replaces the old one wholly or not at all."""

import abc
import contextlib
import errno
import functools
import io
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import IO

import numpy as np

from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common, hdf5, npy, npz, parquet, safetensors, zarr
from teletensor_protocol.formats.common import FormatError, Part, Section
from teletensor_protocol.formats.disk import check_regular
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.files import TOKEN_BYTES

_PLANS = {
    common.NPY: npy.sections,
    common.NPZ: npz.sections,
    common.SAFETENSORS: safetensors.sections,
    common.HDF5: hdf5.sections,
    common.ZARR: zarr.sections,
}
_OWN_FILES = "/proc/self/fd"


def format_to_write(path: str) -> str:
    format = common.format_of(path)
    if format is None or format not in (*_PLANS, common.PARQUET):
        raise FormatError(
            "its name must end in .npy, .npz or .safetensors, or in .h5, .zarr or .parquet"
        )
    return format


def plan(
    format: str, tensors: Mapping[str, Layout], fetch: Callable[[Part], HostArray]
) -> Iterable[Section]:
    """What to write where. Only a format that encodes the elements calls `fetch`, as it goes."""
    if format == common.PARQUET:
        return parquet.sections(tensors, fetch)
    return _PLANS[format](tensors)


class Draft(abc.ABC):
    """Call `create` or `join`, then `write`, `finish` and `commit`, and `close` whatever happens.

    `path` is relative to the descriptor `folder` if there is one, which the draft takes over. With
    a `token`, the draft has a name made from it, by which other processes can join.
    """

    def __init__(self, path: str, token: bytes = b"", folder: int | None = None) -> None:
        self._folder = folder
        self._path = path
        self._parent = os.path.dirname(path) or "."
        name = f".teletensor-{(token or secrets.token_bytes(TOKEN_BYTES)).hex()}.tmp"
        self._alias = os.path.join(self._parent, name)
        self._is_shared = bool(token)
        self._is_ours = self._is_kept = self._is_closed = False

    @abc.abstractmethod
    def create(self, size: int) -> None: ...

    @abc.abstractmethod
    def join(self) -> None:
        """Raises FileNotFoundError unless this is the folder in which the draft was created."""

    def write(self, member: str, offset: int, data: bytes | HostArray) -> None:
        raw = data if isinstance(data, bytes) else data.ravel().view(np.uint8).data
        self._write(member, offset, memoryview(raw))

    @abc.abstractmethod
    def sync(self) -> None: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Puts all that we wrote safely on disk, which is the slow part of a commit."""

    def commit(self) -> None:
        """The creator's draft takes the old file's place."""
        if self._is_ours:
            self._replace()
            self._sync_folder(self._parent)
        self._is_kept = True

    def close(self) -> None:
        """Throws the draft away, unless it was committed."""
        if not self._is_closed:
            self._clean_up()
            self._is_closed = True
            if self._folder is not None:
                os.close(self._folder)

    @abc.abstractmethod
    def _write(self, member: str, offset: int, data: memoryview) -> None: ...
    @abc.abstractmethod
    def _replace(self) -> None: ...
    @abc.abstractmethod
    def _clean_up(self) -> None: ...

    def _open(self, path: str, flags: int, mode: int = 0o666) -> io.FileIO:
        """No Python runs between getting the descriptor and owning it, so Ctrl-C cannot lose it."""
        flags |= os.O_WRONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)
        opener = functools.partial(os.open, flags=flags, mode=mode, dir_fd=self._folder)
        return next(map(io.FileIO, map(opener, [path]), ["w"]))

    def _look_at_old(self) -> os.stat_result | None:
        try:
            old = os.stat(self._path, dir_fd=self._folder, follow_symlinks=False)
        except FileNotFoundError:
            return None
        if not os.access(self._path, os.W_OK, dir_fd=self._folder):  # Renaming would not ask.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return old

    def _rename(self, source: str, target: str) -> None:
        os.replace(source, target, src_dir_fd=self._folder, dst_dir_fd=self._folder)

    def _sync_folder(self, path: str) -> None:
        if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder.
            return
        opener = functools.partial(os.open, flags=os.O_DIRECTORY, dir_fd=self._folder)
        held: list[int] = []
        try:
            held.extend(map(opener, [path]))  # In one step, as in `_open`.
            os.fsync(held[0])
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
                raise
        finally:
            if held:
                os.close(held[0])


class FileDraft(Draft):
    """Unless it is shared, it has no name where that can be, so even a kill leaves nothing."""

    def __init__(self, path: str, format: str, token: bytes = b"", folder: int | None = None):
        super().__init__(path, token, folder)
        self._format = format
        self._is_nameless = False
        self._old: os.stat_result | None = None
        self._file: IO[bytes] | None = None
        self._zip: npz.ZipWriter | None = None

    def create(self, size: int) -> None:
        self._is_ours = True
        self._old = self._look_at_old()
        if self._old is not None:
            check_regular(self._old)
        mode = 0o666 if self._old is None else self._old.st_mode & 0o666 | 0o600
        self._file = io.BufferedWriter(self._make(mode))
        if self._format == common.NPZ:
            self._zip = npz.ZipWriter(self._file)
        elif self._is_shared:
            # A network file system pads a write past the end, perhaps over another writer's bytes.
            self._file.truncate(size)

    def join(self) -> None:
        self._file = io.BufferedWriter(self._open(self._alias, os.O_NONBLOCK))

    def _write(self, member: str, offset: int, data: memoryview) -> None:
        assert self._file is not None
        if self._zip is not None:
            self._zip.write(member, offset, data)
        elif member:
            raise FormatError("only the creator of a zip archive can write its members")
        else:
            self._file.seek(offset)
            self._file.write(data)

    def sync(self) -> None:
        assert self._file is not None
        self._file.flush()
        os.fsync(self._file.fileno())

    def finish(self) -> None:
        assert self._file is not None
        if self._zip is not None:
            self._zip.close()
        if self._old is not None and hasattr(os, "fchown"):
            for owner in ((-1, self._old.st_gid), (self._old.st_uid, -1)):
                with contextlib.suppress(OSError):  # Few may give a file away.
                    os.fchown(self._file.fileno(), *owner)
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                os.fchmod(self._file.fileno(), self._old.st_mode & 0o777)
        self.sync()

    def _replace(self) -> None:
        assert self._file is not None
        if self._is_nameless:
            # Python follows the link only if given a folder, which an absolute path ignores.
            fd = self._file.fileno()
            os.link(f"{_OWN_FILES}/{fd}", self._alias, src_dir_fd=fd, dst_dir_fd=self._folder)
        self._file.close()
        self._rename(self._alias, self._path)

    def _clean_up(self) -> None:
        try:
            for writer in (self._zip, self._file):
                if writer is not None:
                    with contextlib.suppress(OSError, ValueError):
                        writer.close()
        finally:  # Afterwards, since Windows deletes no open file.
            if not self._is_kept:
                with contextlib.suppress(OSError):
                    os.unlink(self._alias, dir_fd=self._folder)

    def _make(self, mode: int) -> io.FileIO:
        if not self._is_shared and hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_FILES):
            with contextlib.suppress(OSError):  # Any real obstacle is met again below.
                file = self._open(self._parent, os.O_TMPFILE, mode)
                self._is_nameless = True
                return file
        return self._open(self._alias, os.O_CREAT | os.O_EXCL, mode)
