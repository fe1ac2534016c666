"""A file that is being written, and that replaces the old one wholly or not at all."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Mapping
from typing import IO

import numpy as np

from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common, npy, npz, safetensors
from teletensor_protocol.formats.common import FormatError, Section
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.files import TOKEN_BYTES

_PLANS = {
    common.NPY: npy.sections,
    common.NPZ: npz.sections,
    common.SAFETENSORS: safetensors.sections,
}
_OWN_FILES = "/proc/self/fd"


def plan(suffix: str, tensors: Mapping[str, Layout]) -> list[Section]:
    """What to write where, in the file's order."""
    return _PLANS[suffix](tensors)


class Draft:
    """Takes over the descriptor `folder`. Call `create` or `join`, and `close` whatever happens.

    With a `token`, the draft has a name made from it, by which other processes can join. Otherwise
    it has none where the file system allows, so that even a killed process leaves nothing behind.
    """

    def __init__(self, folder: int, name: str, suffix: str, token: bytes = b"") -> None:
        self._folder = folder
        self._name = name
        self._suffix = suffix
        self._is_shared = bool(token)
        self._alias = f".teletensor-{(token or secrets.token_bytes(TOKEN_BYTES)).hex()}.tmp"
        self._is_ours = self._is_nameless = self._is_kept = self._is_closed = False
        self._old: os.stat_result | None = None
        self._file: IO[bytes] | None = None
        self._zip: npz.ZipWriter | None = None

    def create(self, size: int) -> None:
        self._is_ours = True
        self._old = self._look_at_old()
        mode = 0o666 if self._old is None else self._old.st_mode & 0o666 | 0o600
        self._file = open(self._make(mode), "wb")  # noqa: SIM115 (closed by `close`)
        if self._suffix == common.NPZ:
            self._zip = npz.ZipWriter(self._file)
        elif self._is_shared:
            # A network file system pads a write past the end, perhaps over another writer's bytes.
            self._file.truncate(size)

    def join(self) -> None:
        """Raises FileNotFoundError unless this is the folder in which the draft was created."""
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        self._file = open(os.open(self._alias, flags, dir_fd=self._folder), "wb")  # noqa: SIM115

    def write(self, member: str, offset: int, data: bytes | HostArray) -> None:
        assert self._file is not None
        raw = data if isinstance(data, bytes) else data.ravel().view(np.uint8).data
        if self._zip is not None:
            self._zip.write(member, offset, memoryview(raw))
        elif member:
            raise FormatError("only the creator of a zip archive can write its members")
        else:
            self._file.seek(offset)
            self._file.write(raw)

    def sync(self) -> None:
        assert self._file is not None
        self._file.flush()
        os.fsync(self._file.fileno())

    def commit(self) -> None:
        """Puts what we wrote safely on disk. The creator then puts it in the old file's place."""
        assert self._file is not None
        fd, folder = self._file.fileno(), self._folder
        if self._zip is not None:
            self._zip.close()
        if self._old is not None:
            for owner in ((-1, self._old.st_gid), (self._old.st_uid, -1)):
                with contextlib.suppress(OSError):  # Few may give a file away.
                    os.fchown(fd, *owner)
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                os.fchmod(fd, self._old.st_mode & 0o777)
        self.sync()
        if self._is_nameless:
            os.link(f"{_OWN_FILES}/{fd}", self._alias, dst_dir_fd=folder)
        self._file.close()
        if self._is_ours:
            os.replace(self._alias, self._name, src_dir_fd=folder, dst_dir_fd=folder)
            _sync_folder(folder)
        self._is_kept = True

    def close(self) -> None:
        """Throws the draft away, unless it was committed."""
        if self._is_closed:
            return
        if not self._is_kept:
            with contextlib.suppress(OSError):
                os.unlink(self._alias, dir_fd=self._folder)
        for writer in (self._zip, self._file):
            if writer is not None:
                with contextlib.suppress(OSError, ValueError):
                    writer.close()
        self._is_closed = True
        os.close(self._folder)

    def _look_at_old(self) -> os.stat_result | None:
        try:
            old = os.stat(self._name, dir_fd=self._folder, follow_symlinks=False)
        except FileNotFoundError:
            return None
        if stat.S_ISDIR(old.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(old.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        if not os.access(self._name, os.W_OK, dir_fd=self._folder):  # Renaming would not ask.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return old

    def _make(self, mode: int) -> int:
        if not self._is_shared and hasattr(os, "O_TMPFILE") and os.path.isdir(_OWN_FILES):
            with contextlib.suppress(OSError):  # Any real obstacle is met again below.
                fd = os.open(".", os.O_WRONLY | os.O_TMPFILE, mode, dir_fd=self._folder)
                self._is_nameless = True
                return fd
        return os.open(self._alias, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self._folder)


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
            raise
