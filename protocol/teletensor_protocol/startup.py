"""For the time in which a package is still being imported."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterator, Mapping


def _command() -> str:
    """The name of the script or the module that this process is starting."""
    if sys.argv[:1] == ["-m"]:  # It stays so until the module has been found.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(sys.argv[0]).removesuffix(".exe") if sys.argv else ""


def exit_on_interrupt(statuses: Mapping[str, int]) -> None:
    """In one of these commands, Ctrl-C exits at once with its status, until `raise_on_interrupt`.

    Catching KeyboardInterrupt would not do, since NumPy turns one into an ImportError.
    """
    status = statuses.get(_command())
    if status is not None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(status))


def raise_on_interrupt() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make many objects and no garbage, so collecting would only slow them down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
