"""Requests for published tensors, and their results."""

from typing import NamedTuple, TypeAlias


class Browse(NamedTuple):
    pass


class Listing(NamedTuple):
    names: tuple[str, ...]


Request: TypeAlias = Browse
Result: TypeAlias = Listing
