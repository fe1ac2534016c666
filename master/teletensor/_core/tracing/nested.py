"""Takes tensors and floats out of nested arguments or results, and puts others in their places."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping, MutableSequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from teletensor._base.symbolic import Symbol, exactly
from teletensor._core.dense import Dense
from teletensor._core.tensor import Tensor

_PLAIN = frozenset({int, str, bytes, type(None)})  # None of these equals a value of another.
_DICTS = (dict, OrderedDict, defaultdict)
_MOST_SETTINGS = 256  # More numbers than this are data, given as a list.


class _Identity:
    """Stands for an object that cannot be hashed, and keeps its `id` from being used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def is_sequence(value: object) -> bool:
    kind = type(value)
    return kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


class Flat(NamedTuple):
    key: list[Hashable]  # Equal for arguments that one trace serves.
    tensors: list[Tensor]  # Each object once.
    floats: list[float]
    places: dict[int, int]  # In `tensors`, by `id`.


def flatten(args: tuple[object, ...], kwargs: dict[str, object]) -> Flat:
    lists: Any = [], [], [], {}
    _flatten(args, *lists)
    if kwargs:
        lists[0].append((Flat, *kwargs))
        _flatten(kwargs.values(), *lists)
    return tuple.__new__(Flat, lists)


def _flatten(
    items: Any,
    key: list[Any],
    tensors: list[Tensor],
    floats: list[float],
    places: dict[int, int],
) -> None:
    for item in items:
        kind = type(item)
        if kind is Tensor:
            if id(item) in places:
                key.append((Tensor, places[id(item)]))
                continue
            places[id(item)] = len(tensors)
            tensors.append(item)
            data = item._data
            dtype, _, shape, strides = data.layout
            if type(data) is Dense:
                key.append((data.storage.session, dtype, shape, strides))
            else:
                own = [(p.storage.session, p.layout.shape, p.layout.strides) for p in data.stored]
                key.append((type(data), data.device, data.sharded_dim, dtype, shape, strides, *own))
        elif kind is float or kind is np.float64:
            key.append((kind,))
            floats.append(item)
        elif kind in _PLAIN:
            key.append(item)
        elif is_sequence(item):
            key.append((kind, len(item)))
            _flatten(item, key, tensors, floats, places)
        elif kind in _DICTS:
            key.append((kind, *map(exactly, item)))
            _flatten(item.values(), key, tensors, floats, places)
        else:
            key.append(by_value(item))


def are_tensors_and_settings(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether an op may be traced with these: its key must see each change, and be light."""
    found = (leaf for leaf in leaves((args, kwargs)) if type(leaf) is not Tensor)
    others = list(itertools.islice(found, _MOST_SETTINGS + 1))
    return len(others) <= _MOST_SETTINGS and not any(map(_hides_data, others))


def _hides_data(leaf: object) -> bool:
    """Another library's array, or tensors in a subclass of list or tuple."""
    if isinstance(leaf, list | tuple):
        return any(isinstance(item, Tensor) for item in leaf)
    return hasattr(leaf, "ndim") and not isinstance(leaf, np.ndarray | np.generic | np.dtype | type)


def overlaps(tensors: list[Tensor]) -> Hashable:
    """Which of them reach into each other's bytes."""
    if len(tensors) < 2:
        return ()
    parts = [part for tensor in tensors for part in tensor._data.stored]
    if len({part.storage for part in parts}) == len(parts):
        return ()
    found, first, reach = [], 0, 0
    spans = sorted((id(part.storage), *part.layout.span(), at) for at, part in enumerate(parts))
    for storage, start, stop, at in spans:
        if storage == id(parts[first].storage) and start < reach:
            found.append(frozenset((first, at)))
            reach = max(reach, stop)
        else:
            first, reach = at, stop
    return frozenset(found)


def by_value(item: Any) -> object:
    """Or by identity, if it has no value that we can compare."""
    if isinstance(item, np.ndarray):
        return type(item), item.dtype, item.shape, hashlib.blake2b(item.tobytes()).digest()
    if type(item) is slice:
        return slice, *map(by_value, (item.start, item.stop, item.step))
    if type(item) in (set, frozenset):
        return type(item), frozenset(map(exactly, item))
    if _is_record(item):
        return _inner(item, {})
    if not _has_value(item) and type(item).__weakrefoffset__:
        return weakref.ref(item)  # So that a compiled method does not keep its object alive.
    try:
        hash(item)
    except TypeError:
        seen = {id(item): 0}
        return _Identity(item), *(_inner(each, seen) for each in _contents(item))
    return exactly(item)


def _has_value(item: object) -> bool:
    return cast(object, type(item).__eq__) is not object.__eq__


def _is_record(item: object) -> bool:
    return dataclasses.is_dataclass(item) and _has_value(item)


def _contents(item: Any) -> list[object]:
    """Of something that may be changed between calls, such as a deque or a namespace."""
    if _is_record(item):
        return [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    if isinstance(item, Mapping):
        return [*item, *item.values()]
    if isinstance(item, MutableSequence | tuple):
        return list(item)
    return list(getattr(item, "__dict__", {}).values())


def _inner(item: object, seen: dict[int, int]) -> object:
    """For what lies in an argument that is passed on as it is. A tensor there is captured."""
    if isinstance(item, int | float | complex | str | np.generic | None):
        return exactly(item)
    if isinstance(item, np.ndarray | slice | set | frozenset):
        return by_value(item)
    if not (is_sequence(item) or type(item) in (*_DICTS, SimpleNamespace) or _is_record(item)):
        return _Identity(item)
    if id(item) in seen:  # It may hold itself.
        return seen[id(item)]
    seen[id(item)] = len(seen)
    names = tuple(vars(item)) if type(item) is SimpleNamespace else ()
    return type(item), names, *(_inner(each, seen) for each in _contents(item))


def rebuilt(value: Any, items: list[Any]) -> Any:
    """A container like `value`, with other items."""
    kind = type(value)
    if kind in _DICTS:
        result = value.copy()
        result.update(zip(value, items, strict=True))
        return result
    return kind(items) if kind is tuple or kind is list else kind(*items)


def children(value: Any) -> list[Any] | None:
    """None unless it is a container."""
    if type(value) in _DICTS:
        return list(value.values())
    return list(value) if is_sequence(value) else None


def leaves(value: object) -> Iterator[Any]:
    if (items := children(value)) is None:
        yield value
    else:
        for item in items:
            yield from leaves(item)


def replaced(value: object, new_leaves: Iterator[object]) -> Any:
    if (items := children(value)) is None:
        return next(new_leaves)
    return rebuilt(value, [replaced(item, new_leaves) for item in items])


def unwrapped(value: object) -> object:
    return value.tape.values[value.place] if type(value) is Symbol else value
