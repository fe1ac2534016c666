"""Numbers the lines of user code that issue ops, so that a late error can point back at one."""

import itertools
import linecache
import os
import sys

_libraries: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)
_MAX_SITES = 100_000  # Generated code could otherwise add to them for ever.

_numbers: dict[tuple[str, int], int] = {}
_sites: dict[int, tuple[str, int]] = {}
_counter = itertools.count(1)


def look_past(folder: str) -> None:
    """Makes the lines of another library count as this package's do, and not as the user's."""
    global _libraries
    _libraries += (folder + os.sep,)


def current(skip: int = 4) -> int:
    """The number of the nearest calling line outside this package, or 0."""
    frame = sys._getframe(skip)  # No op is issued from less deep within the package.
    while (filename := frame.f_code.co_filename).startswith(_libraries) and (back := frame.f_back):
        frame = back
    site = filename, frame.f_lineno
    number = _numbers.get(site, 0)
    if not number and len(_sites) < _MAX_SITES:
        number = next(_counter)
        _sites[number] = site
        _numbers[site] = number
    return number


def depth() -> int:
    """The `stacklevel` at which the caller's warning points at that line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_libraries):
        frame, level = frame.f_back, level + 1
    return level


def describe(number: int) -> str:
    """A line to end an error message with, or nothing."""
    if number not in _sites:
        return ""
    filename, line = _sites[number]
    source = linecache.getline(filename, line).strip()
    return f"\n  issued at {filename}:{line}" + (f": {source}" if source else "")
