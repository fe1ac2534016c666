"""The requests that open a passage: memory through which one worker sends to another on its host.

They go in this order, each after the answer to the last. An answer is the most bytes that a chunk
may have, as an int64, or 0 if the socket has to serve. None of them names any memory.
"""

from typing import NamedTuple, TypeAlias


class AwaitPassage(NamedTuple):
    """To the destination."""

    secret: bytes


class LendPassage(NamedTuple):
    """To the source."""

    secret: bytes


class EnterPassage(NamedTuple):
    """To the destination again."""

    secret: bytes
    receiver: bytes  # As in the `Source` of the takes that will use it.


Request: TypeAlias = AwaitPassage | LendPassage | EnterPassage
