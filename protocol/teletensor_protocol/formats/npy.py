"""One array after a header, which NumPy reads and writes for us. Nothing is unpickled."""

import io
import math
import re
from collections.abc import Mapping
from typing import IO, Any, cast

import numpy.lib.format

from teletensor_protocol.dtypes import DType
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Container, Elements, FormatError, Section
from teletensor_protocol.layout import Layout, Shape

_MAX_HEADER_BYTES = 1 << 16
_HEADER_READERS = {
    (1, 0): numpy.lib.format.read_array_header_1_0,
    (2, 0): numpy.lib.format.read_array_header_2_0,
    # This differs only in how the field names of a structured array are encoded.
    (3, 0): numpy.lib.format.read_array_header_2_0,
}


class Npy(Container):
    def __init__(self, file: io.FileIO) -> None:
        self.names = [""]
        dtype, shape, fortran_order = read_header(file, common.size_of(file))
        extra = common.size_of(file) - file.tell() - math.prod(shape) * dtype.itemsize
        warning = f"{extra} bytes after its first array were not loaded" if extra else ""
        fill = common.filler(file, file.tell())
        self._elements = Elements(dtype, shape, fortran_order, False, fill, warning)

    def locate(self, name: str) -> Elements:
        return self._elements


class _HeaderBytes:
    """NumPy would otherwise read as much as a damaged header asks it to."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def read(self, count: int) -> bytes:
        if count > _MAX_HEADER_BYTES:
            raise FormatError(f"its header of {count} bytes is damaged, or a structured array's")
        data = self._stream.read(count)
        if len(data) < count:
            raise FormatError("it is truncated: it ends within its header")
        return data


def read_header(stream: IO[bytes], size: int) -> tuple[DType, Shape, bool]:
    """Leaves the stream, which has `size` bytes in all, at the first element."""
    source = cast(Any, _HeaderBytes(stream))
    try:
        version = numpy.lib.format.read_magic(source)
        if version not in _HEADER_READERS:
            raise FormatError(f"its .npy version, {version[0]}.{version[1]}, is unknown")
        shape, fortran_order, dtype = _HEADER_READERS[version](source, _MAX_HEADER_BYTES)
    except (FormatError, OSError):
        raise
    except Exception as error:  # The header is a Python literal, and its parser raises all sorts.
        if re.search(r"'[<>|]f1'", str(error)):  # NumPy writes this, and cannot read it.
            raise FormatError("it holds float8, which no tensor can; save it as float16") from None
        raise FormatError(f"it is damaged, or not in .npy format: {str(error)[:200]}") from None
    _check_dtype(dtype)
    common.check_fits(dtype, shape, size - stream.tell())
    return dtype, shape, fortran_order


def _check_dtype(dtype: DType) -> None:
    if dtype.names is not None:
        raise FormatError("it holds a structured array; save each field as an array of its own")
    if dtype.hasobject:
        raise FormatError("it holds an object array, which is a pickle, and nothing is unpickled")
    if dtype.kind == "V":
        raise FormatError(
            f"it holds raw bytes ({dtype.str}), which is what NumPy makes of bfloat16 and float8; "
            "bfloat16 keeps its dtype in .safetensors"
        )
    try:
        common.native(dtype)
    except KeyError:
        kind = "strings" if dtype.kind in "SU" else dtype.name
        raise FormatError(f"it holds {kind} ({dtype.str}), which no tensor can") from None


def sections(tensors: Mapping[str, Layout]) -> list[Section]:
    ((name, (dtype, _, shape, _)),) = tensors.items()
    common.refuse_bfloat16(dtype, "NumPy's formats")
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    numpy.lib.format.write_array_header_1_0(header, fields)
    return [Section("", 0, header.getvalue()), Section("", header.tell(), name)]
