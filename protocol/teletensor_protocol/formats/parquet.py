"""Parquet, through pyarrow, a few pages at a time however large its row groups are."""

import bisect
import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from teletensor_protocol import blocks, dtypes
from teletensor_protocol.blocks import Block, shape_of
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.formats import columns, common
from teletensor_protocol.formats.columns import NULLS, RAGGED, ArrowArray, ArrowField
from teletensor_protocol.formats.common import FormatError, IncompleteError, Part, Section, Tiles
from teletensor_protocol.layout import Layout, Shape

_LIBRARY = common.LIBRARIES[common.PARQUET]
_CODECS = ("uncompressed", "snappy", "gzip", "brotli", "zstd", "lz4", "lz4_raw")
_BATCH_VALUES = 1 << 19
_BUFFER_BYTES = 1 << 20
_GROUP_BYTES = 16 << 20  # Of what we write.


class Parquet(columns.Table):
    """Its rows are stored in groups, each of which can only be read from its start."""

    def __init__(self, file: io.FileIO) -> None:
        with common.parsing("it is truncated, or not in Parquet format"):
            self._file = _LIBRARY.load(".parquet").ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            metadata, fields = self._file.metadata, list(self._file.schema_arrow)
            self._groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
            self._leaves = [0, *itertools.accumulate(map(_count_leaves, fields))]
            self._starts = [0, *itertools.accumulate(group.num_rows for group in self._groups)]
            super().__init__(fields)

    def locate(self, name: str) -> Tiles:
        rows = self._starts[-1]
        with common.parsing():
            column, dtype, widths = self.column(name)
            values = self._count_values(column)
            row = tuple(width or 0 for width in widths)
            if None in widths and rows:
                first = next(batch for batch in self.batches(column, 0) if len(batch))
                row = _as_rows(first, dtype, len(widths)).shape[1:]
            if row and 0 not in row and values != rows * np.prod(row):
                raise IncompleteError(f"{RAGGED}, or it has nulls")
        common.check_fits(dtype, (rows, *row), None)
        return Tiles(dtype, (rows, *row), (), _Cursor(self, column, dtype, row).read)

    def group_at(self, row: int) -> tuple[int, int]:
        """The group that has a row, and that group's first row."""
        group = bisect.bisect_right(self._starts, row) - 1
        return group, self._starts[group]

    def _count_values(self, column: int) -> int:
        """How many numbers the metadata says that it has. Raises if that tells of nulls."""
        chunks = [group.column(self._leaves[column]) for group in self._groups if group.num_rows]
        if any(chunk.file_path for chunk in chunks):
            raise FormatError("its data is in other files, which are not followed")
        common.check_codecs({chunk.compression.lower() for chunk in chunks}, _CODECS)
        if any(chunk.statistics and chunk.statistics.null_count for chunk in chunks):
            is_flat = not self._fields[column].type.num_fields  # An empty list counts as a null.
            raise IncompleteError(NULLS if is_flat else f"{RAGGED}, or it has nulls")
        return sum(chunk.num_values for chunk in chunks)

    def batches(self, column: int, group: int) -> Iterator[ArrowArray]:
        """The column, from the start of that group to the end of the file."""
        leaf = self._leaves[column]
        for number, stored in enumerate(self._groups[group:], group):
            rows = _BATCH_VALUES * stored.num_rows // max(stored.column(leaf).num_values, 1)
            # By number, since `iter_batches` takes the dots in a name for a path.
            found = self._file.reader.iter_batches(max(rows, 1), [number], [leaf], False)
            yield from (batch.column(0) for batch in found)


