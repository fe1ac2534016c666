"""Work that no signal handler may interrupt. Python runs those on the main thread alone."""

import _thread
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue


def is_interruptible() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def exhaust(steps: Iterator[object]) -> None:
    """Takes the steps on another thread. Ctrl-C ends our wait at once, and them after one more."""
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()
    wanted = True

    def work() -> None:
        try:
            while wanted and next(steps, None) is not None:
                pass
            outcome.put(None)
        except BaseException as error:
            outcome.put(error)

    try:
        _thread.start_new_thread(work, ())  # `Thread.start` waits on a lock that Ctrl-C can jam.
        if error := outcome.get():
            raise error
    finally:
        wanted, error = False, None  # Or the traceback would hold the tensors in a cycle.


def complete(work: Callable[[], object]) -> None:
    """Does quick work on another thread. Ctrl-C is raised only once that is over."""
    outcome: list[BaseException | None] = []
    started: list[int] = []
    is_over = _thread.allocate_lock()

    def run() -> None:
        try:
            work()
            outcome.append(None)
        except BaseException as error:
            outcome.append(error)
        is_over.release()

    is_over.acquire()
    try:
        # Python runs no signal handler between the two steps, since both are within one C call.
        started += map(_thread.start_new_thread, [run], [()])
        is_over.acquire()
    finally:
        if started and not outcome:
            is_over.acquire()
    if outcome[0]:
        raise outcome.pop()  # type: ignore[misc]
