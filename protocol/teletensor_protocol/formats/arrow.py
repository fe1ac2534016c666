"""Arrow's IPC files (Feather 2) and streams. pyarrow reads the schema and has the codecs."""

import bisect
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from teletensor_protocol import blocks, dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import arrow_batches, columns, common
from teletensor_protocol.formats.arrow_batches import Batch, Buffer
from teletensor_protocol.formats.columns import ArrowField, ArrowType
from teletensor_protocol.formats.common import Elements, FormatError, IncompleteError

_OFFSETS_AT_ONCE = 1 << 18


class _Run(NamedTuple):
    """The numbers that one batch has of a column."""

    batch: Batch
    buffer: int
    first: int
    length: int


class Arrow(columns.Table):
    def __init__(self, file: io.FileIO) -> None:
        self._pa, self._file = common.LIBRARIES[common.ARROW].load(), file
        with common.parsing("it is truncated, or not in Arrow format"):
            start = file.read(len(arrow_batches.MAGIC))
            if start.startswith(b"FEA1"):
                raise FormatError("it is in Feather 1; write it again with a current library")
            is_stream = start != arrow_batches.MAGIC
            file.seek(0)
            ipc = self._pa.ipc
            fields = list((ipc.open_stream if is_stream else ipc.open_file)(file).schema)
            batches, is_big_endian = arrow_batches.read_headers(file, is_stream=is_stream)
            self._batches = [batch for batch in batches if batch.rows]
            self._byte_order: Literal["<", ">"] = ">" if is_big_endian else "<"
            # A batch has a node for each of these, and then their buffers in the same order.
            nested = [list(_nested_types(field)) for field in fields]
            self._types = list(itertools.chain(*nested))
            self._first_nodes = [0, *itertools.accumulate(map(len, nested))]
            self._counts_before = np.cumsum([(0, 0, 0), *self._counts()], axis=0).tolist()
            for batch in self._batches:
                if self._first_buffer(batch, len(self._types)) != len(batch.buffers):
                    raise ValueError("a batch does not have the schema's buffers")
            super().__init__(fields)

    def locate(self, name: str) -> Elements:
        with common.parsing():
            column, dtype, widths = self.column(name)
            nodes = range(*self._first_nodes[column : column + 2])
            if any(any(b.nodes[nodes.start : nodes.stop, 1].tolist()) for b in self._batches):
                raise IncompleteError(columns.NULLS)
            runs = [self._run(batch, nodes, widths) for batch in self._batches]
        shape = (sum(batch.rows for batch in self._batches), *(width or 0 for width in widths))
        common.check_fits(dtype, shape, None)
        values = _Values(self._file, [run for run in runs if run.length], dtype)
        return Elements(dtype.newbyteorder(self._byte_order), shape, False, False, values.fill)

    def _counts(self) -> Iterator[tuple[int, int, int]]:
        """For each node: its buffers, and whether it is a union, and whether it is of views."""
        pa = self._pa
        for kind in self._types:
            is_union = pa.types.is_union(kind)
            has_no_bitmap = is_union or pa.types.is_null(kind) or pa.types.is_run_end_encoded(kind)
            has_views = pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)
            yield kind.num_buffers - has_no_bitmap, is_union, has_views

    def _first_buffer(self, batch: Batch, node: int) -> int:
        count, unions, views = self._counts_before[node]
        extra = int(batch.extra_buffers[:views].sum()) if views else 0
        return int(count + unions * batch.is_legacy + extra)

    def _run(self, batch: Batch, nodes: range, widths: list[int | None]) -> _Run:
        """Follows the levels of lists down to the numbers. It fills in widths that are unknown."""
        first, length = 0, batch.rows
        for level, node in enumerate(nodes):
            if not 0 <= first <= int(batch.nodes[node, 0]) - length:
                raise FormatError("it is damaged: a column is shorter than its batch")
            buffer, kind = self._first_buffer(batch, node) + 1, self._types[node]
            if level == len(widths) or not length:
                break
            if isinstance(kind, self._pa.FixedSizeListType):
                first, width = first * kind.list_size, kind.list_size
            else:
                code = "i8" if isinstance(kind, self._pa.LargeListType) else "i4"
                offsets = Buffer(self._file, batch, buffer)
                first, width = _spacing(offsets, np.dtype(self._byte_order + code), first, length)
            if widths[level] not in (None, width):
                raise IncompleteError(columns.RAGGED)
            widths[level], length = width, length * width
        return _Run(batch, buffer, first, length)


def _nested_types(field: ArrowField) -> Iterator[ArrowType]:
    yield (kind := getattr(field.type, "storage_type", field.type))
    for at in range(kind.num_fields):
        yield from _nested_types(kind.field(at))


def _spacing(buffer: Buffer, dtype: dtypes.DType, first: int, lists: int) -> tuple[int, int]:
    """Where the first of some lists starts, and how long each of them is."""
    start = width = 0
    for (at,) in blocks.blocks((lists + 1,), _OFFSETS_AT_ONCE):
        offsets = np.empty(at.stop - at.start, dtype)
        buffer.fill((first + at.start) * dtype.itemsize, offsets.view(np.uint8).data)
        if not at.start:
            start, width = int(offsets[0]), int(offsets[1]) - int(offsets[0])
        if width < 0 or (offsets != start + width * np.arange(at.start, at.stop)).any():
            raise IncompleteError(columns.RAGGED)
    return start, width


class _Values:
    """A column's numbers, as if they lay in one run of bytes."""

    def __init__(self, file: io.FileIO, runs: Sequence[_Run], dtype: dtypes.DType) -> None:
        self._file, self._runs, self._dtype = file, runs, dtype
        self._starts = [0, *itertools.accumulate(run.length * dtype.itemsize for run in runs)]
        self._current: tuple[int, Buffer | HostArray] | None = None

    def fill(self, offset: int, out: memoryview) -> None:
        with common.parsing():
            while out:
                number = bisect.bisect_right(self._starts, offset) - 1
                piece = out[: self._starts[number + 1] - offset]
                at = self._runs[number].first * self._dtype.itemsize + offset - self._starts[number]
                if isinstance(source := self._select(number), Buffer):
                    source.fill(at, piece)
                else:
                    bits = np.unpackbits(
                        source[at // 8 :][: len(piece) // 8 + 2], bitorder="little"
                    )
                    piece[:] = bits[at % 8 :][: len(piece)].data
                offset, out = offset + len(piece), out[len(piece) :]

    def _select(self, number: int) -> Buffer | HostArray:
        """The buffer of a run, or for booleans all of its bits."""
        if self._current is None or self._current[0] != number:
            batch, buffer, first, length = self._runs[number]
            source, bits = Buffer(self._file, batch, buffer), None
            if self._dtype == dtypes.bool_:
                bits = np.empty(math.ceil((first + length) / 8), np.uint8)
                source.fill(0, bits.data)
            self._current = number, source if bits is None else bits
        return self._current[1]
