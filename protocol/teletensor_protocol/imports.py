"""Imports that are put off until they are needed, and that no fork can cut in two.

A child that is forked while another thread imports a module waits for that thread for ever, as soon
as it imports the module itself.
"""

import importlib
import logging  # noqa: F401 (see below)
import os
import threading
from types import ModuleType

# Hold it around an import statement in a function. A fork waits for it.
lock = threading.RLock()


def load(name: str) -> ModuleType:
    with lock:
        return importlib.import_module(name)


class Deferred:
    """Stands for a module, which it loads on first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(load(self._name), attribute)


def _start_afresh() -> None:
    lock._at_fork_reinit()  # type: ignore[attr-defined]


# A fork also takes the lock of `logging`, which many an import needs, so it must take ours first.
# It does, since we register later.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=_start_afresh
    )
