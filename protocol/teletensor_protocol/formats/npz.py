"""A zip archive of .npy files."""

import contextlib
import encodings.cp437  # noqa: F401 (zipfile needs it later; see `imports`)
import io
import re
import struct
from collections.abc import Mapping
from typing import IO

from teletensor_protocol import imports
from teletensor_protocol.formats import common, npy
from teletensor_protocol.formats.common import NPY, Container, Elements, FormatError, Section
from teletensor_protocol.layout import Layout

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields that follow.
_MAX_NAME_BYTES = 0xFFFF
_RESOURCE_FORK = re.compile(r"__MACOSX/(.*/)?\._")  # What macOS adds when it zips a file.


class Npz(Container):
    def __init__(self, file: io.FileIO) -> None:
        with imports.lock:
            import zipfile

        self._file = file
        with common.parsing("it is truncated, or not a zip archive"):
            self._archive = zipfile.ZipFile(file)
        self._members = {
            info.filename.removesuffix(NPY): info
            for info in self._archive.infolist()
            if info.filename.endswith(NPY) and not _RESOURCE_FORK.match(info.filename)
        }
        if self._archive.infolist() and not self._members:
            raise FormatError("it is a zip archive with no .npy file in it")
        self.names = list(self._members)

    def locate(self, name: str) -> Elements:
        if name == "format" and {"data", "shape"} <= self._members.keys():
            with contextlib.suppress(FormatError):
                return self._locate(name)
            raise FormatError(
                "the file is a sparse matrix from scipy.sparse.save_npz; load it with "
                "tt.tensor(scipy.sparse.load_npz(path))"
            )
        return self._locate(name)

    def _locate(self, name: str) -> Elements:
        with imports.lock:
            import zipfile

        info = self._members[name]
        with common.parsing():
            stream = self._archive.open(info)
            dtype, shape, fortran_order = npy.read_header(stream, info.file_size)
        start, compressed = stream.tell(), info.compress_type != zipfile.ZIP_STORED
        fill_directly = common.filler(self._file, self._start_of(info.header_offset) + start)

        def fill(offset: int, out: memoryview) -> None:
            # zipfile checks the CRC of what is read in order, but it seeks by reading.
            if not compressed and stream.tell() != start + offset:
                fill_directly(offset, out)
                return
            with common.parsing():
                stream.seek(start + offset)
                data = stream.read(len(out))
            if len(data) < len(out):
                raise FormatError("it is truncated")
            out[:] = data

        return Elements(dtype, shape, fortran_order, compressed, fill)

    def _start_of(self, header_offset: int) -> int:
        header = common.read_at(self._file, header_offset, _LOCAL_HEADER.size)
        return header_offset + len(header) + int(sum(_LOCAL_HEADER.unpack(header)))


def sections(tensors: Mapping[str, Layout]) -> list[Section]:
    found = []
    for name, layout in tensors.items():
        member = name + NPY
        _check_member(member)
        found += [section._replace(member=member) for section in npy.sections({name: layout})]
    return found


def _check_member(member: str) -> None:
    if "\0" in member or not 0 < len(member.encode()) <= _MAX_NAME_BYTES:
        raise FormatError(f"a zip archive cannot hold the name {member[:100]!r}")


class ZipWriter:
    """Takes one member after another, each from its start to its end. It does not compress."""

    def __init__(self, file: IO[bytes]) -> None:
        with imports.lock:
            import zipfile

        self._archive = zipfile.ZipFile(file, "w")
        self._stream: IO[bytes] | None = None
        self._members: set[str] = set()
        self._next = ("", -1)

    def write(self, member: str, offset: int, data: memoryview) -> None:
        if self._stream is None or (member, offset) != self._next:
            _check_member(member)
            if offset or member in self._members:
                raise FormatError("a zip archive must be written in order")
            self._end_member()
            self._members.add(member)
            self._stream = self._archive.open(member, "w", force_zip64=True)
        self._stream.write(data)
        self._next = member, offset + len(data)

    def close(self) -> None:
        with self._archive:
            self._end_member()

    def _end_member(self) -> None:
        if self._stream is not None:
            self._stream.close()
