"""Arrow's IPC files (Feather 2) and streams, through pyarrow, a record batch at a time.

pyarrow tells a batch's length and its nulls only once it has decoded the batch. Shapes must be
known before any data moves, so those few numbers are read from the headers here.
"""

import io
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from teletensor_protocol.formats import columns, common
from teletensor_protocol.formats.columns import ArrowArray, ArrowField
from teletensor_protocol.formats.common import FormatError, IncompleteError

_MAGIC = b"ARROW1"
_CONTINUATION = -1
_RECORD_BATCH = 3


class _Batch(NamedTuple):
    offset: int
    rows: int
    nodes: list[tuple[int, ...]]  # The length and the nulls of each field and inner field.


class Arrow(columns.Table):
    """The format has two codecs, LZ4 and Zstandard, and no way to name another."""

    def __init__(self, file: io.FileIO) -> None:
        self._pa, self._file = common.LIBRARIES[common.ARROW].load(), file
        with common.parsing("it is truncated, or not in Arrow format"):
            self._is_stream = file.read(len(_MAGIC)) != _MAGIC
            fields = list(self._open([]).schema)
            self._batches = list(_streamed(file) if self._is_stream else _listed(file))
            self._nodes = [0, *itertools.accumulate(map(_count_nodes, fields))]
            super().__init__(fields, [batch.rows for batch in self._batches])

    def count_values(self, column: int) -> int:
        first, stop = self._nodes[column : column + 2]
        if any(nulls for batch in self._batches for _, nulls in batch.nodes[first:stop]):
            raise IncompleteError(columns.NULLS)
        return sum(batch.nodes[stop - 1][0] for batch in self._batches)

    def batches(self, column: int, group: int) -> Iterator[ArrowArray]:
        reader = self._open([column])
        if self._is_stream:
            reader.read_next_batch()  # The dictionaries come first, and are needed for any batch.
        for number, batch in enumerate(self._batches[group:], group):
            self._file.seek(batch.offset)
            yield (reader.read_next_batch() if self._is_stream else reader.get_batch(number))[0]

    def _open(self, wanted: list[int]) -> ArrowArray:
        ipc = self._pa.ipc
        self._file.seek(0)
        options = ipc.IpcReadOptions(included_fields=wanted)
        return (ipc.open_stream if self._is_stream else ipc.open_file)(self._file, options=options)


def _count_nodes(field: ArrowField) -> int:
    kind = getattr(field.type, "storage_type", field.type)
    return 1 + sum(_count_nodes(kind.field(at)) for at in range(kind.num_fields))


class _FlatTable(NamedTuple):
    """A table in a FlatBuffer, whose fields go by their numbers in Arrow's schema."""

    data: bytearray
    start: int

    @classmethod
    def behind(cls, data: bytearray, pointer: int = 0) -> "_FlatTable":
        return cls(data, pointer + struct.unpack_from("<I", data, pointer)[0])

    def place(self, field: int) -> int:
        """Zero if it is left out."""
        directory = self.start - struct.unpack_from("<i", self.data, self.start)[0]
        if 4 + 2 * field >= struct.unpack_from("<H", self.data, directory)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self.data, directory + 4 + 2 * field)[0]
        return offset and self.start + offset

    def number(self, field: int, code: str) -> int:
        place = self.place(field)
        return place and int(struct.unpack_from(code, self.data, place)[0])

    def structs(self, field: int, code: str) -> list[tuple[int, ...]]:
        if not self.place(field):
            return []
        start = self.behind(self.data, self.place(field)).start
        nbytes = struct.unpack_from("<I", self.data, start)[0] * struct.calcsize(code)
        return list(struct.iter_unpack(code, self.data[start + 4 : start + 4 + nbytes]))


def _listed(file: io.FileIO) -> Iterator[_Batch]:
    end = common.size_of(file) - len(_MAGIC) - 4
    length = _int32(file, end)
    footer = _FlatTable.behind(common.read_at(file, end - length, length))
    for offset, _, _ in footer.structs(3, "<qi4xq"):
        yield next(_streamed(file, offset))


def _streamed(file: io.FileIO, offset: int = 0) -> Iterator[_Batch]:
    while offset < common.size_of(file):
        start = offset + 4 if _int32(file, offset) == _CONTINUATION else offset
        if not (length := _int32(file, start)):
            return
        message = _FlatTable.behind(common.read_at(file, start + 4, length))
        end = start + 4 + length + max(message.number(3, "<q"), 0)
        if end > common.size_of(file):
            raise FormatError("it is truncated")
        if message.number(1, "<B") == _RECORD_BATCH:
            header = message.behind(message.data, message.place(2))
            yield _Batch(offset, header.number(0, "<q"), header.structs(1, "<qq"))
        offset = end


def _int32(file: io.FileIO, offset: int) -> int:
    return int.from_bytes(common.read_at(file, offset, 4), "little", signed=True)
