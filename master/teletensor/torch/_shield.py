"""A method that C++ may call where no exception may be raised.

PyTorch asks its device guard for its type from destructors and other `noexcept` code, so any
exception there aborts the process. Two things would raise one, whatever the method did itself:

- An exception from a backward pass may be on its way up, and then no call succeeds. It is set
  aside here, for `raise_error_set_aside`.
- Between looking the method up and calling it, pybind11 lets signal handlers run, and Ctrl-C's
  raises. So every handler is wrapped in one that, at that moment, puts its signal back.

For the same reasons the method runs no bytecode: it is a chain of iterators, which are C.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import importlib
import itertools
import signal
import struct
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias, cast

Handler: TypeAlias = Callable[[int, FrameType | None], object]

_fetch_error = ctypes.pythonapi["PyErr_Fetch"]  # With no argtypes, whose checks would be calls.
_fetch_error.restype = None
_restore_error = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(
    ("PyErr_Restore", ctypes.pythonapi)
)
_ERROR = struct.Struct("3P")  # Its type, its value and its traceback.

_errors_set_aside: set[tuple[bytes, int]] = set()  # With their threads.
_looked_up: list[object] = []  # An answer for each lookup whose call is still to come.


def method_giving(answer: object) -> property:
    """It takes one argument or none. `next` ignores its second, as it ignores `self` here."""
    error = (ctypes.c_void_p * 3)()
    fields = [ctypes.byref(error, at * ctypes.sizeof(ctypes.c_void_p)) for at in range(3)]
    fetches = itertools.starmap(_fetch_error, itertools.repeat(tuple(fields)))
    fetched = map(bytes, map({None: error}.__getitem__, fetches))
    threads = itertools.starmap(threading.get_ident, itertools.repeat(()))
    set_aside = map(_errors_set_aside.add, zip(fetched, threads, strict=False))
    marked = map(_looked_up.append, map({None: answer}.__getitem__, set_aside))
    method = functools.partial(next, itertools.starmap(_looked_up.pop, itertools.repeat(())))
    methods = map({None: method}.__getitem__, marked)
    return property(functools.partial(next, methods))


def raise_error_set_aside() -> None:
    """Returns if this thread has none."""
    for error, thread in list(_errors_set_aside):
        if thread == threading.get_ident() and any(error):
            _errors_set_aside.remove((error, thread))
            _restore_error(*_ERROR.unpack(error))  # ctypes raises what it finds set.


class _Shielded:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> object:
        if not _looked_up:
            return self.handler(number, frame)
        # Sent from here it would be handled at once. The result is dropped after we have returned.
        send = functools.partial(_thread.interrupt_main, cast(signal.Signals, number))
        return type("Deferred", (), {"__del__": staticmethod(send)})()


def shield_signal_handlers() -> None:
    """Those installed later too, as notebooks do for each cell. Programs still see their own."""
    module: Any = importlib.import_module("_signal")  # What `signal` calls.
    install, look_up = module.signal, module.getsignal

    def bare(handler: object) -> object:
        return handler.handler if isinstance(handler, _Shielded) else handler

    def install_shielded(number: int, handler: object) -> object:
        return bare(install(number, _Shielded(handler) if callable(handler) else handler))

    module.signal, module.getsignal = install_shielded, lambda number: bare(look_up(number))
    for number in signal.valid_signals():
        if callable(handler := look_up(number)):
            with contextlib.suppress(ValueError):  # Only the main thread may.
                install_shielded(number, handler)
