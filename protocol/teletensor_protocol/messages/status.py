"""The request for a worker's state, and its result. docs/command-line.md says what they mean."""

from typing import NamedTuple, TypeAlias

MAX_NAMES_LISTED = 200  # So that a report fits a header, with names of up to 4 KiB.


class Status(NamedTuple):
    pass


class ClientUsage(NamedTuple):
    name: str  # As in the worker's log.
    allocated: int
    storages: int
    queued: int  # Commands that have not finished.
    lease_left: float | None  # In seconds, once its connection has gone.


class NameUsage(NamedTuple):
    name: str
    nbytes: int


class Report(NamedTuple):
    uptime: float
    allocated: int
    limit: int
    total_memory: int
    clients: tuple[ClientUsage, ...]
    published_count: int
    published_bytes: int
    published: tuple[NameUsage, ...]  # The largest, largest first.


Request: TypeAlias = Status
Result: TypeAlias = Report
