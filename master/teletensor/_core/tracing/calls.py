"""One traced call of a Python function: its trace, and how its results are put together."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from teletensor._base.symbolic import FLOATS, Symbol
from teletensor._client import recording
from teletensor._core.backing import Backing, Placement
from teletensor._core.captures import Captures
from teletensor._core.dense import Dense
from teletensor._core.tensor import Tensor
from teletensor._core.tracing import nested
from teletensor._core.tracing.nested import Flat
from teletensor._core.tracing.recorder import Break, Options
from teletensor._core.tracing.tracer import trace_fully
from teletensor._core.tracing.traces import Trace
from teletensor_protocol.dtypes import Number

_RETURNABLE = (Tensor, Placement, Number, np.generic, np.dtype, str, bytes, type, types.NoneType)

UNFIT = object()  # What `TracedCall.run` gives in place of running.


class Assumptions(Protocol):
    """What else the function depends on, besides its arguments."""

    def hold(self) -> bool: ...
    def are_obsolete(self) -> bool:
        """Whether they are unlikely ever to hold again."""


class _Argument(NamedTuple):
    place: int


class _Made(NamedTuple):
    place: int


class _Number(NamedTuple):
    place: int


class _Constant(NamedTuple):
    value: object


class TracedCall:
    def __init__(self, trace: Trace, returned: object, tensors: list[Tensor], flat: Flat) -> None:
        """`tensors` are the distinct ones in `returned`, which is what the function returned."""
        self.trace = trace
        self.assumed: Assumptions | None = None
        self._captures = Captures(trace.captured.values()) if trace.captured else None
        self._forms = [_form(each._data) for each in tensors]
        self._is_dense = all(type(each._data) is Dense for each in (*tensors, *flat.tensors))
        made = {id(tensor): at for at, tensor in enumerate(tensors)}

        def described(leaf: object) -> _Argument | _Made | _Number | _Constant:
            if id(leaf) in flat.places:
                return _Argument(flat.places[id(leaf)])
            if type(leaf) is Symbol and leaf.tape is trace.tape:
                return _Number(leaf.place)
            return _Made(made[id(leaf)]) if id(leaf) in made else _Constant(leaf)

        self._leaves = [described(leaf) for leaf in nested.leaves(returned)]
        self._outline = nested.replaced(returned, iter([None] * len(self._leaves)))
        are_made = len(tensors) == len(self._leaves)
        self._is_one_tensor = are_made and self._outline is None
        is_list = type(self._outline) in (list, tuple) and all(x is None for x in self._outline)
        self._is_list_of_tensors = are_made and is_list

    @property
    def _is_lost(self) -> bool:
        return self.trace.is_lost or (self._captures is not None and self._captures.have_changed())

    @property
    def is_obsolete(self) -> bool:
        return self._is_lost or (self.assumed is not None and self.assumed.are_obsolete())

    def fits(self, flat: Flat) -> bool:
        is_current = not self._is_lost and (self.assumed is None or self.assumed.hold())
        return is_current and self.trace.tape.replay(flat.floats) is not None

    def run(self, flat: Flat) -> Any:
        if self.assumed is not None and not self.assumed.hold():
            return UNFIT
        if self._captures is not None and self._captures.have_changed():
            return UNFIT
        values = self.trace.admit(flat.floats)
        if values is None:
            return UNFIT
        data: Sequence[Backing]
        if self._is_dense:
            arguments: list[Any] = [each._data for each in flat.tensors]
            data = self.trace.run_admitted(arguments, values)
        else:
            arguments = [part for each in flat.tensors for part in each._data.stored]
            parts = iter(self.trace.run_admitted(arguments, values))
            data = [form.with_stored([next(parts) for _ in form.stored]) for form in self._forms]
        if self._is_one_tensor:
            return Tensor._wrap(data[0])
        made = [*map(Tensor._wrap, data)]
        if self._is_list_of_tensors:
            return type(self._outline)(made)
        leaves: list[Any] = []
        for leaf in self._leaves:
            if type(leaf) is _Made:
                leaves.append(made[leaf.place])
            elif type(leaf) is _Argument:
                leaves.append(flat.tensors[leaf.place])
            else:
                leaves.append(values[leaf.place] if type(leaf) is _Number else leaf[0])
        if self._outline is None:
            return leaves[0]
        return nested.replaced(self._outline, iter(leaves))


def _form(data: Backing) -> Backing:
    """Like `data`, but keeping no storage alive."""
    return data.with_stored([Dense(p.device, cast(Any, None), p.layout) for p in data.stored])


class FirstCall(NamedTuple):
    returned: Any
    call: TracedCall | Break
    is_provisional: bool


def trace_call(
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, Any],
    flat: Flat,
    options: Options,
) -> FirstCall:
    """Calls `function` with stand-ins for the tensors and floats in `flat`."""
    returned: list[Any] = []

    def run(proxies: list[Tensor], symbols: list[Any]) -> list[Tensor]:
        stand_ins = _StandIns(flat, proxies, symbols)
        given_args, given_kwargs = stand_ins.put_in((args, kwargs))
        recorder = recording.current()
        try:
            result = function(*given_args, **given_kwargs)
        finally:
            if stand_ins.pass_on_changes(options.is_rehearsal) and recorder:
                recorder.interrupt("it changes a list or a dict that it was given")
        if recorder and not recorder.broken and (opaque := _opaque(result)):
            recorder.interrupt(f"it returns an object of type {opaque}")
        returned.append(stand_ins.take_out(result))
        found = (leaf for leaf in nested.leaves(returned[0]) if type(leaf) is Tensor)
        return list({id(leaf): leaf for leaf in found if id(leaf) not in flat.places}.values())

    tensors, trace, broken, is_provisional = trace_fully(run, flat.tensors, flat.floats, options)
    result = returned.pop() if returned else None
    call = cast(Break, broken) if trace is None else TracedCall(trace, result, tensors, flat)
    if any(type(leaf) is Symbol for leaf in nested.leaves(result)):
        result = nested.replaced(result, map(nested.unwrapped, nested.leaves(result)))
    return FirstCall(result, call, is_provisional)


def _opaque(result: object) -> str | None:
    """The type of a result that a later call could not simply be given again."""
    for leaf in nested.leaves(result):
        if not isinstance(leaf, _RETURNABLE):
            return type(leaf).__name__
    return None


class _StandIns:
    """Copies of the arguments' containers, holding proxies and symbols."""

    def __init__(self, flat: Flat, proxies: list[Tensor], symbols: list[Any]) -> None:
        self._proxies = {id(real): proxy for real, proxy in zip(flat.tensors, proxies, strict=True)}
        self._symbols = iter(symbols)
        self._originals: dict[int, Any] = {
            id(proxy): real for real, proxy in zip(flat.tensors, proxies, strict=True)
        }
        self._copies: list[tuple[Any, Any, list[Any]]] = []

    def put_in(self, value: object) -> Any:
        if (items := nested.children(value)) is None:
            if type(value) in FLOATS:
                return next(self._symbols)
            return self._proxies.get(id(value), value)
        copy = nested.rebuilt(value, [self.put_in(item) for item in items])
        if not isinstance(value, tuple):
            self._copies.append((value, copy, _contents(copy)))
        return copy

    def take_out(self, value: object) -> Any:
        if id(value) in self._originals:
            return self._originals[id(value)]
        items = nested.children(value)
        return value if items is None else nested.rebuilt(value, [*map(self.take_out, items)])

    def pass_on_changes(self, is_rehearsal: bool) -> bool:
        """Does to the caller's containers what was done to the copies. Returns if anything was."""
        changed = [
            (original, copy)
            for original, copy, before in self._copies
            if [*map(id, before)] != [*map(id, _contents(copy))]
        ]
        if changed:
            self._originals.update({id(copy): original for original, copy, _ in self._copies})
        for original, copy in () if is_rehearsal else changed:
            items = [nested.unwrapped(self.take_out(item)) for item in nested.children(copy) or ()]
            original.clear()
            if isinstance(original, list):
                original.extend(items)
            else:
                original.update(zip(copy, items, strict=True))
        return bool(changed)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
