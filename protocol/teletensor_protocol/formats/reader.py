"""Reads blocks of tensors from a file of any format."""

import hashlib
import io
import math
from collections.abc import Callable

import numpy as np

from teletensor_protocol import blocks, dtypes
from teletensor_protocol.blocks import Block
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common
from teletensor_protocol.formats.arrow import Arrow
from teletensor_protocol.formats.checkpoint import Checkpoint
from teletensor_protocol.formats.common import Container, Elements, FormatError, Tiles
from teletensor_protocol.formats.disk import Disk, Source, check_not_a_pointer, check_same, stamp_of
from teletensor_protocol.formats.hdf5 import Hdf5
from teletensor_protocol.formats.npy import Npy
from teletensor_protocol.formats.npz import Npz
from teletensor_protocol.formats.parquet import Parquet
from teletensor_protocol.formats.safetensors import Safetensors
from teletensor_protocol.formats.zarr import Zarr
from teletensor_protocol.layout import Layout, Shape, contiguous_strides
from teletensor_protocol.messages.files import MAX_BLOCK_BYTES, StoredTensor

_ONE_FILE: dict[str, Callable[[io.FileIO], Container]] = {
    common.NPY: Npy,
    common.NPZ: Npz,
    common.SAFETENSORS: Safetensors,
    common.HDF5: Hdf5,
    common.PARQUET: Parquet,
    common.ARROW: Arrow,
}
_PAGE_BYTES = 4096  # A disk reads a shorter gap anyway.
_SAMPLES = 8


def _container(disk: Disk, source: Source, file: io.FileIO) -> Container:
    check_not_a_pointer(file)
    match source.format:
        case common.ZARR:
            return Zarr(disk, source.path)
        case common.CHECKPOINT:
            return Checkpoint(disk, source.main_file, file)
        case common.PYTORCH:
            return disk.open_pytorch(source.main_file)
    return _ONE_FILE[source.format](file)


