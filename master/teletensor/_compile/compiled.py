"""A function that is traced once for each signature, and from then on runs as programs."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar, cast

from teletensor._base import sites
from teletensor._client import recording
from teletensor._compile import variables
from teletensor._compile.explanation import explained
from teletensor._compile.variables import Snapshot
from teletensor._core import defaults
from teletensor._core.tensor import Tensor
from teletensor._core.tracing import nested
from teletensor._core.tracing.cache import TraceCache
from teletensor._core.tracing.calls import TracedCall, trace_call
from teletensor._core.tracing.nested import Flat
from teletensor._core.tracing.recorder import Break

P = ParamSpec("P")
R = TypeVar("R")

_SIGNATURES = 64


class CompiledFunction(Generic[P, R]):
    """What `tt.compile` returns. Call it as you would the function."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__qualname__", None) or type(function).__name__
        self._cache = TraceCache(_SIGNATURES)
        self._provisional: set[Hashable] = set()
        self._has_warned = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if recording.active and recording.current():
            return self.__wrapped__(*args, **kwargs)
        flat = nested.flatten((args, kwargs))
        entry, result = self._cache.run(key := _key(flat), flat)
        if type(entry) is TracedCall:
            return cast(R, result)
        if entry is None and self._admits(key, flat):
            return cast(R, self._trace(key, flat, args, kwargs))
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __reduce__(self) -> str:
        return self._name  # As a function is pickled and copied: by name.

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Says how such a call runs: its programs and their kernels, or where and why it breaks.

        It calls the function up to any break, but changes no tensor.
        """
        flat = nested.flatten((args, kwargs))
        entry = self._cache.find(_key(flat), flat)
        if entry is None:
            entry = trace_call(self.__wrapped__, args, kwargs, flat, is_rehearsal=True).call
        return explained(self._name, entry)

    def _admits(self, key: Hashable, flat: Flat) -> bool:
        if self._cache.admits(key, flat):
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
        self, key: Hashable, flat: Flat, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        named = variables.named_by(self.__wrapped__)
        before = Snapshot(named)
        result, entry, is_provisional = trace_call(self.__wrapped__, args, kwargs, flat)
        for name, value in before.changes().items():
            if any(type(leaf) is Tensor for leaf in nested.leaves(value)):
                is_provisional = True
                if key in self._provisional:
                    entry = Break(f"it assigns a tensor to {name}; change it in place instead")
        if is_provisional and key not in self._provisional:
            if len(self._provisional) >= _SIGNATURES:
                self._provisional.clear()
            self._provisional.add(key)
            return result
        if isinstance(entry, TracedCall):
            entry.holds = Snapshot(named).holds
        self._cache.add(key, entry)
        return result


class _Bound:
    """A compiled method, with its `self`."""

    def __init__(self, function: CompiledFunction[..., Any], instance: object) -> None:
        self.__wrapped__ = types.MethodType(function.__wrapped__, instance)
        self.__doc__ = function.__doc__
        self._function = function
        self._instance = instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        return self._function.explain(self._instance, *args, **kwargs)


def _key(flat: Flat) -> Hashable:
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
