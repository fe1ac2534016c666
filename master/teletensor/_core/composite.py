"""Ops that are short Python functions over other ops, and run as one program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from teletensor._client import recording
from teletensor._core.dense import Dense
from teletensor._core.tracing import nested
from teletensor._core.tracing.cache import TraceCache
from teletensor._core.tracing.calls import TracedCall, trace_call
from teletensor._core.tracing.recorder import Options
from teletensor_protocol.messages.programs import RunProgram

P = ParamSpec("P")
R = TypeVar("R")

_SIGNATURES = 256
_MERGES_ON_TRUST = 8


def composite(function: Callable[P, R], on_trust: int = _SIGNATURES) -> Callable[P, R]:
    """`function` must depend on nothing but its arguments, since it runs once for each signature.

    It runs plainly on sharded and sparse tensors, inside a trace, on a worker that has no programs,
    with another library's array, and if it reads or uploads.
    """
    cache = TraceCache(_SIGNATURES, on_trust)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if recording.active and recording.current():
            return function(*args, **kwargs)
        flat = nested.flatten(args, kwargs)
        key = tuple(flat.key)
        entry, result = cache.run(key, flat)
        if type(entry) is TracedCall:
            return cast(R, result)
        data = [tensor._data for tensor in flat.tensors]
        can_trace = data and all(type(x) is Dense and x.device._has(RunProgram) for x in data)
        if entry is not None or not can_trace:
            return function(*args, **kwargs)
        if not (nested.are_tensors_and_settings(args, kwargs) and cache.admits(key, flat)):
            return function(*args, **kwargs)
        result, entry, _ = trace_call(function, args, kwargs, flat, Options(keeps_uploads=False))
        cache.add(key, entry)
        return cast(R, result)

    return wrapper


def composite_merge(function: Callable[P, R]) -> Callable[P, R]:
    """A composite over shards' results. Each new length is a new signature, and few return."""
    return composite(function, _MERGES_ON_TRUST)
