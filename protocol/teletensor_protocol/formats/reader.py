"""Reads blocks of tensors from a file of any format."""

import errno
import hashlib
import io
import math
import os
import stat
from collections.abc import Callable

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Container, Elements, FormatError
from teletensor_protocol.formats.npy import Npy
from teletensor_protocol.formats.npz import Npz
from teletensor_protocol.formats.safetensors import Safetensors
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.files import MAX_BLOCK_BYTES, StoredTensor

_CONTAINERS: dict[str, Callable[[io.FileIO], Container]] = {
    common.NPY: Npy,
    common.NPZ: Npz,
    common.SAFETENSORS: Safetensors,
}
_PAGE_BYTES = 4096  # A disk reads a shorter gap anyway.
_SAMPLES = 8


def open_file(path: str, folder: int | None = None, flags: int = 0) -> io.FileIO:
    """Opens a regular file. Anything else is refused, and a FIFO is not waited for."""

    def opener(name: str, usual: int) -> int:
        return os.open(name, usual | flags | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)

    file = io.FileIO(path, opener=opener)
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "Not a regular file")
    return file


def stamp_of(file: io.FileIO) -> bytes:
    """It changes when the file is written to, and differs for one that has taken its name."""
    status = os.fstat(file.fileno())
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode()


def check_unchanged(file: io.FileIO, stamp: bytes) -> None:
    if stamp_of(file) != stamp:
        raise OSError(errno.ESTALE, "The file changed while it was being loaded")


class Reader:
    """Takes over `file`. A FormatError blames the file, and any other ValueError the caller."""

    def __init__(self, file: io.FileIO, path: str, stamp: bytes | None = None) -> None:
        self.path = path
        self._file = file
        try:
            self.stamp = stamp or stamp_of(file)
            check_unchanged(file, self.stamp)
            self._container = _CONTAINERS[common.suffix_of(path)](file)
        except BaseException:
            file.close()
            raise
        self.names = self._container.names
        self._known = frozenset(self.names)
        self._current: tuple[str, Elements] | None = None
        self._reached = 0  # In bytes of the current tensor.

    def close(self) -> None:
        self._file.close()

    def digest(self) -> bytes:
        size = common.size_of(self._file)
        digest = hashlib.sha256(b"%d" % size)
        for at in range(_SAMPLES):
            start = max(size - _PAGE_BYTES, 0) * at // (_SAMPLES - 1)
            digest.update(os.pread(self._file.fileno(), _PAGE_BYTES, start))
        return digest.digest()

    def describe(self, name: str) -> StoredTensor:
        """One that cannot be loaded says why, and does not keep others from being loaded."""
        try:
            dtype, shape, fortran_order, compressed, _ = self._container.locate(name)
        except FormatError as error:
            return StoredTensor(name, dtypes.uint8, (), False, False, str(error))
        return StoredTensor(name, common.native(dtype), shape, fortran_order, compressed, "")

    def read(self, name: str, block: Layout) -> HostArray:
        """`block` lies over the tensor's elements in the file's order. The result is native."""
        elements = self._select(name)
        block.check()
        start, stop = block.span()
        if block.dtype != common.native(elements.dtype):
            raise ValueError(f"the tensor is {elements.dtype.name}, not {block.dtype}")
        if not 0 < stop <= math.prod(elements.shape) * block.dtype.itemsize:
            raise ValueError("the block is empty, or not within the tensor")
        if max(stop - start, block.nbytes) > MAX_BLOCK_BYTES:
            raise ValueError(f"a block spans at most {MAX_BLOCK_BYTES} bytes")
        skipped = start - self._reached if start >= self._reached else start  # It starts again.
        if elements.compressed and skipped > MAX_BLOCK_BYTES:
            raise ValueError("a compressed tensor must be read in order")
        try:
            array = _gather(elements, block)
        finally:  # A change explains any damage that was found, too.
            check_unchanged(self._file, self.stamp)
        self._reached = stop
        if block.dtype == dtypes.bool_:  # A file may have any byte for True.
            return np.asarray(array.view(np.uint8) != 0)
        return array.astype(block.dtype, copy=False)

    def skip(self, name: str, element: int) -> None:
        """Moves past one element, on the way through a compressed tensor."""
        self.read(name, Layout(common.native(self._select(name).dtype), element, (), ()))

    def _select(self, name: str) -> Elements:
        if self._current is None or self._current[0] != name:
            if name not in self._known:
                raise ValueError(f"the file has no tensor {name!r}")
            check_unchanged(self._file, self.stamp)
            self._current, self._reached = (name, self._container.locate(name)), 0
        return self._current[1]


def _gather(elements: Elements, block: Layout) -> HostArray:
    """Reads all that the block spans, unless its rows are so far apart that seeking pays."""
    dtype, offset, shape, strides = block
    if shape and not elements.compressed:
        row = Layout(dtype, offset, shape[1:], strides[1:])
        start, stop = row.span()
        if shape[0] == 1:
            return _gather(elements, row)[None]
        if strides[0] * dtype.itemsize - (stop - start) >= _PAGE_BYTES:
            rows = (row._replace(offset=offset + at * strides[0]) for at in range(shape[0]))
            return np.stack([_gather(elements, each) for each in rows], dtype=elements.dtype)
    start, stop = block.span()
    data = np.empty(stop - start, np.uint8)
    elements.fill(start, data.data)
    steps = tuple(stride * dtype.itemsize for stride in strides)
    return np.ndarray(shape, elements.dtype, data, offset * dtype.itemsize - start, steps)
