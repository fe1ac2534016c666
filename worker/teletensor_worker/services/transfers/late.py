"""Takes that their session has gone on without.

Their storage is *incomplete*: it fails as a spoiled one does, until its last chunk has landed. If a
write to it is skipped meanwhile, it stays spoiled.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from teletensor_protocol import messages as m
from teletensor_worker.executor.workspace import Workspace
from teletensor_worker.runtime.memory import Storage
from teletensor_worker.services.transfers.inlet import Inlet

_MAX_TAKES = 1 << 17


@dataclass(slots=True)
class _Gaps:
    storage: Storage
    failure: m.Failure
    count: int = 0


class LateTakes:
    """Use it only between commands, since it writes to storages."""

    def __init__(self, workspace: Workspace) -> None:
        self.by_inlet: dict[Inlet, deque[tuple[m.Command, m.Take, _Gaps]]] = {}
        self._workspace = workspace
        self._storages = workspace.storages
        self._gaps: dict[int, _Gaps] = {}  # By storage id.

    def affects(self, numbers: Iterable[object]) -> bool:
        return any(number in self._gaps for number in numbers)

    def add(self, inlet: Inlet, command: m.Command, take: m.Take) -> m.Failure:
        storage = self._storages.by_id.get(take.storage)
        gaps = self._gaps.get(take.storage)
        if gaps is None or gaps.storage is not storage:
            if storage is None or storage.failure is not None:
                gaps = None
            else:
                gaps = self._gaps[take.storage] = _Gaps(storage, inlet.new_failure(take.site))
                storage.failure = self._workspace.keep_for_synchronize(command, gaps.failure)
                self._storages.incomplete.add(storage)
        if gaps is None or len(self.by_inlet.get(inlet, ())) >= _MAX_TAKES:
            inlet.done(take.ticket)
            failure = inlet.new_failure(take.site)
            if storage is not None:
                self._storages.spoil(take.storage, failure, intact=False)
            return failure
        gaps.count += 1
        self.by_inlet.setdefault(inlet, deque()).append((command._replace(freed=()), take, gaps))
        return gaps.failure

    def catch_up(self) -> None:
        """Lands the chunks that have come, and gives up those that nobody can use any more."""
        incomplete = self._storages.incomplete
        for inlet, takes in list(self.by_inlet.items()):
            while takes:
                command, take, gaps = takes[0]
                if gaps.storage in incomplete:
                    if (chunk := inlet.peek(take.ticket)) is None:
                        break
                    gaps.storage.failure = None
                    self._workspace.run(command, chunk)
                takes.popleft()
                inlet.done(take.ticket)
                self._close_one(take.storage, gaps)
            else:
                del self.by_inlet[inlet]

    def _close_one(self, number: int, gaps: _Gaps) -> None:
        gaps.count -= 1
        if not gaps.count and self._gaps.get(number) is gaps:
            del self._gaps[number]
        if gaps.storage not in self._storages.incomplete:
            return
        if gaps.count:
            gaps.storage.failure = gaps.failure
            return
        self._storages.incomplete.remove(gaps.storage)
        if not any(other.failure is gaps.failure for other in self._storages.by_id.values()):
            self._workspace.dismiss(gaps.failure.origin)  # It has done no harm.
