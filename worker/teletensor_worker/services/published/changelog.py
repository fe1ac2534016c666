"""The log of changes beside a data file. docs/storage.md describes it.

Each entry names the one before it, and a version's record names its last. So writers that race can
share a log, and an entry counts only once a record leads to it.
"""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from teletensor_protocol import codec, dtypes, limits, schema
from teletensor_protocol.layout import Layout
from teletensor_worker.errors import FileError
from teletensor_worker.services.published import changes
from teletensor_worker.services.published.disk import DataFile
from teletensor_worker.services.published.extents import Cursor, Steps
from teletensor_worker.services.published.keys import Integers
from teletensor_worker.services.published.records import LoggedEdit, LogHeader
from teletensor_worker.services.published.revisions import Heap, Revision, row_bytes

ENTRY_BYTES = 32 << 10  # Replaying an entry takes about as long as reading this many bytes.
_PREFIX = struct.Struct("<II")  # The header's length and checksum.


class Change(NamedTuple):
    """One part's share of an entry."""

    part: int
    revision: Revision  # The part after it.
    positions: Integers
    added: range


def header_bytes(previous: int, entry: Sequence[Change]) -> int:
    return len(_header(previous, entry, 0))


def entry_bytes(previous: int, entry: Sequence[Change]) -> int:
    return header_bytes(previous, entry) + sum(
        each.positions.nbytes
        + row_bytes(each.revision.layout) * (len(each.positions) + len(each.added))
        for each in entry
    )


def write(
    heap: Heap, log: DataFile, start: int, previous: int, entry: Sequence[Change]
) -> Steps[None]:
    cursor = Cursor(heap, log, start + header_bytes(previous, entry))
    for _, revision, positions, added in entry:
        yield from cursor.write_host(positions)
        yield from cursor.write_rows(revision, positions)
        size = row_bytes(revision.layout)
        tail = Layout(dtypes.uint8, added.start * size, (len(added) * size,), (1,))
        yield from cursor.write(revision.block, tail)
    log.write(start, _header(previous, entry, cursor.checksum))
    log.sync()


def replay(heap: Heap, log: DataFile, last: int, parts: list[Revision]) -> Steps[None]:
    """Replaces each of `parts` with its revision after the entry at `last`."""
    cursor, entries = Cursor(heap, log), []
    while last >= 0:
        yield from cursor.spend(ENTRY_BYTES // 4)
        entries.append(_read_header(log, last))
        last = entries[-1][0].previous
    for header, cursor.position in reversed(entries):
        cursor.checksum = 0
        yield from cursor.spend(ENTRY_BYTES)
        for part, length, count in header.edits:
            positions = np.frombuffer((yield from cursor.read_host(8 * count)), np.int64)
            try:
                given = changes.rows_for(parts[part].layout, length, positions)
            except (ValueError, IndexError) as error:
                raise FileError(f"{log.path} is damaged: {error}") from None
            before = parts[part]
            rows = heap.allocator.new_block(given.nbytes)
            try:
                yield from cursor.read(rows, rows.nbytes)
                parts[part] = before.edited(length, positions, rows)
            except BaseException:
                rows.drop()
                raise
            before.drop(fits=False)
        cursor.check(int.from_bytes(header.checksum, "little"))


def _header(previous: int, entry: Sequence[Change], checksum: int) -> bytes:
    """Its length does not depend on the checksum."""
    edits = tuple(
        LoggedEdit(part, revision.layout.shape[0], len(positions))
        for part, revision, positions, _ in entry
    )
    body = codec.pack(LogHeader(previous, edits, checksum.to_bytes(4, "little")))
    return _PREFIX.pack(len(body), zlib.crc32(body)) + body


def _read_header(log: DataFile, start: int) -> tuple[LogHeader, int]:
    """And where it ends."""
    length, checksum = _PREFIX.unpack(log.read(start, _PREFIX.size))
    body = log.read(start + _PREFIX.size, min(length, limits.MAX_HEADER_BYTES))
    try:
        if zlib.crc32(body) != checksum:
            raise ValueError("its checksum is wrong")
        header: LogHeader = schema.parser(LogHeader)(codec.unpack(body))
        if header.previous >= start:
            raise ValueError("its entries are out of order")
    except ValueError as error:
        raise FileError(f"{log.path} is damaged: {error}") from None
    return header, start + _PREFIX.size + length
