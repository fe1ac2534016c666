"""HDF5, through h5py. It is given an open file, and nothing that names another is followed."""

import io
import operator
import posixpath
import sys
from collections.abc import Mapping

import numpy as np

from teletensor_protocol.blocks import Block, shape_of
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import (
    Container,
    FormatError,
    IncompleteError,
    NotNumericError,
    Section,
    Tiles,
)
from teletensor_protocol.layout import Layout

_LIBRARY = common.LIBRARIES[common.HDF5]
# Those that are built into h5py. Any other would be looked for as a plugin.
_FILTERS = {
    1: "gzip",
    2: "shuffle",
    3: "fletcher32",
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    32000: "lzf",
}


class Hdf5(Container):
    def __init__(self, file: io.FileIO) -> None:
        self._h5py = h5py = _LIBRARY.load()
        with common.parsing("it is truncated, or not in HDF5 format"):
            # It keeps the last chunk, however large. With none, it reads chunks a row at a time.
            self._file = h5py.File(file, "r", rdcc_nslots=1, rdcc_nbytes=sys.maxsize)
        with common.parsing():
            links: dict[str, object] = {}
            self._file.visititems_links(links.__setitem__)
            hard = {name for name, link in links.items() if isinstance(link, h5py.HardLink)}
            # For each name, the dataset that it leads to within this file, if it does.
            self._targets: dict[str, str | None] = {}
            for name, link in links.items():
                target = name
                if isinstance(link, h5py.SoftLink):
                    target = posixpath.join("/", posixpath.dirname(name), link.path).lstrip("/")
                if target not in hard:
                    self._targets[name] = None
                elif self._file.get(target, getclass=True) is h5py.Dataset:
                    self._targets[name] = target
            "".join(self._targets).encode()
        self.names = list(self._targets)

    def close(self) -> None:
        self._file.close()

    def locate(self, name: str) -> Tiles:
        if (target := self._targets[name]) is None:
            raise IncompleteError("it is an external or a dangling link, which is not followed")
        with common.parsing():
            dataset = self._file[target]
            common.numeric(dataset.dtype)
            if dataset.is_virtual or dataset.external:
                raise FormatError("it is a virtual or an external dataset, which is not followed")
            if dataset.shape is None:  # Only now: a virtual one may ask its sources for its shape.
                raise NotNumericError("it has no shape and no data")
            settings = dataset.id.get_create_plist()
            codes = (settings.get_filter(at)[0] for at in range(settings.get_nfilters()))
            used = (_FILTERS.get(code, f"plugin {code}") for code in codes)
            common.check_codecs(used, _FILTERS.values())
            return self._tiles(target)

    def _tiles(self, target: str) -> Tiles:
        dataset, kept = self._file[target], None
        dtype, shape, chunk = dataset.dtype, dataset.shape, dataset.chunks or dataset.shape
        settings, h5d = dataset.id.get_create_plist(), self._h5py.h5d
        # With no fill value, HDF5 leaves `out` as it is for a chunk that was never written.
        may_have_holes = dataset.id.get_offset() is None and (
            settings.get_fill_time() == h5d.FILL_TIME_NEVER
            or settings.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED
        )

        def read_into(block: Block, out: HostArray) -> None:
            nonlocal dataset, kept
            with common.parsing():
                wanted = [at.start // size for at, size in zip(block, chunk, strict=True)]
                if is_one_chunk and kept not in (None, wanted):
                    dataset = None  # Or the old chunk would go only once the new one is there.
                    dataset = self._file[target]
                kept = wanted
                if may_have_holes:
                    out[...] = 0
                stored = dataset.id.get_space()  # `read_direct` costs as much as copying a MiB.
                if block:
                    stored.select_hyperslab(tuple(at.start for at in block), out.shape)
                dataset.id.read(self._h5py.h5s.create_simple(out.shape), stored, out)

        def read(block: Block) -> HostArray:
            read_into(block, out := np.empty(shape_of(block), dtype))
            return out

        tiles = Tiles.of_chunks(dtype, shape, dataset.chunks, read)
        is_one_chunk = all(map(operator.le, tiles.tile, chunk))
        has_whole_rows = all(map(operator.le, shape[1:], chunk[1:]))
        return tiles._replace(read_into=read_into) if is_one_chunk or has_whole_rows else tiles


class _Skeleton(io.RawIOBase):
    """A file that keeps what h5py writes, which is all but the elements."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._at = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def truncate(self, size: int | None = None) -> int:
        self.size = self._at if size is None else size
        return self.size

    def write(self, data: memoryview) -> int:  # type: ignore[override]
        self.writes.append((self._at, bytes(data)))
        self.size = max(self.size, self.seek(len(data), io.SEEK_CUR))
        return len(data)

    def readinto(self, out: memoryview) -> int:  # type: ignore[override]
        found = bytearray(len(out))
        for offset, data in self.writes:
            start, stop = max(offset, self._at), min(offset + len(data), self._at + len(out))
            if start < stop:
                found[start - self._at : stop - self._at] = data[start - offset : stop - offset]
        memoryview(out)[:] = found
        self._at += len(out)
        return len(out)


def sections(tensors: Mapping[str, Layout]) -> list[Section]:
    """h5py lays out contiguous datasets and leaves them unfilled, so anyone can fill them."""
    h5py, skeleton, found = _LIBRARY.load(), _Skeleton(), []
    with h5py.File(skeleton, "w", track_order=True) as file:
        for name, (dtype, _, shape, _) in tensors.items():
            common.refuse_bfloat16(dtype, "HDF5")
            settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            settings.set_obj_track_times(False)
            with common.parsing(f"HDF5 cannot hold the name {name[:100]!r}"):
                if "\0" in name:
                    raise ValueError("it has a null character")
                # A dataset of rank 0 ignores the settings, so it is written to get its place.
                data = None if shape else np.zeros((), dtype)
                dataset = file.create_dataset(name, shape, dtype, data, dcpl=settings)
            if 0 not in shape:
                found.append(Section("", dataset.id.get_offset(), name))
    end = Section("", skeleton.size - 1, b"\0")
    return [end, *(Section("", offset, data) for offset, data in skeleton.writes), *found]