class _Cursor:
    """Reads on through a column, and starts again only to go back or to pass over whole groups."""

    def __init__(self, table: Parquet, column: int, dtype: DType, row: Shape) -> None:
        self._table, self._column = table, column
        self._none = np.empty((0, *row), dtype)
        self._batches: Iterator[ArrowArray] | None = None
        self._rows, self._start = self._none, 0

    def read(self, block: Block) -> HostArray:
        start, stop, pieces = block[0].start, block[0].stop, []
        group, first = self._table.group_at(start)
        if self._batches is None or start < self._start or first > self._start + len(self._rows):
            self._batches = self._table.batches(self._column, group)
            self._rows, self._start = self._none, first
        while start < stop:
            if start >= self._start + len(self._rows):
                self._advance(self._batches)
                continue
            piece = self._rows[(slice(start - self._start, stop - self._start), *block[1:])]
            start += len(piece)
            if piece.shape == shape_of(block):
                return piece
            pieces.append(piece.copy())  # A view would keep its whole batch.
            del piece
        return np.concatenate(pieces)

    def _advance(self, batches: Iterator[ArrowArray]) -> None:
        self._rows, self._start = self._none, self._start + len(self._rows)
        with common.parsing():
            rows = _as_rows(next(batches), self._none.dtype, self._none.ndim - 1)
        if len(rows) and rows.shape[1:] != self._none.shape[1:]:
            raise IncompleteError(RAGGED)
        self._rows = rows


def _as_rows(array: ArrowArray, dtype: DType, depth: int) -> HostArray:
    array.validate()
    shape = [len(array)]
    for _ in range(depth):
        if array.null_count:
            raise IncompleteError(NULLS)
        width = getattr(array.type, "list_size", None)
        if width is None:
            lengths = np.diff(array.offsets.to_numpy()) if len(array) else np.zeros(1, int)
            if (lengths != (width := int(lengths[0]))).any():
                raise IncompleteError(RAGGED)
        shape.append(width)
        array = array.flatten()
    if array.null_count:
        raise IncompleteError(NULLS)
    return np.asarray(array.to_numpy(zero_copy_only=False), dtype).reshape(shape)


def _count_leaves(field: ArrowField) -> int:
    kind = getattr(field.type, "storage_type", field.type)
    return sum(_count_leaves(kind.field(at)) for at in range(kind.num_fields)) or 1


def sections(
    tensors: Mapping[str, Layout], fetch: Callable[[Part], HostArray]
) -> Iterator[Section]:
    """Checks at once, and encodes each row group only when it is asked for."""
    _LIBRARY.load()
    for name, (dtype, _, shape, _) in tensors.items():
        common.refuse_bfloat16(dtype, "Parquet")
        if dtype in dtypes.COMPLEX or not shape or 0 in shape[1:]:
            raise FormatError(f"Parquet cannot hold {name!r}, which is {dtype} {shape}; use .npz")
    lengths = {name: layout.shape[0] for name, layout in tensors.items()}
    if len(set(lengths.values())) > 1:
        raise FormatError(f"the columns of a Parquet file must be equally long, not {lengths}")
    return _encode(tensors, max(lengths.values(), default=0), fetch)


def _encode(
    tensors: Mapping[str, Layout], rows: int, fetch: Callable[[Part], HostArray]
) -> Iterator[Section]:
    pa, sink = _LIBRARY.load(), _Sink()

    def table(group: slice) -> object:
        arrays = {}
        for name, layout in tensors.items():
            values = fetch(Part(name, (group, *(slice(0, size) for size in layout.shape[1:]))))
            arrays[name] = pa.array(values.ravel())
            for width in reversed(values.shape[1:]):
                arrays[name] = pa.FixedSizeListArray.from_arrays(arrays[name], width)
        return pa.table(arrays)

    row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in tensors.values())
    schema = table(slice(0, 0)).schema  # type: ignore[attr-defined]
    options = {"compression": "none", "use_dictionary": False}
    with _LIBRARY.load(".parquet").ParquetWriter(sink, schema, **options) as writer:
        for (group,) in blocks.blocks((rows,), _GROUP_BYTES // max(row_bytes, 1)):
            writer.write_table(table(group))
            yield from sink.drain()
    yield from sink.drain()


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self._written: list[bytes] = []
        self._drained = 0

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._written.append(bytes(data))
        return len(data)

    def drain(self) -> Iterator[Section]:
        data, self._written = b"".join(self._written), []
        yield Section("", self._drained, data)
        self._drained += len(data)
