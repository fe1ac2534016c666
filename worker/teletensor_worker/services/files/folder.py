"""The one folder that clients may reach, and the only way to a file in it.

A path is first resolved, links and all, and refused unless it ends inside. The result is then
walked a step at a time with no link followed, so one that is swapped in meanwhile leads nowhere.
"""

import contextlib
import errno
import importlib.util
import io
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from teletensor_protocol.formats import common, draft, patterns
from teletensor_protocol.formats.disk import Disk, check_regular
from teletensor_protocol.formats.store_draft import new_draft
from teletensor_worker.errors import FileError, StartupError

_MAX_PATH_BYTES = 4096
_MAX_SEARCH_COST = 1 << 20  # In names looked at. A search holds up every client.
_FOLDER_COST = 50


def parse_formats(text: str) -> tuple[str, ...]:
    """Reads --data-formats. No library is imported, since only a child process may use them."""
    by_name = {library.name: format for format, library in common.LIBRARIES.items()}
    formats = []
    for name in text.lower().replace(",", " ").split():
        if name not in by_name:
            raise ValueError(f"{name!r} is none of {', '.join(by_name)}")
        if importlib.util.find_spec((library := common.LIBRARIES[by_name[name]]).module) is None:
            raise ValueError(library.cure)
        formats.append(by_name[name])
    return tuple(formats)


class DataDir(Disk):
    """One for the worker. `formats` are those of `common.LIBRARIES` that it serves."""

    def __init__(self, root: Path | None, formats: Collection[str] = ()) -> None:
        self.open_files = self.parsers = 0  # Of all clients.
        self.root = None if root is None else os.path.realpath(os.path.expanduser(root))
        self._formats = formats
        if self.root is not None:
            if os.open not in os.supports_dir_fd:
                raise StartupError("--data-dir cannot be kept safe on this operating system")
            try:
                os.close(os.open(self.root, os.O_DIRECTORY))
            except OSError as error:
                raise StartupError(f"cannot use --data-dir {root}: {error.strerror}") from None

    def check_served(self, format: str) -> None:
        if format in common.LIBRARIES and format not in self._formats:
            name = common.LIBRARIES[format].name
            raise FileError(f"this worker serves {name} files only with --data-formats {name}")

    def open(self, path: str) -> io.FileIO:
        *steps, name = self._resolve(path)
        with self._walked(steps) as folder:
            flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            file = io.FileIO(
                name, opener=lambda _, usual: os.open(name, usual | flags, dir_fd=folder)
            )
        with contextlib.ExitStack() as on_error:
            check_regular(os.fstat(on_error.enter_context(file).fileno()))
            on_error.pop_all()
        return file

    def names_in(self, folder: str) -> dict[str, bool]:
        with self._walked(self._resolve(folder)) as descriptor:
            return patterns.names_in(descriptor)

    def draft(self, path: str, token: bytes) -> draft.Draft:
        *steps, name = self._resolve(path)
        self.check_served(format := draft.format_to_write(path))
        with self._walked(steps) as folder:
            return new_draft(name, format, token, os.dup(folder))

    def find(self, pattern: str) -> set[str]:
        self._check(pattern)
        cost = 0

        def names_in(path: str) -> dict[str, bool]:
            nonlocal cost
            cost += _FOLDER_COST
            if cost > _MAX_SEARCH_COST:
                raise FileError(f"{pattern!r} would search too many files; make it narrower")
            try:
                names = self.names_in(path)
            except PermissionError as error:  # To pass over it might leave rows out.
                raise FileError(f"{path!r}: {error.strerror}") from None
            cost += len(names)
            return names

        return patterns.expand(pattern, names_in)

    def _check(self, path: str) -> str:
        """Refuses what is wrong whatever the disk holds. Returns the root."""
        if self.root is None:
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
        return self.root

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
        assert self.root is not None
        folder = os.open(self.root, os.O_DIRECTORY)
        try:
            for step in steps:
                outer, folder = folder, os.open(step, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)


def _outside(path: str) -> FileError:
    return FileError(f"{path!r} leads outside the worker's --data-dir")
