"""What a worker tells its operator.

Figures are read from any thread and under no lock, while commands run. So this only reads counters,
copies a collection before it walks it, and never calls the backend.
"""

import heapq
import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from teletensor_protocol import codec
from teletensor_protocol.messages import status
from teletensor_worker.backends.base import Backend
from teletensor_worker.executor.service import Service
from teletensor_worker.executor.session import Session
from teletensor_worker.runtime.memory import Budget

if TYPE_CHECKING:
    from teletensor_worker.services.published import Catalog


@dataclass(slots=True)
class Totals:
    """Since the worker started."""

    commands: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # By kind, with skipped commands.


class Monitor(Service):
    requests = status.Request

    def __init__(
        self,
        backend: Backend,
        budget: Budget,
        catalog: Callable[[], "Catalog"],
        sessions: Callable[[], list[Session]],
    ) -> None:
        self.totals = Totals()
        self.backend_name = backend.name
        self.hardware = backend.hardware
        self._total_memory = backend.total_memory
        self._budget = budget
        self._catalog = catalog
        self._sessions = sessions
        self._started = time.monotonic()
        self._observers: set[str] = set()  # The sessions that have asked for a report.

    def serve(self, request: status.Request) -> status.Result:
        self._observers = {each.name for each in self._sessions() if self._is_observer(each)}
        return self.report()

    def report(self) -> status.Report:
        now, catalog = time.monotonic(), self._catalog()
        published = catalog.summary()
        largest = heapq.nsmallest(
            status.MAX_NAMES_LISTED, published.items(), key=lambda item: (-item[1], item[0])
        )
        clients = (
            _usage(session, now)
            for session in self._sessions()
            if session.workspace.storages.by_id or not self._is_observer(session)
        )
        return status.Report(
            uptime=now - self._started,
            allocated=self._budget.used,
            limit=self._budget.limit,
            total_memory=self._total_memory,
            clients=tuple(clients),
            published_count=len(published),
            published_bytes=sum(published.values()),
            published=tuple(map(status.NameUsage._make, largest)),
            worker=catalog.id,
            replicated=_fitting(catalog.replicated()),
        )

    def _is_observer(self, session: Session) -> bool:
        return type(session.next_request) is status.Status or session.name in self._observers


def _fitting(replicated: list[status.Replication]) -> tuple[status.Replication, ...]:
    replicated.sort()
    totals = itertools.accumulate(len(codec.pack(each)) for each in replicated)
    return tuple(replicated[: sum(total <= status.MAX_REPLICATION_BYTES for total in totals)])


def _usage(session: Session, now: float) -> status.ClientUsage:
    storages, gone_since = session.workspace.storages, session.gone_since
    return status.ClientUsage(
        name=session.name,
        allocated=storages.allocator.client.used,
        storages=len(storages.by_id),
        queued=session.received - session.done,
        lease_left=None if gone_since is None else max(0.0, gone_since + session.lease - now),
    )
