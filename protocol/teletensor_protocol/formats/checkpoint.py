"""A Hugging Face checkpoint in several files, whose index says which file has each tensor."""

import contextlib
import errno
import hashlib
import io
import json
import os
from collections.abc import Iterator

from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Container, Elements, FormatError, Tiles
from teletensor_protocol.formats.disk import (
    Disk,
    check_not_a_pointer,
    check_same,
    read_metadata,
    stamp_of,
)
from teletensor_protocol.formats.safetensors import Safetensors


class Checkpoint(Container):
    """One of its shards is open at a time."""

    def __init__(self, disk: Disk, path: str, index: io.FileIO) -> None:
        self._disk, self._folder = disk, os.path.dirname(path)
        with common.parsing("it is not the index of a checkpoint"):
            shards: dict[str, str] = json.loads(read_metadata(index))["weight_map"]
            "".join([*shards, *shards.values()]).encode()
        self._shards = shards
        self.names = sorted(shards, key=shards.__getitem__)
        self._stamps = {}
        for shard in sorted(set(shards.values())):
            with _naming(shard), self._open(shard) as file:
                self._stamps[shard] = stamp_of(file)
        self.stamp = hashlib.sha256(b"".join(self._stamps.values())).digest()
        self._current: tuple[str, io.FileIO, Container] | None = None

    def close(self) -> None:
        if self._current is not None:
            self._current[1].close()
            self._current = None

    def locate(self, name: str) -> Elements | Tiles:
        shard = self._shards[name]
        with _naming(shard):
            _, container = self._select(shard)
            if name not in container.names:
                raise FormatError("it lacks this tensor, which the index says it has")
            found = container.locate(name)
        if isinstance(found, Tiles):
            return found

        def fill(offset: int, out: memoryview) -> None:
            file, container = self._select(shard)
            elements = container.locate(name)
            assert isinstance(elements, Elements)
            try:
                elements.fill(offset, out)
            finally:
                check_same(stamp_of(file), self._stamps[shard])

        return found._replace(fill=fill)

    def _open(self, shard: str) -> io.FileIO:
        if os.path.basename(shard) != shard or not shard.endswith((common.SAFETENSORS, ".bin")):
            raise FormatError("a shard must be a .safetensors or .bin file beside the index")
        return self._disk.open(os.path.join(self._folder, shard))

    def _select(self, shard: str) -> tuple[io.FileIO, Container]:
        if self._current is None or self._current[0] != shard:
            self.close()
            with contextlib.ExitStack() as on_error:
                file = on_error.enter_context(self._open(shard))
                check_same(stamp_of(file), self._stamps[shard])
                check_not_a_pointer(file)
                if shard.endswith(common.SAFETENSORS):
                    self._current = shard, file, Safetensors(file)
                else:
                    path = os.path.join(self._folder, shard)
                    self._current = shard, file, self._disk.open_pytorch(path)
                on_error.pop_all()
        return self._current[1:]


@contextlib.contextmanager
def _naming(shard: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise type(error)(f"its shard {shard[:200]!r}: {error}") from None
    except OSError as error:
        if error.errno == errno.ENOENT:  # Not to be taken for the checkpoint's own absence.
            raise FormatError(f"its shard {shard[:200]!r} is missing") from None
        raise
