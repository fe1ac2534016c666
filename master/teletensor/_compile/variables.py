"""The closure variables and globals that a function names, whose values its traces depend on.

The items of a short list or dict count as variables of their own.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._base.symbolic import exactly
from teletensor._core.backing import Backing
from teletensor._core.tensor import Tensor
from teletensor._core.tracing import nested

_UNSET = object()
_BY_VALUE = (int, float, complex, str, bytes, np.generic, np.dtype, types.NoneType)
_MAX_ITEMS = 1024  # In one variable, at any depth.
_GLOBAL_USES = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    container: int = 0  # The `id` of the list or the dict that it is part of.


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _item(items: Sequence[object], at: int) -> object:
    return items[at] if at < len(items) else _UNSET


def _with_items(variable: Variable) -> list[Variable]:
    found, seen = [variable], set()
    for name, read, _ in found:  # It grows as we go.
        value = read()
        if not isinstance(value, list | tuple | dict) or id(value) in seen:
            continue
        if len(found) + len(value) > _MAX_ITEMS:
            continue
        seen.add(owner := id(value))
        found.append(Variable(f"len({name})", value.__len__, owner))
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if isinstance(value, dict):
                get = functools.partial(value.get, key, _UNSET)
            else:
                get = functools.partial(_item, value, key)
            found.append(Variable(f"{name}[{key!r}]", get, owner))
    return found


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """With those of the lambdas, comprehensions and functions inside it."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname in _GLOBAL_USES}
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(names.union(*inner))


def _functions(value: object) -> Iterator[types.FunctionType]:
    """The Python functions that calling `value` starts in, and those that come with it."""
    if isinstance(value, types.FunctionType):
        yield value
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from (each for each in defaults if isinstance(each, types.FunctionType))
    elif isinstance(value, types.MethodType):
        yield from _functions(value.__func__)
    elif isinstance(value, functools.partial):
        for each in (value.func, *value.args, *value.keywords.values()):
            yield from _functions(each)
    elif callable(value) and not isinstance(value, type):
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        call = wrapped or type(value).__call__
        if wrapped or isinstance(call, types.FunctionType):
            yield from _functions(call)


def _is_library(function: types.FunctionType, own_package: str) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package == "teletensor":
        return True
    return package != own_package and function.__code__.co_filename.startswith(_LIBRARIES)


def named_by(root: object, arguments: Iterable[object]) -> list[Variable]:
    """Follows the user's functions among them and the arguments, whose variables count too."""
    found: dict[Hashable, list[Variable]] = {}
    pending = list(_functions(root))
    own_package = str(getattr(root, "__module__", "")).partition(".")[0]
    passed = (function for each in arguments for function in _functions(each))
    pending += [function for function in passed if not _is_library(function, own_package)]
    seen = set(pending)
    while pending:
        function = pending.pop()
        code, space = function.__code__, function.__globals__
        variables: dict[Hashable, Variable] = {
            id(cell): Variable(name, functools.partial(_contents, cell))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        if not _is_library(function, own_package):  # A decorator's closure leads back to the user.
            for name in sorted(_global_names(code)):
                variables[id(space), name] = Variable(
                    name, functools.partial(space.get, name, _UNSET)
                )
        new = {key: _with_items(each) for key, each in variables.items() if key not in found}
        found |= new
        for variable in itertools.chain(*new.values()):
            for each in _functions(variable.read()):
                if each not in seen and not _is_library(each, own_package):
                    seen.add(each)
                    pending.append(each)
    return list(itertools.chain(*found.values()))


def _state(value: object) -> object:
    """A tensor gets a new backing when its shape or its storage changes."""
    return value._data if type(value) is Tensor else value


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, _BY_VALUE)


def _are_equal(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_are_equal, old, new))
    if isinstance(old, Backing):
        return old.is_same(new)
    return isinstance(old, _BY_VALUE) and exactly(old) == exactly(new)


def fingerprint(variables: list[Variable]) -> Hashable:
    """Equal for two moments at which they are probably the same. It keeps no tensor alive."""

    def mark(value: object) -> Hashable:
        if type(value) is Tensor and not value.is_sparse:
            return tuple(part.storage.id for part in value._data.stored)
        return value if _is_plain(value) else id(value)

    return tuple(mark(read()) for _, read, _ in variables)


class Snapshot:
    """The values that they had at one moment. Objects count by identity."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._seen = [(variable, _state(variable.read())) for variable in variables]
        self._checks = [(variable.read, old) for variable, old in self._seen]

    def hold(self) -> bool:
        for read, old in self._checks:
            if (new := read()) is not old and not _are_equal(old, _state(new)):
                return False
        return True

    def _changes(self) -> list[tuple[Variable, Any]]:
        return [(v, old) for v, old in self._seen if not _are_equal(old, _state(v.read()))]

    def are_obsolete(self) -> bool:
        """A flag may be set back, but a tensor or a model that was replaced should be freed."""
        return not all(_is_plain(old) for _, old in self._changes())

    def assigned_tensor(self) -> str | None:
        """The name of a variable that has been given another tensor since."""
        for variable, _ in self._changes():
            if any(type(leaf) is Tensor for leaf in nested.leaves(variable.read())):
                return variable.name
        return None

    def after_call(self, variables: Iterable[Variable]) -> Snapshot:
        """A new one, without the counts and logs that the function keeps in containers."""
        changes = self._changes()
        counters = {v.name: v.container for v, old in changes if v.container and type(old) is int}
        logs = {container for name, container in counters.items() if name.startswith("len(")}
        return Snapshot(v for v in variables if v.name not in counters and v.container not in logs)
