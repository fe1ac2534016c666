"""Lets a command wait for a compiler or a library while the worker serves its other clients.

Commands take turns, as coroutines do: between two steps aside, nothing else runs. Any kernel's
first launch may step aside, so code that launches kernels while it changes what clients share must
be `undivided`. The server supplies the means, for its own threads. On any other thread, all of this
does nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeAlias, TypeVar

T = TypeVar("T")

StepAside: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


class _Thread(threading.local):  # Not a ContextVar, which a compiler's thread might inherit.
    step_aside: StepAside | None = None


_thread = _Thread()


def allow(step_aside: StepAside) -> None:
    """For the calling thread."""
    _thread.step_aside = step_aside


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Other clients' commands run beside the body, which must leave the worker's state alone.

    The caller must hold no lock, since it waits for its turn afterwards.
    """
    with (_thread.step_aside or contextlib.nullcontext)(), undivided():
        yield


@contextlib.contextmanager
def undivided() -> Iterator[None]:
    """No other client's command runs until the body is done, whatever it has to wait for."""
    usual, _thread.step_aside = _thread.step_aside, None
    try:
        yield
    finally:
        _thread.step_aside = usual


def result_of(future: Future[T]) -> T:
    with contextlib.nullcontext() if future.done() else aside():
        return future.result()
