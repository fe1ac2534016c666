"""Reads and writes files under --data-dir."""

from pathlib import Path

from teletensor_protocol.messages import files
from teletensor_worker.errors import BadValueError
from teletensor_worker.plan import Planner
from teletensor_worker.service import Service
from teletensor_worker.storages import Storages


class DataDir:
    """One for the worker."""

    def __init__(self, root: Path | None) -> None:
        self.root = root


class FileService(Service):
    requests = files.Request

    def __init__(self, folder: DataDir, storages: Storages, planner: Planner) -> None:
        self._folder = folder

    def serve(self, request: files.Request) -> files.Result:
        raise BadValueError("this worker serves no files")
