"""Requests for files under a worker's --data-dir, and their results."""

from typing import NamedTuple, TypeAlias


class Glob(NamedTuple):
    pattern: str


class Paths(NamedTuple):
    paths: tuple[str, ...]


Request: TypeAlias = Glob
Result: TypeAlias = Paths
