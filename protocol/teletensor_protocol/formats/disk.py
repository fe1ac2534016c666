"""How a format reaches files: freely on the master, and within --data-dir on a worker."""

import abc
import contextlib
import errno
import io
import os
import stat
from typing import NamedTuple

from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Container, FormatError

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_WHOLE_CHECKPOINTS = {"model.safetensors": common.SAFETENSORS, "pytorch_model.bin": common.PYTORCH}
_LFS_POINTER = b"version https://git-lfs"
_MAX_JSON_BYTES = 64 << 20


class Source(NamedTuple):
    """What a path turned out to be."""

    path: str
    format: str
    main_file: str  # The path itself, or the file that describes a folder.


class UnknownFormatError(FormatError):
    """The path has no format's suffix, and there is no such folder."""


class Disk(abc.ABC):
    @abc.abstractmethod
    def open(self, path: str) -> io.FileIO:
        """Opens a regular file. Anything else is refused, and a FIFO is not waited for."""

    @abc.abstractmethod
    def names_in(self, folder: str) -> dict[str, bool]:
        """Each with whether it is a folder itself, and not just a link to one."""

    def open_pytorch(self, path: str) -> Container:
        raise FormatError(
            "PyTorch's files are pickles, which workers do not load; leave out remote=True, or "
            "use .safetensors"
        )

    def identify(self, path: str) -> Source:
        format = common.format_of(path)
        if format == common.PARQUET:  # Spark, Dask and pandas give a folder of parts such a name.
            with contextlib.suppress(OSError):
                raise FormatError(f"it is a folder; {_how_to_join(path, self.names_in(path))}")
        if format not in (None, common.ZARR):
            return Source(path, format, path)
        try:
            if metadata := self.zarr_metadata(path):
                return Source(path, common.ZARR, metadata)
            names = self.names_in(path)
        except (FileNotFoundError, NotADirectoryError):
            if format is None:
                raise UnknownFormatError(common.UNKNOWN_FORMAT) from None
            raise
        # Safetensors before pickles, and "model" before variants such as "model.fp16".
        for whole, its_format in _WHOLE_CHECKPOINTS.items():
            ending = os.path.splitext(whole)[1] + common.CHECKPOINT
            if index := min((n for n in names if n.endswith(ending)), key=len, default=None):
                return Source(path, common.CHECKPOINT, os.path.join(path, index))
            if whole in names:
                return Source(path, its_format, os.path.join(path, whole))
        raise FormatError(
            "it is a folder, but neither a Zarr store nor a Hugging Face checkpoint; "
            + _how_to_join(path, names)
        )

    def zarr_metadata(self, folder: str) -> str | None:
        for path in (os.path.join(folder, name) for name in ZARR_METADATA):
            with contextlib.suppress(FileNotFoundError), self.open(path):
                return path
        return None


def _how_to_join(folder: str, names: dict[str, bool]) -> str:
    parts = [name for name in names if common.format_of(name)]
    example = min(parts, default=folder if common.format_of(folder) else "part.npy")
    pattern = "*" + os.path.splitext(example.rstrip("/"))[1]
    steps = ["**", pattern] if not parts and any(names.values()) else [pattern]
    return f"to join the part files in it, give a pattern such as {os.path.join(folder, *steps)!r}"


def check_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")


def check_not_a_pointer(file: io.FileIO) -> None:
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise FormatError("it is a Git LFS pointer, not the data; fetch that with `git lfs pull`")
    file.seek(0)


def read_metadata(file: io.FileIO) -> bytearray:
    if (size := common.size_of(file)) > _MAX_JSON_BYTES:
        raise FormatError(f"its metadata has {size} bytes, and the limit is {_MAX_JSON_BYTES}")
    return common.read_at(file, 0, size)


def stamp_of(file: io.FileIO) -> bytes:
    """It changes when the file is written to, and differs for one that has taken its name."""
    status = os.fstat(file.fileno())
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode()


def check_same(stamp: bytes, earlier: bytes) -> None:
    if stamp != earlier:
        raise OSError(errno.ESTALE, "The file changed while it was being loaded")
