"""Runs a function under a recorder, and then has the workers do what it asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from teletensor._base.symbolic import Real
from teletensor._client import recording
from teletensor._client.session import Storage
from teletensor._core.backing import Backing
from teletensor._core.dense import Dense
from teletensor._core.tensor import Tensor
from teletensor._core.tracing.events import Called, Slot
from teletensor._core.tracing.recorder import Break, Options, Recorder, real
from teletensor._core.tracing.traces import Result, Trace
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import elementwise

Function: TypeAlias = Callable[[list[Tensor], list[Any]], Sequence[Tensor]]


class Traced(NamedTuple):
    results: list[Tensor]
    trace: Trace | None  # It takes and gives the parts of sharded tensors one by one.
    broken: Break | None
    # It left behind tensors that look like state set up on first use, which a second trace would
    # find in place.
    is_provisional: bool = False


def trace(
    function: Function, tensors: Sequence[Tensor], numbers: Sequence[Real]
) -> tuple[list[Tensor], Trace | None]:
    """Runs `function` once. There is no trace if it has to run plainly."""
    results, made, _, _ = trace_fully(function, tensors, numbers, Options())
    return results, made


def trace_fully(
    function: Function, tensors: Sequence[Tensor], numbers: Sequence[Real], options: Options
) -> Traced:
    is_rehearsal = options.is_rehearsal
    if recording.current() or any(tensor.is_sparse for tensor in tensors):
        why = "it is inside another trace" if recording.current() else "an argument is sparse"
        results = [] if is_rehearsal else list(function(list(tensors), list(numbers)))
        return Traced(results, None, Break(why))
    if recording.active:
        recording.meet([part for tensor in tensors for part in tensor._data.stored])
    recorder = Recorder(_stop if is_rehearsal else _send_alive, options)
    return recording.guarded(
        recorder, lambda: _record_and_send(recorder, function, tensors, numbers, is_rehearsal)
    )


def _record_and_send(
    recorder: Recorder,
    function: Function,
    tensors: Sequence[Tensor],
    numbers: Sequence[Real],
    is_rehearsal: bool,
) -> Traced:
    try:
        results, located = _record(recorder, function, tensors, numbers, is_rehearsal)
    except _Stop:
        results, located = [], []
    except BaseException:
        if is_rehearsal:
            _send_rehearsed(recorder)
        else:
            recorder.interrupt("it raised")  # What came before takes effect, as it would plainly.
        raise
    escaped = recorder.alive().keys() - {result.slot for result in located}
    made = None if recorder.broken else Trace(recorder, located)
    if is_rehearsal and escaped:
        _send_rehearsed(recorder)
    elif made and not is_rehearsal:
        _send_alive(recorder, None if escaped else made)
    is_provisional = bool(made and escaped) and _looks_like_state(recorder, escaped)
    return Traced(results, made, recorder.broken, is_provisional)


def _record(
    recorder: Recorder,
    function: Function,
    tensors: Sequence[Tensor],
    numbers: Sequence[Real],
    is_rehearsal: bool,
) -> tuple[list[Tensor], list[Result]]:
    given = [
        each._data.with_stored([recorder.argument(part) for part in each._data.stored])
        for each in tensors
    ]
    proxies = [Tensor._wrap(data) for data in given]
    try:
        with recording.using(recorder):
            results = list(function(proxies.copy(), recorder.tape.given(numbers)))
            if not all(data.is_same(p._data) for p, data in zip(proxies, given, strict=True)):
                recorder.interrupt("it changes the shape or the storage of an argument")
            if any(result.is_sparse for result in results):
                recorder.interrupt("a result is sparse")
            if not recorder.tape.is_repeatable:
                recorder.interrupt("it computes with a random seed")
            parts = [] if recorder.broken else [p for each in results for p in each._data.stored]
            located = [_result(recorder, part) for part in parts]
    finally:
        recorder.tape.is_open = False
        for tensor, proxy, data in zip(tensors, proxies, given, strict=True):
            if not data.is_same(proxy._data) and not is_rehearsal:
                tensor._data = _real(proxy._data)
            proxy._data = tensor._data
    originals = {id(proxy): tensor for proxy, tensor in zip(proxies, tensors, strict=True)}
    results = [originals.get(id(result), result) for result in results]
    for result in results:
        result._data = _real(result._data)
    return results, located


class _Stop(BaseException):
    """Ends a rehearsal, whatever the function catches."""


def _stop(recorder: Recorder) -> None:
    raise _Stop


def _result(recorder: Recorder, part: Dense) -> Result:
    slot, _ = recorder.locate(part)
    return Result(part.device, slot, part.layout, slot if slot < len(recorder.arguments) else None)


def _real(data: Backing) -> Backing:
    parts = data.stored
    if all(real(part.storage) is part.storage for part in parts):
        return data
    return data.with_stored([Dense(p.device, real(p.storage), p.layout) for p in parts])


def _send_alive(recorder: Recorder, made: Trace | None = None) -> None:
    """Fills the very storages that the function was handed."""
    alive = recorder.alive()
    (made or Trace(recorder, (), alive)).send(
        [each.storage for each in recorder.arguments],
        [each.layout.offset for each in recorder.arguments],
        recorder.tape.values,
        alive,
    )


def _send_rehearsed(recorder: Recorder) -> None:
    """Fills the tensors that a rehearsal left behind. Its writes to older ones go to copies."""
    if alive := recorder.alive():
        for slot in recorder.written:
            if slot in recorder.captured:
                recorder.captured[slot] = _copy(recorder.slots[slot], recorder.captured[slot])
            elif slot < len(recorder.arguments):
                old = recorder.arguments[slot]
                copy = _copy(recorder.slots[slot], old.storage)
                recorder.arguments[slot] = Dense(old.device, copy, old.layout)
        _send_alive(recorder, Trace(recorder, (), alive))


def _copy(slot: Slot, storage: Storage) -> Storage:
    whole = Dense(slot.device, storage, Layout.contiguous(dtypes.uint8, (storage.nbytes,)))
    attrs = {"shape": whole.layout.shape, "dtype": dtypes.uint8}
    return cast(Dense, whole.run(elementwise.copy, [whole], attrs, None)[0]).storage


def _looks_like_state(recorder: Recorder, escaped: set[int]) -> bool:
    """Whether one of them was changed in place, or owes nothing to the arguments."""
    dependent = set(range(len(recorder.arguments)))
    for event in recorder.events:
        if isinstance(event, Called) and any(
            type(each) is int and each in dependent for each in event.inputs
        ):
            dependent.update(event.outputs)
    return bool(escaped & recorder.written or escaped - dependent)
