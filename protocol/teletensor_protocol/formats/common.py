"""What the formats have in common."""

import abc
import contextlib
import errno
import io
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from types import ModuleType
from typing import NamedTuple

from teletensor_protocol import dtypes, imports
from teletensor_protocol.blocks import Block, tile_shape
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape, check_shape

# A format goes by its usual suffix. These three need no library, and any glob takes them.
NPY, NPZ, SAFETENSORS = SUFFIXES = (".npy", ".npz", ".safetensors")
HDF5, ZARR, PARQUET, ARROW = ".h5", ".zarr", ".parquet", ".arrow"
CHECKPOINT, PYTORCH = ".index.json", ".pt"
_FORMATS = {
    **{each: each for each in (*SUFFIXES, HDF5, ZARR, PARQUET, ARROW, CHECKPOINT, PYTORCH)},
    ".hdf5": HDF5,
    ".pq": PARQUET,
    ".arrows": ARROW,
    ".feather": ARROW,
    ".pth": PYTORCH,
}
UNKNOWN_FORMAT = (
    "its name must end in .npy, .npz or .safetensors, or in .h5, .zarr, .parquet, .arrow or .pt, "
    "unless it is the folder of a Zarr store or of a Hugging Face checkpoint"
)
_TILE_BYTES = 8 << 20


class Library(NamedTuple):
    """What a format needs, beyond NumPy."""

    name: str  # Of the format, as --data-formats has it.
    module: str
    extra: str

    @property
    def cure(self) -> str:
        return f"{self.name} needs {self.module}: pip install 'teletensor[{self.extra}]'"

    def load(self, part: str = "") -> ModuleType:
        try:
            return imports.load(self.module + part)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(self.cure, name=self.module) from error


LIBRARIES = {
    HDF5: Library("hdf5", "h5py", "hdf5"),
    ZARR: Library("zarr", "zarr", "zarr"),
    PARQUET: Library("parquet", "pyarrow", "arrow"),
    ARROW: Library("arrow", "pyarrow", "arrow"),
}


class FormatError(ValueError):
    """A file is damaged, or holds what no tensor can. Whoever knows its path adds that."""


class NotNumericError(FormatError):
    """An entry such as text, which is in the way only if it is asked for."""


class IncompleteError(NotNumericError):
    """Numbers with nulls among them, or in lists of unequal length. To pass over them warns."""


def format_of(path: str) -> str | None:
    """Which format a path's suffix names, if any."""
    name = path.rstrip("/" + os.sep).lower()
    return CHECKPOINT if name.endswith(CHECKPOINT) else _FORMATS.get(name[name.rfind(".") :])


@contextlib.contextmanager
def parsing(problem: str = "it is damaged") -> Iterator[None]:
    """Turns whatever a library makes of a damaged file into a FormatError."""
    try:
        yield
    except Exception as error:
        # EINVAL is from seeking to a damaged offset. Any other errno is the disk's fault.
        is_the_disks = getattr(error, "errno", None) not in (None, errno.EINVAL)
        if is_the_disks or isinstance(error, FormatError | MemoryError | ImportError):
            raise
        raise FormatError(f"{problem}: {str(error)[:200] or 'it ends early'}") from None


def check_codecs(used: Iterable[object], allowed: Collection[str]) -> None:
    for codec in used:
        if codec not in allowed:
            raise FormatError(
                f"it needs the codec {str(codec)[:50]!r}, and only these are allowed: "
                + ", ".join(allowed)
            )


class Elements(NamedTuple):
    """One tensor in an open file."""

    dtype: DType  # In the file's byte order.
    shape: Shape
    fortran_order: bool
    compressed: bool  # Then going back, or far ahead, is slow.
    fill: Callable[[int, memoryview], None]  # With the bytes from that far into the tensor.
    warning: str = ""


class Tiles(NamedTuple):
    """One tensor that a library decodes, best a whole tile at a time."""

    dtype: DType
    shape: Shape
    tile: Shape  # Empty if any block will do, so long as they come in row-major order.
    read: Callable[[Block], HostArray]
    # Fills a contiguous array of `dtype`. It is there only if that needs no whole tile to be read.
    read_into: Callable[[Block, HostArray], None] | None = None

    @classmethod
    def of_chunks(
        cls, dtype: DType, shape: Shape, chunk: Shape | None, read: Callable[[Block], HostArray]
    ) -> "Tiles":
        """Small chunks are read many at once."""
        check_fits(numeric(dtype), shape, None)
        return cls(dtype, shape, tile_shape(shape, _TILE_BYTES // dtype.itemsize, chunk), read)


class Container(abc.ABC):
    """An open file of one format."""

    names: list[str]
    stamp = b""  # Of the other files that it stands for.

    @abc.abstractmethod
    def locate(self, name: str) -> Elements | Tiles: ...

    def close(self) -> None:  # noqa: B027 (most hold nothing but the file)
        """The file itself is closed afterwards."""


class Part(NamedTuple):
    """A block of a named tensor."""

    name: str
    block: Block


class Section(NamedTuple):
    """A run of bytes in a file that is to be written."""

    member: str  # Of a zip archive or a Zarr store. Empty in other files.
    offset: int
    content: bytes | str | Part  # A header, or the tensor whose elements go here, row-major.


def numeric(dtype: DType) -> DType:
    """The native form of a dtype that tensors have."""
    try:
        return native(dtype)
    except (KeyError, TypeError):
        kinds = {"S": "text", "U": "text", "T": "text", "O": "text or objects", "V": "records"}
        what = kinds.get(dtype.kind, dtype.name)
        raise NotNumericError(f"it holds {what}, which no tensor can") from None


def refuse_bfloat16(dtype: DType, format: str) -> None:
    if dtype == dtypes.bfloat16:
        raise FormatError(
            f"{format} cannot hold bfloat16; save it as .safetensors, or convert it with .float()"
        )


def native(dtype: DType) -> DType:
    """Raises KeyError if tensors have no such dtype."""
    return dtypes.BY_NAME[dtypes.NAMES[dtype if dtype.isnative else dtype.newbyteorder("=")]]


def check_fits(dtype: DType, shape: Shape, available: int | None) -> None:
    if not all(type(size) is int for size in shape):
        raise FormatError("its header is damaged: a size is not an integer")
    try:
        check_shape(shape, dtype)
    except ValueError as error:
        raise FormatError(str(error)) from None
    needs = math.prod(shape) * dtype.itemsize
    if available is not None and needs > available:
        raise FormatError(
            f"it is truncated: {dtype.name} {shape} takes {needs} bytes, and {available} are there"
        )


def read_at(file: io.FileIO, start: int, count: int) -> bytearray:
    if count < 0 or not 0 <= start <= size_of(file) - count:
        raise FormatError("it is truncated")
    data = bytearray(count)
    filler(file, start)(0, memoryview(data))
    return data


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
