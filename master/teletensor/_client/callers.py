"""Tells one thread's or task's calls from another's.

Their own ids would not do, since a new one is often given that of one which has just ended.
"""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar

_numbers = itertools.count(1)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.number = next(_numbers)


_thread = _Thread()
# A task starts with its parent's value, so that says whose it is.
_task: ContextVar[tuple[Callable[[], object], int]] = ContextVar("task", default=(lambda: None, 0))


def current() -> int:
    asyncio = sys.modules.get("asyncio")  # Importing it would slow the start.
    loop = asyncio and hasattr(asyncio, "current_task") and asyncio._get_running_loop()
    if not (task := asyncio and loop and asyncio.current_task(loop)):
        return _thread.number
    owner, number = _task.get()
    if owner() is not task:
        _task.set((weakref.ref(task), number := next(_numbers)))
    return number
