"""Tells a trace when a tensor that it captured may have been given another shape or storage.

A trace knows only the storages that it used, so a change to any view of one counts.
"""

import weakref
from collections.abc import Iterable

from teletensor._client.session import Storage
from teletensor._core.backing import Backing
from teletensor._core.tensor import Tensor

_marks = weakref.WeakKeyDictionary[Storage, object]()  # Each lasts until such a change.
_latest_change = object()


def replace_data(tensor: Tensor, data: Backing) -> None:
    global _latest_change
    old, tensor._data = tensor._data, data
    if _marks and not old.is_sparse and not old.is_same(data):
        for part in old.stored:
            if _marks.pop(part.storage, None):
                _latest_change = object()


class Captures:
    def __init__(self, storages: Iterable[Storage]) -> None:
        self._checked = _latest_change
        self._marks = [(each, _marks.setdefault(each, object())) for each in storages]

    def have_changed(self) -> bool:
        if (latest := _latest_change) is not self._checked:
            if any(_marks.get(storage) is not mark for storage, mark in self._marks):
                return True
            self._checked = latest
        return False
