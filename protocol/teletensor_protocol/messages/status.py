"""The request for a worker's state, and its result."""

from typing import NamedTuple, TypeAlias


class Status(NamedTuple):
    pass


class Report(NamedTuple):
    clients: int


Request: TypeAlias = Status
Result: TypeAlias = Report
