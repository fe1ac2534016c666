"""A call with `out=` runs as a program, whose worker then has the last step write straight there.

Run plainly, a function makes its results and `deliver` copies them. That is what a worker with no
programs gets, and the outcome is the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor._base import args as arguments
from teletensor._client import recording
from teletensor._core import following
from teletensor._core.dense import Dense
from teletensor._core.tensor import Tensor
from teletensor._core.tracing import nested
from teletensor._core.tracing.cache import TraceCache
from teletensor._core.tracing.calls import TracedCall, trace_call
from teletensor._core.tracing.recorder import WRITES_IN_PLACE, Break, Options
from teletensor_protocol.messages.programs import RunProgram

_SIGNATURES = 512
_OPTIONS = Options(keeps_uploads=False, is_for_out=True)

_cache = TraceCache(_SIGNATURES)
# Functions, with their keywords, that are one row which writes in place. They skip the cache.
_writing_in_place: set[tuple[object, ...]] = set()


def _run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_dense = type(getattr(kwargs["out"], "_data", None)) is Dense
    if is_dense and (function, *kwargs) in _writing_in_place:
        return function(*args, **kwargs)
    if (recording.active and recording.current()) or np.ndarray in map(type, args):
        return function(*args, **kwargs)
    flat = nested.flatten(args, kwargs)
    entry, result = _cache.run(key := (function, *flat.key), flat)
    if type(entry) is TracedCall:
        return result
    if entry or not (flat.tensors and all(map(_suits, flat.tensors))):
        return function(*args, **kwargs)
    if not (nested.are_tensors_and_settings(args, kwargs) and _cache.admits(key, flat)):
        return function(*args, **kwargs)
    result, entry, _ = trace_call(function, args, kwargs, flat, _OPTIONS)
    if isinstance(entry, Break) and entry.reason == WRITES_IN_PLACE:
        _writing_in_place.add((function, *kwargs))
    _cache.add(key, entry)
    return result


def _suits(tensor: Tensor) -> bool:
    """An empty one is mostly an `out` that is to be resized, which a program cannot do."""
    data = tensor._data
    if 0 in data.layout.shape or data.is_sparse or following.follows(data):
        return False
    return all(part.device._has(RunProgram) for part in data.stored)


arguments.run_with_out = _run
