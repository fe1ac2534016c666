"""The files and the published tensors that all sessions share, and the services that reach them.

Few programs use either, so a worker with no folders imports and opens each on first use.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor_protocol import imports
from teletensor_protocol import messages as m
from teletensor_protocol.messages.files import Request as FileRequest
from teletensor_protocol.messages.published import Request as PublishRequest
from teletensor_worker.executor.plan import Planner
from teletensor_worker.executor.service import Service
from teletensor_worker.runtime.memory import Budget
from teletensor_worker.runtime.storages import Storages
from teletensor_worker.server.terms import Policy

_MODULES = ("teletensor_worker.services.files", "teletensor_worker.services.published")

if TYPE_CHECKING:
    from teletensor_worker.services import files, published
else:
    files, published = map(imports.Deferred, _MODULES)


def import_all() -> None:
    for name in _MODULES:
        imports.load(name)


class _OpenedOnUse(Service):
    def __init__(self, requests: object, opener: Callable[[], Service]) -> None:
        self.requests, self._opener = requests, opener
        self._service: Service | None = None

    def serve(self, request: m.Request) -> m.Result:
        return self._opened().serve(request)

    def written(self, request: m.Request) -> tuple[int, ...]:
        return self._opened().written(request)

    def close(self) -> None:
        if self._service:
            self._service.close()

    def _opened(self) -> Service:
        self._service = self._service or self._opener()
        return self._service


class Stores:
    def __init__(self, policy: Policy, planner: Planner, budget: Budget) -> None:
        self._policy, self._planner, self._budget = policy, planner, budget
        self._data_dir: files.DataDir | None = None
        self._catalog: published.Catalog | None = None
        self._opening = threading.Lock()
        if policy.data_dir or policy.state_dir:  # A folder that will not do must stop the start.
            self.data_dir()
            self.catalog()

    def data_dir(self) -> "files.DataDir":
        if self._data_dir is None:
            self._data_dir = files.DataDir(self._policy.data_dir, self._policy.data_formats)
        return self._data_dir

    def catalog(self) -> "published.Catalog":
        """Safe on any thread."""
        with self._opening:
            if self._catalog is None:
                state_dir = self._policy.state_dir
                self._catalog = published.Catalog(self._planner, self._budget, state_dir)
            return self._catalog

    def services(self, storages: Storages) -> tuple[Service, ...]:
        """For one session."""
        return (
            _OpenedOnUse(
                FileRequest, lambda: files.FileService(self.data_dir(), storages, self._planner)
            ),
            _OpenedOnUse(
                PublishRequest, lambda: published.PublishService(self.catalog(), storages)
            ),
        )

    def tidy(self) -> None:
        if self._catalog:
            self._catalog.tidy()
