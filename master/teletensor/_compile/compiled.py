"""A function that is traced once for each signature, and from then on runs as programs."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast

from teletensor._base import sites
from teletensor._client import recording
from teletensor._compile import variables
from teletensor._compile.explanation import explained
from teletensor._compile.variables import Snapshot, Variable
from teletensor._core import defaults
from teletensor._core.tracing import nested
from teletensor._core.tracing.cache import Key, TraceCache
from teletensor._core.tracing.calls import TracedCall, trace_call
from teletensor._core.tracing.nested import Flat
from teletensor._core.tracing.recorder import Break, Options

P = ParamSpec("P")
R = TypeVar("R")

_SIGNATURES = 64
_CALL = Options(has_own_lines=True)
_REHEARSAL = _CALL._replace(is_rehearsal=True)


class CompiledFunction(Generic[P, R]):
    """What `tt.compile` returns. Call it as you would the function."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__qualname__", None) or type(function).__name__
        self._cache = TraceCache(_SIGNATURES)
        self._has_set_up = deque[int](maxlen=_SIGNATURES)  # Hashes of signatures.
        self._named: list[Variable] = []
        self._has_warned = False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if recording.active and recording.current():
            return self.__wrapped__(*args, **kwargs)
        flat = nested.flatten(args, kwargs)
        entry, result = self._cache.run(key := _key(flat), flat)
        if type(entry) is TracedCall:
            return cast(R, result)
        if entry is None and self._admits(key, flat):
            return cast(R, self._trace(key, flat, args, kwargs, _CALL)[0])
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        """By name if it has taken its function's, and in any case without its traces."""
        found: object = sys.modules.get(self.__module__)
        for name in self._name.split("."):
            found = getattr(found, name, None)
        return self._name if found is self else (compile, (self.__wrapped__,))

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """Says how such a call runs: its programs and their kernels, or where and why it breaks.

        It calls the function up to any break, but changes no tensor.
        """
        flat = nested.flatten(args, kwargs)
        entry = self._cache.find(key := _key(flat), flat)
        return explained(self._name, entry or self._trace(key, flat, args, kwargs, _REHEARSAL)[1])

    def _admits(self, key: Key, flat: Flat) -> bool:
        if self._cache.admits(key, flat, variables.fingerprint(self._named)):
            return True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._name} keeps being traced again, so from now on a call that is unlike any "
                "before runs plainly. Keep its shapes, its integer arguments and the variables "
                "that it names fixed, and pass what changes as a tensor or a float",
                RuntimeWarning,
                stacklevel=sites.depth(),
            )
        return False

    def _trace(
        self,
        key: Key,
        flat: Flat,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        options: Options,
    ) -> tuple[Any, TracedCall | Break]:
        """A first trace that sets up state is not kept, since the next will find it in place."""
        passed = list(nested.leaves((args, kwargs)))
        before = Snapshot(variables.named_by(self.__wrapped__, passed))
        result, entry, sets_up = trace_call(self.__wrapped__, args, kwargs, flat, options)
        self._named = variables.named_by(self.__wrapped__, passed)
        if name := before.assigned_tensor():
            sets_up = True
            if hash(key) in self._has_set_up:
                entry = Break(f"it assigns a tensor to {name}; change that in place instead")
        if sets_up and hash(key) not in self._has_set_up:
            self._has_set_up.append(hash(key))
            return result, entry
        if isinstance(entry, TracedCall):
            entry.assumed = before.after_call(self._named)
        self._cache.add(key, entry)
        return result, entry


class _Bound:
    """A compiled method, with its `self`."""

    def __init__(self, function: CompiledFunction[..., Any], instance: object) -> None:
        self.__wrapped__ = types.MethodType(function.__wrapped__, instance)
        self.__doc__ = function.__doc__
        self._function = function
        self._instance = instance

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def explain(self, /, *args: object, **kwargs: object) -> str:
        return self._function.explain(self._instance, *args, **kwargs)


def _key(flat: Flat) -> Key:
    """Tensors that the function makes from nothing go to the default cluster."""
    return (*flat.key, nested.overlaps(flat.tensors), defaults.newest())


def compile(fn: Callable[P, R]) -> CompiledFunction[P, R]:
    """Makes `fn` run as one message and a few kernels. It also serves as a decorator.

    `fn` is traced once for each signature, so its Python side effects happen only then.
    docs/compile.md says what is checked on each call, and what is not.
    """
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"compile: expected a function, not {type(fn).__name__}")
    if any(
        is_kind(fn)
        for is_kind in (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
    ):
        raise TypeError("compile: a generator or a coroutine cannot be traced")
    return CompiledFunction(fn)
