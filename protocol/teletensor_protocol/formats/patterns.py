"""Which part files a pattern stands for, and in what order they join.

Unlike `glob`, this reads folders only through a function that it is given, which on a worker keeps
it within --data-dir. And a name that exists stands for itself, whatever characters it has.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

from teletensor_protocol.formats.common import SUFFIXES, format_of

# The names in a folder, each with whether it is a folder itself, and not just a link to one.
Lister: TypeAlias = Callable[[str], dict[str, bool]]


def is_pattern(path: str) -> bool:
    return re.search(r"[*?[]", path) is not None


def natural_key(path: str) -> tuple[list[list[str | int]], str]:
    """Puts part2 before part10, and one folder's files before the next one's."""
    steps = (re.split(r"([0-9]{1,255})", step) for step in os.path.normpath(path).split(os.sep))
    return [[int(run) if at % 2 else run for at, run in enumerate(runs)] for runs in steps], path


def names_in(folder: str | int) -> dict[str, bool]:
    with os.scandir(folder) as entries:
        return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}


def expand(pattern: str, lister: Lister) -> set[str]:
    """The paths that match. Wildcards pass over hidden files.

    They take only the formats in SUFFIXES, unless the pattern ends in another's suffix.
    """

    def listed(folder: str) -> dict[str, bool]:
        try:
            return lister(folder or ".")
        except (FileNotFoundError, NotADirectoryError):
            return {}

    drive, rest = os.path.splitdrive(pattern)
    *steps, last = rest.replace(os.sep, "/").rstrip("/").split("/")
    if last == "**":
        steps, last = [*steps, last], "*"
    folders = {drive + os.sep if rest.startswith(("/", os.sep)) else drive}
    for step in filter(None, steps):
        if step == "**":
            folders = {each for folder in folders for each in _tree(folder, listed)}
        elif is_pattern(step):
            folders = {each for folder in folders for each in _matches(folder, step, listed)}
        else:
            folders = {os.path.join(folder, step) for folder in folders}
    paths = (path for folder in folders for path in _matches(folder, last, listed))
    if format_of(last):
        return set(paths)
    return {path for path in paths if path == pattern or path.lower().endswith(SUFFIXES)}


def _matches(folder: str, step: str, listed: Lister) -> list[str]:
    names = listed(folder)
    if step in names:
        return [os.path.join(folder, step)]
    visible = (name for name in names if step.startswith(".") or not name.startswith("."))
    return [os.path.join(folder, name) for name in visible if fnmatch.fnmatchcase(name, step)]


def _tree(top: str, listed: Lister) -> Iterator[str]:
    folders = [top]
    while folders:
        yield (folder := folders.pop())
        inner = (name for name, is_folder in listed(folder).items() if is_folder)
        folders += (os.path.join(folder, name) for name in inner if not name.startswith("."))
