"""What the formats have in common."""

import abc
import io
import math
import os
from collections.abc import Callable
from typing import NamedTuple

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape, check_shape

NPY, NPZ, SAFETENSORS = SUFFIXES = (".npy", ".npz", ".safetensors")


class FormatError(ValueError):
    """A file is damaged, or holds what no tensor can. Whoever knows its path adds that."""


def suffix_of(path: str) -> str:
    """Which format a path names."""
    for suffix in SUFFIXES:
        if path.lower().endswith(suffix):
            return suffix
    raise FormatError("its name must end in .npy, .npz or .safetensors")


class Elements(NamedTuple):
    """One tensor in an open file."""

    dtype: DType  # In the file's byte order.
    shape: Shape
    fortran_order: bool
    compressed: bool  # Then going back, or far ahead, is slow.
    fill: Callable[[int, memoryview], None]  # With the bytes from that far into the tensor.


class Container(abc.ABC):
    """An open file of one format."""

    names: list[str]

    @abc.abstractmethod
    def locate(self, name: str) -> Elements: ...


class Section(NamedTuple):
    """A run of bytes in a file that is to be written."""

    member: str  # Of a zip archive. Empty in other files.
    offset: int
    content: bytes | str  # A header, or the name of the tensor whose elements go here, row-major.


def native(dtype: DType) -> DType:
    """Raises KeyError if tensors have no such dtype."""
    return dtypes.BY_NAME[dtypes.NAMES[dtype if dtype.isnative else dtype.newbyteorder("=")]]


def check_fits(dtype: DType, shape: Shape, available: int) -> None:
    if not all(type(size) is int for size in shape):
        raise FormatError("its header is damaged: a size is not an integer")
    try:
        check_shape(shape, dtype)
    except ValueError as error:
        raise FormatError(str(error)) from None
    needs = math.prod(shape) * dtype.itemsize
    if needs > available:
        raise FormatError(
            f"it is truncated: {dtype.name} {shape} takes {needs} bytes, and {available} are there"
        )


def size_of(file: io.FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def filler(file: io.FileIO, start: int) -> Callable[[int, memoryview], None]:
    """Reads bytes that lie plainly in a file, counting from `start`."""

    def fill(offset: int, out: memoryview) -> None:
        file.seek(start + offset)
        while out:
            count = file.readinto(out)
            if not count:
                raise FormatError("it is truncated")
            out = out[count:]

    return fill
