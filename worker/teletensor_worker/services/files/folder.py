"""The one folder that clients may reach, and the only way to a file in it.

A path is first resolved, links and all, and refused unless it ends inside. The result is then
walked a step at a time with no link followed, so one that is swapped in meanwhile leads nowhere.
"""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path

from teletensor_protocol.formats import common, patterns, reader
from teletensor_protocol.formats.draft import Draft
from teletensor_worker.errors import FileError, StartupError

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_MAX_PATH_BYTES = 4096
_MAX_SEARCH_COST = 1 << 20  # In names looked at. A search holds up every client.
_FOLDER_COST = 50


class DataDir:
    """One for the worker."""

    def __init__(self, root: Path | None) -> None:
        self.open_files = 0  # Of all clients.
        self._root = None if root is None else os.path.realpath(os.path.expanduser(root))
        if self._root is not None:
            try:
                os.close(os.open(self._root, _FOLDER))
            except OSError as error:
                raise StartupError(f"cannot use --data-dir {root}: {error.strerror}") from None

    def open(self, path: str) -> io.FileIO:
        *steps, name = self._resolve(path)
        common.suffix_of(path)
        with self._walked(steps) as folder:
            return reader.open_file(name, folder, os.O_NOFOLLOW)

    def draft(self, path: str, token: bytes) -> Draft:
        *steps, name = self._resolve(path)
        suffix = common.suffix_of(path)
        with self._walked(steps) as folder:
            return Draft(os.dup(folder), name, suffix, token)

    def find(self, pattern: str) -> set[str]:
        self._check(pattern)
        cost = 0

        def names_in(path: str) -> dict[str, bool]:
            nonlocal cost
            cost += _FOLDER_COST
            if cost > _MAX_SEARCH_COST:
                raise FileError(f"{pattern!r} would search too many files; make it narrower")
            try:
                with self._walked(self._resolve(path)) as folder:
                    names = patterns.names_in(folder)
            except PermissionError as error:  # To pass over it might leave rows out.
                raise FileError(f"{path!r}: {error.strerror}") from None
            cost += len(names)
            return names

        return patterns.expand(pattern, names_in)

    def _check(self, path: str) -> str:
        """Refuses what is wrong whatever the disk holds. Returns the root."""
        if self._root is None:
            raise FileError("this worker was started without --data-dir, so it serves no files")
        if len(os.fsencode(path)) > _MAX_PATH_BYTES:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        if "\0" in path:
            raise OSError(errno.EINVAL, "A path cannot have a null byte")
        if os.path.isabs(path):
            raise FileError(
                f"{path!r} is absolute, but must be relative to the worker's --data-dir"
            )
        if os.path.normpath(path).split("/")[0] == "..":
            raise _outside(path)
        return self._root

    def _resolve(self, path: str) -> list[str]:
        """The steps from the root, none of which is a link or `..`."""
        root = self._check(path)
        try:
            real = Path(os.path.realpath(os.path.join(root, path)))
        except RecursionError:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP)) from None
        if not real.is_relative_to(root):
            raise _outside(path)
        return list(real.relative_to(root).parts) or ["."]

    @contextlib.contextmanager
    def _walked(self, steps: list[str]) -> Iterator[int]:
        assert self._root is not None
        folder = os.open(self._root, _FOLDER)
        try:
            for step in steps:
                outer, folder = folder, os.open(step, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)


def _outside(path: str) -> FileError:
    return FileError(f"{path!r} leads outside the worker's --data-dir")
