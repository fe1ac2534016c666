"""Requests for published tensors, and their results. docs/publishing.md says what each means.

`Version`, `Item` and `Contents` are also part of what a worker stores on disk.
"""

from typing import NamedTuple, TypeAlias

from teletensor_protocol.layout import Layout

ID_BYTES = 16
WORKER_ID_BYTES = 8
MAX_NAME_CHARS = 1024
MAX_MEMBERS = 1024
MAX_TABLE_BYTES = 512 << 10  # Of a version's contents, and of one worker's parts, in msgpack.

READ_ONLY = "a published tensor is read-only; write to a clone() of it"


class Version(NamedTuple):
    number: int
    id: bytes
    members: tuple[bytes, ...]  # The ids of the workers that must commit it, in order of rank.
    holders: int  # How many of the first members have data. With none, it unpublishes the name.
    sweeps: bool  # No worker but the members can have an earlier version.


class Item(NamedTuple):
    """One tensor. Each worker's parts are dealt out to the items in order."""

    key: str | None  # None if it was not published in a dict.
    layout: Layout
    is_sharded: bool
    dim: int | None
    ranks: tuple[int, ...]  # Which member has each of its parts.


class Contents(NamedTuple):
    items: tuple[Item, ...]
    addresses: tuple[str, ...]  # Of the holders, as the publisher spelt them. For messages.


class Part(NamedTuple):
    storage: int
    layout: Layout


class Commitment(NamedTuple):
    """A version that one worker has committed."""

    version: Version
    rank: int
    is_settled: bool  # Every member has committed it.
    damage: str  # Unless empty, why no more is known of the version than its number and id.


class NameState(NamedTuple):
    """What one worker has under a name."""

    name: str
    highest: int  # Of the numbers claimed or committed here.
    is_claimed: bool  # That number may yet be committed here.
    commitments: tuple[Commitment, ...]


# Requests.


class LookUpName(NamedTuple):
    name: str


class HoldName(NamedTuple):
    name: str
    id: bytes


class ListNames(NamedTuple):
    after: str


class StageVersion(NamedTuple):
    name: str
    id: bytes
    parts: tuple[Part, ...]


class StoreVersion(NamedTuple):
    name: str
    id: bytes


class ClaimName(NamedTuple):
    name: str
    id: bytes
    number: int


class CommitVersion(NamedTuple):
    name: str
    version: Version
    rank: int
    contents: Contents


class SettleVersion(NamedTuple):
    name: str
    id: bytes


class WithdrawVersion(NamedTuple):
    name: str
    id: bytes


class DropVersion(NamedTuple):
    name: str
    id: bytes


class DescribeVersion(NamedTuple):
    name: str
    id: bytes


class BorrowVersion(NamedTuple):
    name: str
    id: bytes
    storages: tuple[int, ...]  # An unused id for each part.


Request: TypeAlias = (
    LookUpName
    | HoldName
    | ListNames
    | StageVersion
    | StoreVersion
    | ClaimName
    | CommitVersion
    | SettleVersion
    | WithdrawVersion
    | DropVersion
    | DescribeVersion
    | BorrowVersion
)


# Results.


class NameList(NamedTuple):
    worker: bytes
    states: tuple[NameState, ...]
    has_more: bool


class VersionContents(NamedTuple):
    contents: Contents


class VersionViews(NamedTuple):
    layouts: tuple[Layout, ...]


class VersionPending(NamedTuple):
    """The disk has more to take or to give. Ask again."""


class VersionOvertaken(NamedTuple):
    """Another client has got ahead. Look the name up again."""


Result: TypeAlias = NameList | VersionContents | VersionViews | VersionPending | VersionOvertaken
