"""Which threads are tracing. Their ops are recorded, and any other request ends that."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, TypeVarTuple

from teletensor._client import reentry

if TYPE_CHECKING:
    from teletensor._core.tracing.recorder import Recorder

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class _Guard(NamedTuple):
    recorder: Recorder
    base: int  # The `id` of the frame that the trace runs above.
    collector: reentry.Collector


# By thread, with None while a trace is not recording. Test this first: it is nearly always empty.
active: dict[int, Recorder | None] = {}
_guards: dict[int, _Guard] = {}


def current() -> Recorder | None:
    """Refuses code that has broken into a trace.

    Its ops must not be recorded, nor overtake those that were, which it cannot safely send.
    """
    thread = threading.get_ident()
    guard = _guards.get(thread)
    if (
        guard
        and not guard.recorder.is_sent
        and (guard.collector.is_running or reentry.is_in_handler(guard.base))
    ):
        raise RuntimeError(reentry.REFUSAL)
    return active.get(thread)


def guarded(recorder: Recorder, work: Callable[[], R]) -> R:
    """`work` is all of a trace, up to the sending of what it has recorded."""
    thread, collector = threading.get_ident(), reentry.Collector()
    outer, callback = _guards.get(thread), collector.callback()
    try:
        gc.callbacks.append(callback)
        _guards[thread] = _Guard(recorder, id(sys._getframe()), collector)
        active[thread] = None
        return work()
    finally:  # Ctrl-C can strike after any call, so the only one comes last.
        if outer:
            _guards[thread] = outer
        elif thread in _guards:
            del _guards[thread]
            if thread in active:
                del active[thread]  # noqa: RUF051
        if callback in gc.callbacks:
            gc.callbacks.remove(callback)


def meet(operands: Sequence[object]) -> Recorder | None:
    """`current`, once the other threads' recorders have sent what these operands wait for."""
    own = current()
    for recorder in list(active.values()):
        if recorder and recorder is not own:
            recorder.notice_stranger(operands)
    return own


def assume(test: Callable[[*Ts], bool], *arguments: *Ts) -> bool:
    """Makes a test on which the choice of ops depends. A trace needs the same outcome."""
    outcome = test(*arguments)
    if active and (recorder := current()):
        recorder.assumed[test, arguments] = outcome
    return outcome


def interrupt(reason: str) -> None:
    """For what a trace could not do again."""
    if active and (recorder := current()):
        recorder.interrupt(reason)


@contextlib.contextmanager
def using(recorder: Recorder | None) -> Iterator[None]:
    """With None, this thread's requests go straight to the workers for a while."""
    thread = threading.get_ident()
    before = active.get(thread)
    try:
        _set(thread, recorder)
        yield
    finally:
        _set(thread, before)


def _set(thread: int, recorder: Recorder | None) -> None:
    if recorder is None and thread not in _guards:
        active.pop(thread, None)
    else:
        active[thread] = recorder


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_guards.clear)
    os.register_at_fork(after_in_child=active.clear)
