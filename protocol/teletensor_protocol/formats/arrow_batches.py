"""Where the buffers of an Arrow file's record batches lie, and their bytes.

pyarrow gives a batch only whole and in memory of its own, and tells its length and its nulls only
then. So the few numbers that lead to a buffer are read from the headers here.
"""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import FormatError

MAGIC = b"ARROW1"
_CONTINUATION = -1
_RECORD_BATCH = 3
_VERSION_5 = 4
_CODECS = ("lz4", "zstd")  # The format has no way to name another.
_EARLY_COMPRESSION = b"ARROW:experimental_compression"
_LEFT_UNCOMPRESSED = -1
_SKIP_BYTES = 1 << 20


class Batch(NamedTuple):
    rows: int
    nodes: HostArray  # The length and the nulls of each field and inner field.
    buffers: HostArray  # The offset in the body, and the length, of each.
    extra_buffers: HostArray  # How many more each field of string or binary views has.
    body: range  # In the file.
    codec: str | None
    is_legacy: bool  # From before Arrow 1.0, when unions had a bitmap.


class _FlatTable(NamedTuple):
    """A table in a FlatBuffer, whose fields go by their numbers in Arrow's schema."""

    data: bytearray
    places: tuple[int, ...]  # Zero for a field that is left out.

    @classmethod
    def behind(cls, data: bytearray, pointer: int = 0) -> "_FlatTable":
        start = pointer + struct.unpack_from("<I", data, pointer)[0]
        directory = start - struct.unpack_from("<i", data, start)[0]
        count = struct.unpack_from("<H", data, directory)[0] // 2 - 2
        offsets = struct.unpack_from(f"<{count}H", data, directory + 4)
        return cls(data, tuple([offset and start + offset for offset in offsets]))

    def place(self, field: int) -> int:
        return self.places[field] if field < len(self.places) else 0

    def table(self, field: int) -> "_FlatTable":
        return self.behind(self.data, self.place(field))

    def number(self, field: int, code: str) -> int:
        place = self.place(field)
        return place and int(struct.unpack_from(code, self.data, place)[0])

    def records(self, field: int, width: int) -> HostArray:
        """A vector of structs, each as `width` int64."""
        if not (place := self.place(field)):
            return np.empty((0, width), np.int64)
        start = place + struct.unpack_from("<I", self.data, place)[0]
        count = struct.unpack_from("<I", self.data, start)[0]
        return np.ndarray((count, width), "<i8", self.data, start + 4)


def read_headers(file: io.FileIO, *, is_stream: bool) -> tuple[list[Batch], bool]:
    """Also whether the numbers are big-endian."""
    size = common.size_of(file)
    if is_stream:
        messages = list(_messages(file, 0, size))
        schema = messages[0][0].table(2)
    else:
        end = size - len(MAGIC) - 4
        length = int.from_bytes(common.read_at(file, end, 4), "little", signed=True)
        footer = _FlatTable.behind(common.read_at(file, end - length, length))
        messages = [next(_messages(file, at, size)) for at in footer.records(3, 3)[:, 0].tolist()]
        schema = footer.table(1)
    batches = [_batch(*each) for each in messages if each[0].number(1, "<B") == _RECORD_BATCH]
    return batches, bool(schema.number(0, "<h"))


def _messages(file: io.FileIO, offset: int, size: int) -> Iterator[tuple[_FlatTable, range]]:
    while offset < size:
        start = offset
        (length,) = struct.unpack("<i", common.read_at(file, start, 4))
        if length == _CONTINUATION:
            (length,) = struct.unpack("<i", common.read_at(file, start := start + 4, 4))
        if not length:
            return
        message = _FlatTable.behind(common.read_at(file, start + 4, length))
        body = start + 4 + length
        offset = body + max(message.number(3, "<q"), 0)
        if offset > size:
            raise FormatError("it is truncated")
        yield message, range(body, offset)


def _batch(message: _FlatTable, body: range) -> Batch:
    header, is_legacy = message.table(2), message.number(0, "<h") < _VERSION_5
    codec = _CODECS[header.table(3).number(0, "<B")] if header.place(3) else None
    if codec is None and is_legacy and _EARLY_COMPRESSION in message.data:
        raise FormatError("it is compressed as by Arrow 0.17; write it again with a later version")
    if (rows := header.number(0, "<q")) < 0:
        raise FormatError("it is damaged: a batch has a negative length")
    nodes, buffers, extra = header.records(1, 2), header.records(2, 2), header.records(4, 1)
    return Batch(rows, nodes, buffers, extra, body, codec, is_legacy)


class Buffer:
    """One of a batch's buffers. If it is compressed, going back starts it again."""

    def __init__(self, file: io.FileIO, batch: Batch, number: int) -> None:
        offset, length = batch.buffers[number].tolist()
        if not 0 <= offset <= offset + length <= len(batch.body):
            raise FormatError("it is damaged: a buffer lies outside its batch")
        self._file, self._codec = file, batch.codec if length else None
        self._stored = batch.body[offset : offset + length]
        self.nbytes: int = length
        if self._codec:
            (nbytes,) = struct.unpack("<q", common.read_at(file, self._stored.start, 8))
            self._stored = self._stored[8:]
            if nbytes == _LEFT_UNCOMPRESSED:
                self._codec, nbytes = None, len(self._stored)
            self.nbytes = nbytes
        self._stream: io.BufferedIOBase | None = None
        self._reached = 0

    def fill(self, offset: int, out: memoryview) -> None:
        if not 0 <= offset <= self.nbytes - len(out):
            raise FormatError("it is damaged: a buffer is too short")
        if not self._codec:
            return common.filler(self._file, self._stored.start)(offset, out)
        stream, self._stream = self._stream, None  # It is of no use after a failure.
        if stream is None or offset < self._reached:
            stream, self._reached = self._open(), 0
        while skipped := len(stream.read(min(offset - self._reached, _SKIP_BYTES))):
            self._reached += skipped
        self._reached += stream.readinto(out)
        # Reading on to the end has the codec check its checksum.
        if self._reached != offset + len(out) or (self._reached == self.nbytes and stream.read(1)):
            raise FormatError("it is damaged: a buffer is not as long as it says")
        self._stream = stream

    def _open(self) -> io.BufferedIOBase:
        pa = common.LIBRARIES[common.ARROW].load()
        try:  # The same file, which it then reads with no call to Python for every 64 KiB.
            file = pa.OSFile(f"/dev/fd/{self._file.fileno()}")
        except OSError:
            file = pa.PythonFile(self._file, "r")
        stored = file.get_stream(self._stored.start, len(self._stored))
        return cast(io.BufferedIOBase, pa.CompressedInputStream(stored, self._codec))
