"""A progress bar, for transfers that are long and have somebody to watch them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
import warnings
from typing import Any, cast

from teletensor_protocol import imports

_LONG_BYTES = 256 << 20
_LONG_SECONDS = 0.5


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return True
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):  # There is none, or it is closed.
        return False


def _screen() -> dict[str, Any]:
    """tqdm draws nothing on a terminal that claims to have no size, as a container's may."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stderr.isatty() and 0 in os.get_terminal_size(sys.stderr.fileno()):
            return {"ncols": 79, "nrows": 24}
    return {}


@functools.cache
def _bar_class() -> Any:
    """tqdm without its monitor thread and its multiprocessing lock, which may start a process."""
    with imports.lock, warnings.catch_warnings(action="ignore"):  # Text will do for a widget.
        from tqdm import auto, std

    # The program's own bars take this lock too, so that they and ours share the screen in turn.
    lock = cast(Any, std).TqdmDefaultWriteLock.th_lock
    return type("Bar", (auto.tqdm,), {"monitor_interval": 0, "_lock": lock})


class Progress:
    """A context manager. The bar appears once the transfer proves long, and goes when it ends."""

    def __init__(self, label: str, total: int) -> None:
        self._label = "".join(char if char.isprintable() else "?" for char in label)
        self._total = total
        self._done = 0
        self._due = time.monotonic() + (_LONG_SECONDS if total < _LONG_BYTES else 0)
        self._is_watched = _is_watched()
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._bar is not None:
            self._bar.update(nbytes)
        elif self._is_watched and self._done < self._total and time.monotonic() >= self._due:
            self._bar = _bar_class()(
                desc=self._label,
                total=self._total,
                initial=self._done,
                unit="B",
                unit_scale=True,
                leave=False,
                miniters=1,  # Or else it would need the monitor to notice a slowdown.
                **_screen(),
            )
