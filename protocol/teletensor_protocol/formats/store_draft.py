"""A Zarr store that is being written: a hidden folder, which then changes places with the old."""

import contextlib
import ctypes
import errno
import io
import os
import re
import shutil
import sys

from teletensor_protocol.formats import common, zarr
from teletensor_protocol.formats.common import FormatError
from teletensor_protocol.formats.disk import ZARR_METADATA
from teletensor_protocol.formats.draft import Draft, FileDraft

_MEMBER = re.compile(r"(?:(.+)/)?(?:zarr\.json|c|[0-9]+)", re.DOTALL)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def new_draft(path: str, format: str, token: bytes = b"", folder: int | None = None) -> Draft:
    if format == common.ZARR:
        return StoreDraft(path, token, folder)
    return FileDraft(path, format, token, folder)


class StoreDraft(Draft):
    def __init__(self, path: str, token: bytes, folder: int | None) -> None:
        super().__init__(path, token, folder)
        self._folders = {self._alias}
        self._member: tuple[str, io.BufferedWriter] | None = None

    def create(self, size: int) -> None:
        self._is_ours = True
        old = self._check_old()
        mode = 0o777 if old is None else old.st_mode & 0o777 | 0o700
        os.mkdir(self._alias, mode, dir_fd=self._folder)

    def join(self) -> None:
        os.stat(self._alias, dir_fd=self._folder)

    def _write(self, member: str, offset: int, data: memoryview) -> None:
        if self._member is None or self._member[0] != member:
            self.sync()
            self._member = member, io.BufferedWriter(self._open(self._place(member), os.O_CREAT))
        self._member[1].seek(offset)
        self._member[1].write(data)

    def _place(self, member: str) -> str:
        """Makes the folders that lead to it."""
        if (match := _MEMBER.fullmatch(member)) is None:
            raise FormatError(f"a Zarr store has no file {member[:100]!r}")
        if match[1]:
            zarr.check_name(match[1])
        path = self._alias
        for step in member.split("/")[:-1]:
            path = os.path.join(path, step)
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, dir_fd=self._folder)
            self._folders.add(path)
        return os.path.join(self._alias, member)

    def sync(self) -> None:
        if self._member is not None:
            with self._member[1] as file:
                self._member = None
                file.flush()
                os.fsync(file.fileno())

    def finish(self) -> None:
        self.sync()
        for folder in self._folders:
            self._sync_folder(folder)

    def _check_old(self) -> os.stat_result | None:
        old = self._look_at_old()
        if old is None or any(self._exists(os.path.join(self._path, n)) for n in ZARR_METADATA):
            return old
        raise OSError(errno.EEXIST, "It exists, and a Zarr save replaces only a Zarr store")

    def _exists(self, path: str) -> bool:
        return os.access(path, os.F_OK, dir_fd=self._folder)

    def _replace(self) -> None:
        if self._check_old() is None:
            self._rename(self._alias, self._path)
        elif not self._exchange():
            aside = self._alias + ".old"
            try:
                self._rename(self._path, aside)
                self._rename(self._alias, self._path)
            finally:  # The old store goes where `_clean_up` finds it, or back.
                if self._exists(aside):
                    self._rename(aside, self._alias if self._exists(self._path) else self._path)

    def _exchange(self) -> bool:
        """In one step, which only Linux's local file systems offer."""
        rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
        folder = _AT_FDCWD if self._folder is None else self._folder
        new, old = os.fsencode(self._alias), os.fsencode(self._path)
        return rename is not None and rename(folder, new, folder, old, _RENAME_EXCHANGE) == 0

    def _clean_up(self) -> None:
        if self._member is not None:
            with contextlib.suppress(OSError):
                self._member[1].close()
        if self._is_ours or not self._is_kept:  # After a commit, the old store has the alias.
            shutil.rmtree(self._alias, ignore_errors=True, dir_fd=self._folder)
