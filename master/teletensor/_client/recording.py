"""Which threads are tracing. Their ops are recorded, and any other request ends that."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVarTuple

if TYPE_CHECKING:
    from teletensor._core.tracing.recorder import Recorder

Ts = TypeVarTuple("Ts")

active: dict[int, Recorder] = {}  # By thread. Test this first: it is nearly always empty.


def current() -> Recorder | None:
    return active.get(threading.get_ident())


def meet(operands: Sequence[object]) -> Recorder | None:
    """`current`, once the other threads' recorders have sent what these operands wait for."""
    own = current()
    for recorder in list(active.values()):
        if recorder is not own:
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
    if recorder is None:
        active.pop(thread, None)
    else:
        active[thread] = recorder


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=active.clear)
