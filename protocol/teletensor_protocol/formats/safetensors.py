"""A JSON header, and then the tensors back to back.

The safetensors library judges each file that we read. It does not tell where a tensor lies, and
writes only what is wholly in memory, so the offsets are read and written here.
"""

import contextlib
import io
import json
import struct
from collections.abc import Mapping
from typing import Any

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
        self._start, self._header = _read_header(file, size)
        self.names = list(self._header)
        try:
            ends = [int(entry["data_offsets"][1]) for entry in self._header.values()]
        except (TypeError, ValueError, LookupError, OverflowError):
            raise FormatError("its header is damaged: a tensor has no offsets") from None
        if (needs := self._start + max(ends, default=0)) > size:
            raise FormatError(f"it is truncated: it has {size} bytes of {needs}")
        _ask_library(file)

    def locate(self, name: str) -> Elements:
        match self._header[name]:
            case {"dtype": str(code), "shape": [*sizes], "data_offsets": [int(start), int(stop)]}:
                if code not in _DTYPES:
                    raise FormatError(f"it holds {code[:20]!r}, which no tensor can")
                if start >= 0:
                    common.check_fits(_DTYPES[code], tuple(sizes), stop - start)
                    fill = common.filler(self._file, self._start + start)
                    return Elements(_DTYPES[code], tuple(sizes), False, False, fill)
        raise FormatError("its entry in the header is damaged")


def _read_header(file: io.FileIO, size: int) -> tuple[int, dict[str, Any]]:
    """Where the tensors start, and their entries."""
    fill, prefix = common.filler(file, 0), bytearray(_LENGTH.size)
    fill(0, memoryview(prefix))
    (length,) = _LENGTH.unpack(prefix)
    if length > _MAX_HEADER_BYTES:
        raise FormatError("it is damaged, or not in .safetensors format")
    if len(prefix) + length > size:
        raise FormatError("it is truncated: it ends within its header")
    text = bytearray(length)
    fill(len(prefix), memoryview(text))
    try:
        header = {**json.loads(text.decode())}
        "".join(header).encode()  # JSON can spell a name that is not text.
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"its header is damaged: {error}") from None
    header.pop(_METADATA, None)
    return len(prefix) + length, header


def _ask_library(file: io.FileIO) -> None:
    import safetensors

    try:
        # It maps all of the file to look at the header, which `ulimit -v` and some file systems
        # forbid. Our own checks are then enough to keep each read within the file.
        with contextlib.suppress(MemoryError, OSError):
            safetensors.safe_open(f"/dev/fd/{file.fileno()}", "numpy")
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is damaged: {str(error)[:200]}") from None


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
