"""What a worker tells its operator."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from teletensor_protocol.messages import status
from teletensor_worker.backend import Backend
from teletensor_worker.memory import Budget
from teletensor_worker.published import Catalog
from teletensor_worker.service import Service
from teletensor_worker.session import Session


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
        catalog: Catalog,
        sessions: Callable[[], list[Session]],
    ) -> None:
        self.totals = Totals()
        self._sessions = sessions

    def serve(self, request: status.Request) -> status.Result:
        return status.Report(len(self._sessions()))
