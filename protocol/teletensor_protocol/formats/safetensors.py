"""A JSON header, and then the tensors back to back.

The safetensors library judges each file that we read. It does not tell where a tensor lies, and
writes only what is wholly in memory, so the offsets are read and written here.
"""

import contextlib
import io
import json
import os
import struct
from collections.abc import Mapping
from typing import IO, Any

from teletensor_protocol import dtypes
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Container, Elements, FormatError, Section
from teletensor_protocol.layout import Layout

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # The library's limit.
_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": dtypes.bool_,
    "BF16": dtypes.bfloat16,
    **{
        f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype
        for dtype in (*dtypes.INTEGER, dtypes.float16, dtypes.float32, dtypes.float64)
    },
    "C64": dtypes.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Safetensors(Container):
    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        size = common.size_of(file)
        header = _read_header(file, size)
        self._start, self._entries = len(header), _parse(header)
        self.names = list(self._entries)
        try:
            ends = [int(entry["data_offsets"][1]) for entry in self._entries.values()]
        except (TypeError, ValueError, LookupError, OverflowError):
            raise FormatError("its header is damaged: a tensor has no offsets") from None
        if (needs := self._start + max(ends, default=0)) > size:
            raise FormatError(f"it is truncated: it has {size} bytes of {needs}")
        _ask_library(header, size)

    def locate(self, name: str) -> Elements:
        match self._entries[name]:
            case {"dtype": str(code), "shape": [*sizes], "data_offsets": [int(start), int(stop)]}:
                if code not in _DTYPES:
                    raise FormatError(f"it holds {code[:20]!r}, which no tensor can")
                if start >= 0:
                    common.check_fits(_DTYPES[code], tuple(sizes), stop - start)
                    fill = common.filler(self._file, self._start + start)
                    return Elements(_DTYPES[code], tuple(sizes), False, False, fill)
        raise FormatError("its entry in the header is damaged")


def _read_header(file: io.FileIO, size: int) -> bytearray:
    """All that comes before the tensors."""
    fill, prefix = common.filler(file, 0), bytearray(_LENGTH.size)
    fill(0, memoryview(prefix))
    (length,) = _LENGTH.unpack(prefix)
    if length > _MAX_HEADER_BYTES:
        raise FormatError("it is damaged, or not in .safetensors format")
    if len(prefix) + length > size:
        raise FormatError("it is truncated: it ends within its header")
    header = bytearray(len(prefix) + length)
    fill(0, memoryview(header))
    return header


def _parse(header: bytearray) -> dict[str, Any]:
    try:
        entries = {**json.loads(header[_LENGTH.size :].decode())}
        "".join(entries).encode()  # JSON can spell a name that is not text.
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"its header is damaged: {error}") from None
    entries.pop(_METADATA, None)
    return entries


def _ask_library(header: bytearray, size: int) -> None:
    """It maps the file, so it gets a stand-in that nobody can cut short: the header and a hole.

    Where that cannot be made, as under `ulimit -v`, our own checks keep each read in the file.
    """
    import safetensors

    try:
        with contextlib.suppress(MemoryError, OSError), _scratch_file() as stand_in:
            stand_in.write(header)
            stand_in.truncate(size)
            safetensors.safe_open(f"/dev/fd/{stand_in.fileno()}", "numpy")
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is damaged: {str(error)[:200]}") from None


def _scratch_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("safetensors"), "wb")
    import tempfile

    return tempfile.TemporaryFile()


def sections(tensors: Mapping[str, Layout]) -> list[Section]:
    if _METADATA in tensors:
        raise FormatError(f"the name {_METADATA!r} is reserved in .safetensors")
    starts, end = {}, 0
    # With the widest elements first, every tensor is aligned for those who map the file.
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        starts[name], end = end, end + tensors[name].nbytes
    entries = {}
    for name, layout in tensors.items():
        if layout.dtype not in _CODES:
            raise FormatError(f".safetensors cannot hold {layout.dtype}; save it as .npy or .npz")
        entries[name] = {
            "dtype": _CODES[layout.dtype],
            "shape": layout.shape,
            "data_offsets": (starts[name], starts[name] + layout.nbytes),
        }
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise FormatError("these are too many names for one .safetensors file")
    header = _LENGTH.pack(len(text)) + text
    data = (Section("", len(header) + start, name) for name, start in starts.items())
    return [Section("", 0, header), *data]
