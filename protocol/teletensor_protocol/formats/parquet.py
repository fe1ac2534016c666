"""Parquet, through pyarrow, a few pages at a time however large its row groups are."""

import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from teletensor_protocol import blocks, dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import columns, common
from teletensor_protocol.formats.columns import ArrowArray, ArrowField
from teletensor_protocol.formats.common import FormatError, IncompleteError, Part, Section
from teletensor_protocol.layout import Layout

_LIBRARY = common.LIBRARIES[common.PARQUET]
_CODECS = ("uncompressed", "snappy", "gzip", "brotli", "zstd", "lz4", "lz4_raw")
_BATCH_VALUES = 1 << 19
_BUFFER_BYTES = 1 << 20
_GROUP_BYTES = 16 << 20  # Of what we write.


class Parquet(columns.Table):
    def __init__(self, file: io.FileIO) -> None:
        with common.parsing("it is truncated, or not in Parquet format"):
            self._file = _LIBRARY.load(".parquet").ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            metadata, fields = self._file.metadata, list(self._file.schema_arrow)
            self._groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
            self._leaves = [0, *itertools.accumulate(map(_count_leaves, fields))]
            super().__init__(fields, [group.num_rows for group in self._groups])

    def count_values(self, column: int) -> int:
        chunks = [group.column(self._leaves[column]) for group in self._groups if group.num_rows]
        if any(chunk.file_path for chunk in chunks):
            raise FormatError("its data is in other files, which are not followed")
        common.check_codecs({chunk.compression.lower() for chunk in chunks}, _CODECS)
        if any(chunk.statistics and chunk.statistics.null_count for chunk in chunks):
            is_flat = not self._fields[column].type.num_fields  # An empty list counts as a null.
            raise IncompleteError(
                columns.NULLS if is_flat else f"{columns.RAGGED}, or it has nulls"
            )
        return sum(chunk.num_values for chunk in chunks)

    def batches(self, column: int, group: int) -> Iterator[ArrowArray]:
        leaf = self._leaves[column]
        for number, stored in enumerate(self._groups[group:], group):
            rows = _BATCH_VALUES * stored.num_rows // max(stored.column(leaf).num_values, 1)
            # By number, since `iter_batches` takes the dots in a name for a path.
            found = self._file.reader.iter_batches(max(rows, 1), [number], [leaf], False)
            yield from (batch.column(0) for batch in found)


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
