"""Tells code that was called from code that broke in: a signal handler, or a finalizer."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import signal
import sys
import threading
from types import CodeType, FrameType, MethodType

REFUSAL = (
    "a signal handler or a finalizer used teletensor in the middle of a trace; "
    "let it set a flag or raise instead"
)

_SIGNALS = tuple(signal.valid_signals())
_USUAL_REFERENCES = 2  # To a running frame: the interpreter's, and the argument of `getrefcount`.


class Collector(threading.local):
    """Whether the garbage collector is at work on this thread, while it has `callback`."""

    is_running = False
    start = property(operator.methodcaller("__setattr__", "is_running", True))
    stop = property(operator.methodcaller("__setattr__", "is_running", False))

    def callback(self) -> functools.partial[object]:
        """It gets "start" or "stop". A function in Python would swallow a Ctrl-C."""
        return functools.partial(getattr, self)


def is_in_handler(base: int) -> bool:
    """Whether a signal handler is running above the frame with that `id`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and id(frame) != base:
        # Python holds the frame under a handler, to pass it as an argument. So a plain call of the
        # same code, such as a decorator's, does not count, and few frames need a closer look.
        if sys.getrefcount(frame.f_back) > _USUAL_REFERENCES and _is_handler(frame):
            return True
        frame = frame.f_back
    return False


def _is_handler(frame: FrameType) -> bool:
    """One may have dropped its arguments, or put another handler in its place."""
    if any(_code(signal.getsignal(number)) is frame.f_code for number in _SIGNALS):
        return True
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest) if rest else ()
    arguments = [*map(values.get, names), *(more if type(more) is tuple else ())]
    # A debugger, too, is passed the frame under it, but no signal's number.
    return frame.f_back is not None and any(
        second is frame.f_back and isinstance(first, int)
        for first, second in itertools.pairwise(arguments)
    )


def _code(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial | MethodType):
        handler = handler.__func__ if isinstance(handler, MethodType) else handler.func
    if not callable(handler):
        return None
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
