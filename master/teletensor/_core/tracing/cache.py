"""A function's traces, by signature. It holds a bounded number of them."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from teletensor._core.tracing.calls import UNFIT, TracedCall
from teletensor._core.tracing.nested import Flat
from teletensor._core.tracing.recorder import Break

_WAYS = 8  # Traces of one signature, which differ in what they assume of its floats.
_REMEMBERED = 1024  # Signatures that were turned away.


class TraceCache:
    """Once it is full, it takes only what it is asked for a second time.

    So signatures that never return cost no compiling, and push out nothing that is in use.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[TracedCall | Break, ...]] = OrderedDict()
        self._turned_away: OrderedDict[int, None] = OrderedDict()
        self._lock = threading.RLock()  # For changes. Looking up needs none.

    def run(self, key: Hashable, flat: Flat) -> tuple[TracedCall | Break | None, Any]:
        """What serves this call, if anything does, and with a trace also the call's result."""
        entries = self._entries.get(key, ())
        if entries and len(self._entries) >= self._capacity:
            with self._lock:
                if key in self._entries:
                    self._entries.move_to_end(key)
        for entry in entries:
            if isinstance(entry, Break):
                return entry, None
            if (result := entry.run(flat)) is not UNFIT:
                return entry, result
        return None, None

    def find(self, key: Hashable, flat: Flat) -> TracedCall | Break | None:
        entries = self._entries.get(key, ())
        return next((each for each in entries if isinstance(each, Break) or each.fits(flat)), None)

    def admits(self, key: Hashable, flat: Flat) -> bool:
        with self._lock:
            if len(self._entries) >= self._capacity or key in self._entries:
                self._drop_lost()
            ways = len(self._entries.get(key, ()))
            if ways < _WAYS and (ways or len(self._entries) < self._capacity):
                return True
            mark = hash((key, *flat.floats) if ways else key)
            if mark in self._turned_away:
                return True
            self._turned_away[mark] = None
            if len(self._turned_away) > _REMEMBERED:
                self._turned_away.popitem(last=False)
            return False

    def add(self, key: Hashable, entry: TracedCall | Break) -> None:
        with self._lock:
            older = [each for each in self._entries.pop(key, ()) if not isinstance(each, Break)]
            self._entries[key] = (*older[-(_WAYS - 1) :], entry)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)

    def _drop_lost(self) -> None:
        for key, entries in list(self._entries.items()):
            kept = tuple(e for e in entries if isinstance(e, Break) or not e.trace.is_lost)
            if not kept:
                del self._entries[key]
            elif len(kept) < len(entries):
                self._entries[key] = kept