class Reader:
    """A FormatError blames the file, and any other ValueError the caller."""

    def __init__(self, disk: Disk, source: Source, stamp: bytes | None = None) -> None:
        self.path = source.path
        self._disk, self._source = disk, source
        self._file = file = disk.open(source.main_file)
        try:
            self._file_stamp = stamp_of(file)
            if stamp:
                check_same(self._file_stamp, stamp[: len(self._file_stamp)])
            try:
                self._container = _container(disk, source, file)
            finally:  # A change explains any damage that was found.
                check_same(stamp_of(file), self._file_stamp)
            self.stamp = self._file_stamp + self._container.stamp
            check_same(self.stamp, stamp or self.stamp)
        except BaseException:
            file.close()
            raise
        self.count = len(self._container.names)
        self._known = frozenset(self._container.names)
        self._current: tuple[str, Elements | Tiles] | None = None
        self._reached = 0  # In bytes of the current tensor.
        self._tile: tuple[Block, HostArray] | None = None  # The last that was read of it.

    def close(self) -> None:
        with self._file:
            self._container.close()

    def check_current(self) -> None:
        """Raises unless the path still leads to the file that is open."""
        with self._disk.open(self._source.main_file) as file:
            check_same(stamp_of(file), self._file_stamp)

    def digest(self) -> bytes:
        size = common.size_of(self._file)
        digest = hashlib.sha256(b"%d" % size)
        for at in range(_SAMPLES):
            start = max(size - _PAGE_BYTES, 0) * at // (_SAMPLES - 1)
            self._file.seek(start)
            digest.update(self._file.read(_PAGE_BYTES))
        return digest.digest()

    def describe_some(self, first: int, count: int) -> tuple[StoredTensor, ...]:
        return tuple(map(self._describe, self._container.names[first : first + count]))

    def _describe(self, name: str) -> StoredTensor:
        """One that cannot be loaded says why, and does not keep others from being loaded."""
        try:
            found = self._container.locate(name)
        except FormatError as error:
            refused = StoredTensor(name, dtypes.uint8, (), False, False, str(error))
            warning = str(error) if isinstance(error, common.IncompleteError) else ""
            is_optional = isinstance(error, common.NotNumericError)
            return refused._replace(is_optional=is_optional, warning=warning)
        stored = StoredTensor(name, common.native(found.dtype), found.shape, False, False, "")
        if isinstance(found, Tiles):
            return stored._replace(tile=found.tile)
        return stored._replace(
            fortran_order=found.fortran_order, compressed=found.compressed, warning=found.warning
        )

    def read(self, name: str, block: Layout, out: HostArray | None = None) -> HostArray:
        """`block` lies over the tensor's elements in the file's order.

        The result is native. It is `out` if that is given, which must be contiguous.
        """
        elements = self._select(name)
        block.check()
        start, stop = block.span()
        if block.dtype != common.native(elements.dtype):
            raise ValueError(f"the tensor is {elements.dtype.name}, not {block.dtype}")
        if not 0 < stop <= math.prod(elements.shape) * block.dtype.itemsize:
            raise ValueError("the block is empty, or not within the tensor")
        spanned = stop - start if isinstance(elements, Elements) else 0
        if max(spanned, block.nbytes) > MAX_BLOCK_BYTES:
            raise ValueError(f"a block spans at most {MAX_BLOCK_BYTES} bytes")
        skipped = start - self._reached if start >= self._reached else start  # It starts again.
        if isinstance(elements, Elements) and elements.compressed and skipped > MAX_BLOCK_BYTES:
            raise ValueError("a compressed tensor must be read in order")
        array = out if out is not None and out.dtype == elements.dtype else None
        array = np.empty(block.shape, elements.dtype) if array is None else array
        try:
            if isinstance(elements, Tiles):
                array = self._from_tiles(elements, _as_slices(block, elements.shape), array)
            elif block.is_contiguous():
                elements.fill(start, array.reshape(-1).view(np.uint8).data)
            else:
                array = _gather(elements, block)
        finally:  # A change explains any damage that was found, too.
            check_same(stamp_of(self._file), self._file_stamp)
        self._reached = stop
        if block.dtype == dtypes.bool_:  # A file may have any byte for True.
            array = np.asarray(array.view(np.uint8) != 0)
        if out is None:
            return array.astype(block.dtype, copy=False)
        if array is not out:
            out[...] = array
        return out

    def skip(self, name: str, element: int) -> None:
        """Moves past one element, on the way through a compressed tensor."""
        self.read(name, Layout(common.native(self._select(name).dtype), element, (), ()))

    def _select(self, name: str) -> Elements | Tiles:
        if self._current is None or self._current[0] != name:
            if name not in self._known:
                raise ValueError(f"the file has no tensor {name!r}")
            check_same(stamp_of(self._file), self._file_stamp)
            self._current = self._tile = None
            self._current, self._reached = (name, self._container.locate(name)), 0
        return self._current[1]

    def _from_tiles(self, tiles: Tiles, block: Block, room: HostArray) -> HostArray:
        if tiles.read_into:
            tiles.read_into(block, room)
            return room
        if not tiles.tile:
            return tiles.read(block)
        around = tuple(
            slice(at.start - at.start % step, min(at.stop + -at.stop % step, size))
            for at, step, size in zip(block, tiles.tile, tiles.shape, strict=True)
        )
        if self._tile is None or self._tile[0] != around:
            self._tile = None  # One at a time.
            self._tile = around, tiles.read(around)
        return self._tile[1][blocks.moved(block, (-at.start for at in around))]


def _as_slices(block: Layout, shape: Shape) -> Block:
    if len(block.shape) == len(shape) and block.strides == contiguous_strides(shape):
        corner = map(int, np.unravel_index(block.offset, shape))
        slices = blocks.moved(tuple(slice(0, size) for size in block.shape), corner)
        if all(at.stop <= size for at, size in zip(slices, shape, strict=True)):
            return slices
    raise ValueError("in this format, a block must be a slice of the tensor with steps of 1")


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
