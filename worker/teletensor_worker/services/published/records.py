"""The stored form's own records. docs/storage.md describes them.

Every later release must read them, so they only ever gain fields. The wire's records may change
freely, as long as the two functions here follow.
"""

from typing import NamedTuple

from teletensor_protocol import codec
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import published as wire


class StoredLayout(NamedTuple):
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(layout: Layout) -> "StoredLayout":
        return StoredLayout(layout.dtype, layout.offset, layout.shape, layout.strides)

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.offset, self.shape, self.strides)


class StoredVersion(NamedTuple):
    number: int
    id: bytes
    members: tuple[bytes, ...]
    holders: int
    sweeps: bool


class StoredItem(NamedTuple):
    key: str | None
    layout: StoredLayout
    is_sharded: bool
    dim: int | None
    ranks: tuple[int, ...]


class StoredContents(NamedTuple):
    items: tuple[StoredItem, ...]
    addresses: tuple[str, ...]


class Extent(NamedTuple):
    """A stretch of a data file, which becomes one buffer."""

    nbytes: int
    checksum: int


class StoredPart(NamedTuple):
    extent: int
    layout: StoredLayout


class Index(NamedTuple):
    extents: tuple[Extent, ...]
    parts: tuple[StoredPart, ...]

    @property
    def nbytes(self) -> int:
        return sum(extent.nbytes for extent in self.extents)


class History(NamedTuple):
    """How a version follows from the data file of an earlier one."""

    base: bytes  # That version's id, which names the data file and the log.
    last: int  # Where in the log its latest entry starts, or -1.
    end: int  # And ends.
    entries: int
    longest: tuple[int, ...]  # The most rows that each part has had.


class Format2Fields(NamedTuple):
    """What format 2 adds."""

    spares: tuple[tuple[tuple[int, ...], ...], ...]  # For each item.
    metadata: str
    history: History | None


class Record(NamedTuple):
    name: str
    version: StoredVersion
    rank: int
    contents: StoredContents
    data: Index | None
    extras: Format2Fields | None = None

    @property
    def history(self) -> History | None:
        return self.extras.history if self.extras else None

    def pack(self) -> bytes:
        return codec.pack(self if self.extras else self[:-1])


class LoggedEdit(NamedTuple):
    part: int
    length: int
    positions: int  # How many. They follow the header in int64, and then come the rows.


class LogHeader(NamedTuple):
    previous: int  # Where the entry before starts, or -1.
    edits: tuple[LoggedEdit, ...]
    checksum: bytes  # Of the positions and the rows.


def to_disk(commit: wire.CommitVersion, data: Index | None, history: History | None) -> Record:
    version, contents = commit.version, commit.contents
    items = tuple(
        StoredItem(each.key, StoredLayout.of(each.layout), each.is_sharded, each.dim, each.ranks)
        for each in contents.items
    )
    extras = Format2Fields(
        tuple(each.spares for each in contents.items), contents.metadata, history
    )
    return Record(
        commit.name,
        StoredVersion(version.number, version.id, version.members, version.holders, version.sweeps),
        commit.rank,
        StoredContents(items, contents.addresses),
        data,
        extras if any(extras.spares) or extras.metadata or history else None,
    )


def to_wire(record: Record) -> wire.CommitVersion:
    version, contents = record.version, record.contents
    extras = record.extras or Format2Fields(((),) * len(contents.items), "", None)
    items = tuple(
        wire.Item(each.key, each.layout.layout, each.is_sharded, each.dim, each.ranks, spares)
        for each, spares in zip(contents.items, extras.spares, strict=True)
    )
    return wire.CommitVersion(
        record.name,
        wire.Version(version.number, version.id, version.members, version.holders, version.sweeps),
        record.rank,
        wire.Contents(items, contents.addresses, extras.metadata),
    )
