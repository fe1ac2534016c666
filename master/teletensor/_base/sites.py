"""Numbers the lines of user code that issue ops, so that a late error can point back at one."""

import itertools
import linecache
import os
import sys
from types import FunctionType
from typing import TypeVar

import teletensor_protocol

F = TypeVar("F")

# This package comes first. Some of the protocol's formulas compute on tensors.
_libraries: tuple[str, ...] = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(teletensor_protocol.__file__) + os.sep,
)
_MAX_SITES = 100_000  # Generated code could otherwise add to them for ever.

# A site is a file, a line, and the qualified name of what it called.
_numbers: dict[tuple[str, int, str], int] = {}
_sites: dict[int, tuple[str, int, str]] = {}
_counter = itertools.count(1)


def look_past(folder: str) -> None:
    """Makes the lines of another library count as this package's do, and not as the user's."""
    global _libraries
    _libraries += (folder + os.sep,)


def current(skip: int = 4) -> int:
    """The number of the nearest calling line outside this package, or 0."""
    callee = frame = sys._getframe(skip)  # No op is issued from less deep within the package.
    while (filename := frame.f_code.co_filename).startswith(_libraries) and (back := frame.f_back):
        callee, frame = frame, back
    site = filename, frame.f_lineno, callee.f_code.co_qualname if callee is not frame else ""
    number = _numbers.get(site, 0)
    if not number and len(_sites) < _MAX_SITES:
        number = next(_counter)
        is_ours = callee.f_code.co_filename.startswith(_libraries[0]) and "<" not in site[2]
        _sites[number] = site if is_ours else (*site[:2], "")
        _numbers[site] = number
    return number


def named(name: str, function: F) -> F:
    """Makes a function that was defined within another count as `name` when a user calls it."""
    assert isinstance(function, FunctionType)
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function


def called(number: int) -> str:
    """The name of the function of ours that was called at a site, or nothing."""
    name = _sites[number][2].rpartition(".")[2] if number in _sites else ""
    return name[2:-2] if name.startswith("__") else "" if name.startswith("_") else name


def depth() -> int:
    """The `stacklevel` at which the caller's warning points at that line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_libraries):
        frame, level = frame.f_back, level + 1
    return level


def is_called_by(package: str) -> bool:
    """Whether that line is in a module of `package`."""
    module = sys._getframe(depth() - 1).f_globals.get("__name__")
    return isinstance(module, str) and module.startswith(package + ".")


def describe(number: int) -> str:
    """A line to end an error message with, or nothing."""
    if number not in _sites:
        return ""
    filename, line, _ = _sites[number]
    source = linecache.getline(filename, line).strip()
    return f"\n  issued at {filename}:{line}" + (f": {source}" if source else "")
