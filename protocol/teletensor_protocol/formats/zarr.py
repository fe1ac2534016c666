"""Zarr 2 and 3. The library sees only metadata that has been checked, and files through a Disk."""

import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from teletensor_protocol import blocks
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import (
    Container,
    FormatError,
    NotNumericError,
    Part,
    Section,
    Tiles,
)
from teletensor_protocol.formats.disk import (
    ZARR_METADATA,
    Disk,
    check_not_a_pointer,
    check_same,
    read_metadata,
    stamp_of,
)
from teletensor_protocol.layout import Layout

_LIBRARY = common.LIBRARIES[common.ZARR]
_CODECS = (
    *("blosc", "zstd", "gzip", "zlib", "lz4", "bz2", "lzma"),
    *("bytes", "transpose", "sharding_indexed", "shuffle", "delta", "bitround", "quantize"),
    *("fixedscaleoffset", "packbits", "crc32c", "crc32", "adler32", "fletcher32"),
)
_TEXT_CODECS = {"vlen-utf8", "vlen-bytes"}
_MAX_NODES = 100_000
_CHUNK_BYTES = 8 << 20  # Of what we write.


class Zarr(Container):
    def __init__(self, disk: Disk, path: str) -> None:
        self._zarr, self._disk = _LIBRARY.load(), disk
        self._arrays: dict[str, str] = {}  # The metadata file of each.
        folders = [("", path)]
        for count, (name, folder) in enumerate(folders):
            if count > _MAX_NODES:
                raise FormatError(f"it has more than {_MAX_NODES} arrays and groups")
            if (found := disk.zarr_metadata(folder)) is None:
                continue
            if "shape" in self._metadata(found)[0]:
                self._arrays[name] = found
                continue
            inner = sorted(each for each, is_folder in disk.names_in(folder).items() if is_folder)
            folders += ((f"{name}/{each}".lstrip("/"), f"{folder}/{each}") for each in inner)
        with common.parsing():
            "".join(self._arrays).encode()
        self.names = list(self._arrays)

    def locate(self, name: str) -> Tiles:
        zarr, path = self._zarr, self._arrays[name]
        metadata, stamp = self._metadata(path)
        with common.parsing():
            codecs = list(_codecs(metadata))
            if _TEXT_CODECS.intersection(codecs):
                raise NotNumericError("it holds text, which no tensor can")
            common.check_codecs(codecs, _CODECS)
            store = zarr.storage.StorePath(_store(self._disk, os.path.dirname(path)))
            array = zarr.Array.from_dict(store, metadata)

            def read(block: blocks.Block) -> HostArray:
                try:
                    with common.parsing():
                        return np.asarray(array[block])
                finally:  # Chunks are found by name, so a store that took its place would mix in.
                    with self._disk.open(path) as file:
                        check_same(stamp_of(file), stamp)

            return Tiles.of_chunks(array.dtype, array.shape, array.chunks, read)

    def _metadata(self, path: str) -> tuple[dict[str, Any], bytes]:
        with self._disk.open(path) as file, common.parsing("its metadata is damaged"):
            return {**json.loads(read_metadata(file))}, stamp_of(file)


def _codecs(metadata: Mapping[str, Any]) -> Iterator[str]:
    """All that it names, in either version's way, and those inside shards too."""
    for key in ("compressor", "filters", "codecs", "index_codecs", "storage_transformers"):
        listed = metadata.get(key) or []
        for codec in listed if isinstance(listed, list) else [listed]:
            if isinstance(codec, str):
                yield codec
                continue
            settings = codec.get("configuration") or {}
            names = [each[k] for each in (codec, settings) for k in ("id", "name") if k in each]
            yield from (name.removeprefix("numcodecs.") for name in names or ["without a name"])
            yield from _codecs(settings)


def _store(disk: Disk, folder: str) -> object:
    zarr = _LIBRARY.load()

    async def get(self: object, key: str, prototype: Any, byte_range: Any = None) -> object:
        try:
            file = disk.open(os.path.join(folder, key))
        except FileNotFoundError:  # The chunk has only the fill value.
            return None
        with file:
            check_not_a_pointer(file)
            size = common.size_of(file)
            # A range has `start` and `end`, or `offset`, or `suffix`.
            start = getattr(byte_range, "start", getattr(byte_range, "offset", 0))
            start = max(start, size - getattr(byte_range, "suffix", size))
            stop = min(getattr(byte_range, "end", size), size)
            return prototype.buffer.from_bytes(common.read_at(file, start, stop - start))

    # The wrapper keeps the library from any shortcut to the memory that this store does not use.
    store = type("DiskStore", (zarr.storage.WrapperStore,), {"get": get})
    return store(zarr.storage.MemoryStore(read_only=True))


def sections(tensors: Mapping[str, Layout]) -> list[Section]:
    """Zarr 3, uncompressed, so that each chunk is a run of elements that anyone can write.

    The store's own metadata comes last, so that a draft is no store until it is whole.
    """
    zarr, found = _LIBRARY.load(), []
    stored: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(stored)
    for name, (dtype, _, shape, _) in tensors.items():
        common.refuse_bfloat16(dtype, "Zarr")
        if name or len(tensors) > 1:
            check_name(name)
        chunk = blocks.tile_shape(shape, _CHUNK_BYTES // dtype.itemsize)
        chunk_bytes = math.prod(chunk) * dtype.itemsize
        with common.parsing(f"Zarr cannot hold the name {name[:100]!r}"):
            zarr.create_array(
                store,
                name=name,
                shape=shape,
                dtype=dtype,
                chunks=chunk,
                compressors=None,
                serializer=zarr.codecs.BytesCodec(endian=sys.byteorder),
                zarr_format=3,
            )
        for block in blocks.tiles(shape, chunk):
            place = (str(at.start // size) for at, size in zip(block, chunk, strict=True))
            member = "/".join([name, "c", *place]).lstrip("/")
            found.append(Section(member, 0, Part(name, block)))
            if blocks.shape_of(block) != chunk:  # A chunk at the edge is stored whole.
                found.append(Section(member, chunk_bytes - 1, b"\0"))
    if not tensors:
        zarr.create_group(store, zarr_format=3)
    deepest_first = sorted(stored, key=len, reverse=True)
    return found + [Section(member, 0, stored[member].to_bytes()) for member in deepest_first]


def check_name(name: str) -> None:
    """Its steps become folders."""
    steps = name.split("/")
    if {"", ".", "..", *ZARR_METADATA}.intersection(steps) or "\0" in name or "\\" in name:
        raise FormatError(f"Zarr cannot hold the name {name[:100]!r}")
