"""A JSON header, and then the tensors back to back.

The safetensors library maps what it reads and writes only what is wholly in memory, so the format
is read and written here. The tests hold it to that library's verdicts.
"""

import io
import itertools
import json
import math
import operator
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from teletensor_protocol import dtypes
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Container, Elements, FormatError, Section
from teletensor_protocol.layout import Layout, Shape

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
_BITS = {
    **{code: 8 * dtype.itemsize for code, dtype in _DTYPES.items()},
    **{f"F8_{kind}": 8 for kind in ("E5M2", "E4M3", "E8M0", "E5M2FNUZ", "E4M3FNUZ")},
    "F6_E2M3": 6,
    "F6_E3M2": 6,
    "F4": 4,
}


class _Entry(NamedTuple):
    code: str
    shape: Shape
    start: int
    stop: int


class Safetensors(Container):
    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        size = common.size_of(file)
        header = _read_header(file, size)
        self._start, self._entries = len(header), _parse(header)
        self.names = list(self._entries)
        needs = self._start + _check_layout(self._entries.values())
        if needs > size:
            raise FormatError(f"it is truncated: it has {size} bytes of {needs}")
        if needs < size:
            raise FormatError(f"it is damaged: {size - needs} bytes belong to no tensor")

    def locate(self, name: str) -> Elements:
        code, shape, start, _ = self._entries[name]
        if code not in _DTYPES:
            raise FormatError(f"it holds {code!r} (float{_BITS[code]}), which no tensor can")
        common.check_fits(_DTYPES[code], shape, None)
        fill = common.filler(self._file, self._start + start)
        return Elements(_DTYPES[code], shape, False, False, fill)


def _read_header(file: io.FileIO, size: int) -> bytearray:
    """All that comes before the tensors."""
    (length,) = _LENGTH.unpack(common.read_at(file, 0, _LENGTH.size))
    if length > _MAX_HEADER_BYTES:
        raise FormatError("it is damaged, or not in .safetensors format")
    if _LENGTH.size + length > size:
        raise FormatError("it is truncated: it ends within its header")
    return common.read_at(file, 0, _LENGTH.size + length)


def _parse(header: bytearray) -> dict[str, _Entry]:
    with common.parsing("its header is damaged"):
        entries = {**json.loads(header[_LENGTH.size :].decode())}
        # Python's JSON takes NaN, and spells strings that are not text.
        json.dumps(entries, ensure_ascii=False, allow_nan=False).encode()
        metadata = entries.pop(_METADATA, None)
        if metadata is not None and not all(type(text) is str for text in metadata.values()):
            raise ValueError("its metadata is not all text")
        return {name: _entry(name, fields) for name, fields in entries.items()}


def _entry(name: str, fields: object) -> _Entry:
    match fields:
        case {"dtype": str(code), "shape": [*sizes], "data_offsets": [start, stop]}:
            if all(type(each) is int and 0 <= each < 2**64 for each in (*sizes, start, stop)):
                return _Entry(code, tuple(sizes), start, stop)
    raise ValueError(f"the entry of {name!r} lacks a dtype, a shape or offsets")


def _check_layout(entries: Iterable[_Entry]) -> int:
    """The tensors must neither overlap nor leave gaps. Returns where they end."""
    end = 0
    for code, shape, start, stop in sorted(entries, key=lambda entry: (entry.start, entry.stop)):
        if code not in _BITS:
            raise FormatError(f"it is damaged, or its dtype {code[:20]!r} is unknown")
        if start != end:
            raise FormatError(f"it is damaged: its tensors overlap or leave a gap at byte {end}")
        counts = itertools.accumulate(shape, operator.mul)
        if any(n >= 2**64 for n in counts) or math.prod(shape) * _BITS[code] != 8 * (stop - start):
            raise FormatError(f"it is damaged: the tensor at byte {start} does not fit its shape")
        end = stop
    return end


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
