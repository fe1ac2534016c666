"""Brings versions back from disk after a restart, each when a client first asks for it."""

import logging
import time

from teletensor_worker.errors import FileError
from teletensor_worker.services.published.revisions import Heap
from teletensor_worker.services.published.snapshot import Snapshot

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 60.0


class Loader:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._budget = heap.allocator.worker
        self._loading: dict[Snapshot, float] = {}  # With the time of the latest step.
        self._loaded: dict[Snapshot, None] = {}  # The one last asked for comes last.

    def step(self, snapshot: Snapshot) -> bool:
        """Returns whether all of the snapshot is in memory."""
        if snapshot.parts and snapshot not in self._loaded:
            return True  # It has never left.
        self.forget(snapshot)
        if not (snapshot.parts or snapshot.is_loading):
            self._make_room(snapshot.nbytes)
        try:
            is_loaded = snapshot.load(self._heap)
        except FileError as error:
            log.error("%s", error)
            raise
        if is_loaded:
            self._loaded[snapshot] = None
        else:
            self._loading[snapshot] = time.monotonic()
        return is_loaded

    def forget(self, snapshot: Snapshot) -> None:
        self._loading.pop(snapshot, None)
        self._loaded.pop(snapshot, None)

    def tidy(self) -> None:
        """Frees what a client stopped asking for halfway."""
        for snapshot, stepped_at in list(self._loading.items()):
            if time.monotonic() - stepped_at > _ABANDONED_SECONDS:
                self._unload(snapshot)

    def _make_room(self, nbytes: int) -> None:
        """Under a smaller limit than before, versions that nobody holds take turns in memory."""
        lacking = self._budget.used + nbytes - self._budget.limit
        idle = [each for each in self._loaded if not each.is_lent] if lacking > 0 else []
        if sum(each.nbytes for each in idle) >= lacking:
            for each in idle:
                if self._budget.used + nbytes > self._budget.limit:
                    self._unload(each)

    def _unload(self, snapshot: Snapshot) -> None:
        snapshot.unload()
        self.forget(snapshot)
