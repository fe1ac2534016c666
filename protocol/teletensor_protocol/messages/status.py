"""The request for a worker's state, and its result. docs/command-line.md says what they mean."""

from typing import NamedTuple, TypeAlias

MAX_NAMES_LISTED = 200  # So that a report fits a header, with names of up to 4 KiB.
MAX_REPLICATION_BYTES = 128 << 10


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


class Replication(NamedTuple):
    """Where the newest settled version of a name with replicas should have its copies."""

    name: str
    number: int
    holders: tuple[bytes, ...]  # The workers' ids, in order of rank.
    owners: tuple[tuple[int, ...], ...]  # For each part, the ranks that have a copy.
    is_here: bool  # This worker has nothing that it cannot read.


class Report(NamedTuple):
    uptime: float
    allocated: int
    limit: int
    total_memory: int
    clients: tuple[ClientUsage, ...]
    published_count: int
    published_bytes: int
    published: tuple[NameUsage, ...]  # The largest, largest first.
    worker: bytes = b""  # Its id.
    replicated: tuple[Replication, ...] = ()


Request: TypeAlias = Status
Result: TypeAlias = Report
