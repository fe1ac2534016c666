"""Requests for published tensors, and their results. See docs/protocol-published.md."""

from typing import NamedTuple, TypeAlias

from teletensor_protocol.layout import Layout

ID_BYTES = 16
WORKER_ID_BYTES = 8
MAX_NAME_CHARS = 1024
MAX_MEMBERS = 1024
MAX_TABLE_BYTES = 512 << 10  # Of a version's contents, and of one worker's parts, in msgpack.
MAX_METADATA_BYTES = 64 << 10  # In JSON.
MAX_TURN_SECONDS = 3600.0

READ_ONLY = "a published tensor is read-only; write to a clone() of it"


class Version(NamedTuple):
    number: int
    id: bytes
    members: tuple[bytes, ...]  # The ids of the workers that must commit it, in order of rank.
    holders: int  # How many of the first members have data. With none, it unpublishes the name.
    sweeps: bool  # No worker but the members can have an earlier version.


class Item(NamedTuple):
    """One tensor."""

    key: str | None  # None if it was not published in a dict.
    layout: Layout
    is_sharded: bool
    dim: int | None
    ranks: tuple[int, ...]  # Which member has each of its parts.
    spares: tuple[tuple[int, ...], ...] = ()  # The same, for each further replica.

    @property
    def replicas(self) -> tuple[tuple[int, ...], ...]:
        return (self.ranks, *self.spares)


class Place(NamedTuple):
    """What one of a worker's parts is a copy of."""

    item: int
    part: int
    replica: int


class Contents(NamedTuple):
    items: tuple[Item, ...]
    addresses: tuple[str, ...]  # Of the holders, as the publisher spelt them. For messages.
    metadata: str = ""  # A JSON object, unless empty.

    @property
    def replicas(self) -> int:
        return len(self.items[0].replicas) if self.items else 1

    def places(self) -> dict[int, list[Place]]:
        """Each holder's parts, in order: those of the first replica, item by item, and so on."""
        places: dict[int, list[Place]] = {}
        for replica in range(self.replicas):
            for at, item in enumerate(self.items):
                for part, rank in enumerate(item.replicas[replica]):
                    places.setdefault(rank, []).append(Place(at, part, replica))
        return places

    def owners(self) -> set[tuple[int, ...]]:
        """For each part, the ranks that have a copy."""
        return {ranks for item in self.items for ranks in zip(*item.replicas, strict=True)}


class Part(NamedTuple):
    storage: int
    layout: Layout


class Edit(NamedTuple):
    """What a change does to one part."""

    length: int  # How many rows it has afterwards.
    positions: Part | None  # Of the rows that are replaced: rising, in int64.
    rows: Part | None  # For those positions, and then for each row that is added.


class Commitment(NamedTuple):
    """A version that one worker has committed."""

    version: Version
    rank: int
    is_settled: bool  # Every member has committed it.
    damage: str  # Unless empty, why no more is known of the version than its number and id.
    is_unreadable: bool = False  # Its data has been found damaged or missing.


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
    storages: tuple[int, ...]  # An unused id for each part, or for the first replica's.


class TieVersion(NamedTuple):
    name: str
    id: bytes
    storage: int  # An unused id. Freeing it withdraws `id`.


class TakeTurn(NamedTuple):
    name: str
    id: bytes
    seconds: float  # How long the turn lasts, unless it is asked for again.


class FindKeys(NamedTuple):
    column: int  # A storage that was borrowed.
    keys: Part
    storage: int  # An unused id, for the result.


class StageChange(NamedTuple):
    name: str
    id: bytes
    base: bytes  # The id of the version that it changes.
    edits: tuple[Edit, ...]  # One for each of this worker's parts.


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
    | TieVersion
    | TakeTurn
    | FindKeys
    | StageChange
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


class KeysFound(NamedTuple):
    pairs: int  # The result has a row of positions in `keys`, then one of positions in the column.


class TurnAwaited(NamedTuple):
    ahead: int  # How many other writers come first.


class VersionPending(NamedTuple):
    """The work is not done, and other clients get a turn first. Ask again."""


class VersionOvertaken(NamedTuple):
    """Another client has got ahead. Look the name up again."""


Result: TypeAlias = (
    NameList
    | VersionContents
    | VersionViews
    | KeysFound
    | TurnAwaited
    | VersionPending
    | VersionOvertaken
)
