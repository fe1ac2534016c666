"""A function's traces, by signature. It holds a bounded number of them."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, TypeAlias

from teletensor._client.session import Session
from teletensor._core.tracing.calls import UNFIT, TracedCall
from teletensor._core.tracing.nested import Flat
from teletensor._core.tracing.recorder import Break

Key: TypeAlias = tuple[Hashable, ...]

_TRACES_PER_SIGNATURE = (
    8  # Traces of one signature, which differ in what they assume of floats and variables.
)
_REFUSED_SIGNATURES = 1024  # Signatures that were turned away.


class TraceCache:
    """Once it has `on_trust` signatures, or is full, it takes only what it is asked for again.

    So signatures that never return cost no compiling, and push out nothing that is in use.
    """

    def __init__(self, capacity: int, on_trust: int | None = None) -> None:
        self._capacity = capacity
        self._on_trust = on_trust or capacity
        self._entries: OrderedDict[Key, tuple[TracedCall | Break, ...]] = OrderedDict()
        self._traced: dict[Key, int] = {}  # How often.
        self._watches: dict[Key, list[weakref.ref[object]]] = {}
        self._orphaned = 0  # These signatures still count, or fresh objects could trace for ever.
        self._turned_away: OrderedDict[int, None] = OrderedDict()
        self._sessions: set[Session] = set()  # Those of the traces, to notice a loss quickly.
        self._lock = threading.RLock()  # For changes. Looking up needs none.

    def run(self, key: Key, flat: Flat) -> tuple[TracedCall | Break | None, Any]:
        """What serves this call, if anything does, and with a trace also the call's result."""
        entries = self._entries.get(key, ())
        if entries and len(self._entries) >= self._capacity:
            with contextlib.suppress(KeyError):
                self._entries.move_to_end(key)
        for entry in entries:
            if isinstance(entry, Break):
                return entry, None
            if (result := entry.run(flat)) is not UNFIT:
                return entry, result
        return None, None

    def find(self, key: Key, flat: Flat) -> TracedCall | Break | None:
        entries = self._entries.get(key, ())
        return next((each for each in entries if isinstance(each, Break) or each.fits(flat)), None)

    def admits(self, key: Key, flat: Flat, circumstances: Hashable = None) -> bool:
        """`circumstances` are whatever else tells this call from others of its signature."""
        with self._lock:
            is_wary = len(self._entries) + self._orphaned >= self._on_trust
            if is_wary or key in self._entries:
                self._drop_lost()
            if key in self._entries:
                if self._traced.get(key, 0) < _TRACES_PER_SIGNATURE:
                    return True
                mark = hash((key, circumstances, *flat.floats))
            elif len(self._entries) + self._orphaned < self._on_trust:
                return True
            else:
                mark = hash(key)
            if mark in self._turned_away:
                del self._turned_away[mark]
                return True
            self._turned_away[mark] = None
            if len(self._turned_away) > _REFUSED_SIGNATURES:
                self._turned_away.popitem(last=False)
            return False

    def add(self, key: Key, entry: TracedCall | Break) -> None:
        with self._lock:
            older = self._entries.pop(key, ())
            kept = [e for e in older if not isinstance(e, Break) and not e.is_obsolete]
            self._entries[key] = (*kept[-(_TRACES_PER_SIGNATURE - 1) :], entry)
            self._traced[key] = self._traced.get(key, 0) + 1
            if not isinstance(entry, Break):
                self._sessions.update(entry.trace.sessions)
            objects = (each() for each in key if type(each) is weakref.ref)
            forget = functools.partial(_forget, weakref.ref(self), key)
            self._watches[key] = [weakref.ref(each, forget) for each in objects if each is not None]
            if len(self._entries) > self._capacity:
                self._drop(next(iter(self._entries)))

    def _drop(self, key: Key) -> None:
        for table in (self._entries, self._traced, self._watches):
            table.pop(key, None)

    def _drop_lost(self) -> None:
        if not (lost := {session for session in self._sessions if session.lost}):
            return
        self._sessions -= lost
        for key, entries in list(self._entries.items()):
            if any(not isinstance(each, Break) and each.trace.is_lost for each in entries):
                self._drop(key)


def _forget(reference: weakref.ref[TraceCache], key: Key, _: object) -> None:
    """An argument has been collected, so its traces can let go of the tensors that it held."""
    if (cache := reference()) is not None:
        cache._orphaned += key in cache._entries
        cache._drop(key)
