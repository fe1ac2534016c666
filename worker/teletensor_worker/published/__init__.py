"""Snapshots that outlive their client."""

from pathlib import Path

from teletensor_protocol.messages import published
from teletensor_worker.memory import Budget
from teletensor_worker.plan import Planner
from teletensor_worker.service import Service
from teletensor_worker.storages import Storages


class Catalog:
    """One for the worker."""

    def __init__(self, planner: Planner, budget: Budget, state_dir: Path | None) -> None:
        self._state_dir = state_dir

    def tidy(self) -> None:
        """For idle moments, on the serving thread."""

    def summary(self) -> dict[str, int]:
        """The bytes held here under each name. Safe on any thread."""
        return {}


class PublishService(Service):
    requests = published.Request

    def __init__(self, catalog: Catalog, storages: Storages) -> None:
        self._catalog = catalog

    def serve(self, request: published.Request) -> published.Result:
        return published.Listing(tuple(self._catalog.summary()))
