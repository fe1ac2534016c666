"""How part files join into tensors, and which of a file's elements go to which shard."""

from __future__ import annotations

import contextlib
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from teletensor._base import sites, striding
from teletensor._base.errors import Error
from teletensor._core.backing import Backing
from teletensor._core.dense import Dense
from teletensor._core.device import Device
from teletensor_protocol import blocks
from teletensor_protocol.dtypes import DType
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import FormatError, Part
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.messages.files import StoredTensor

BLOCK_BYTES = 2 << 20
_NAMES_SHOWN = 20


class File(NamedTuple):
    path: str
    tensors: dict[str, StoredTensor]
    stamps: dict[Device | None, bytes]  # By who has the file: workers, or None for this machine.

    @property
    def is_nameless(self) -> bool:
        """It holds one tensor, which has no name."""
        has_no_names = common.format_of(self.path) in (
            None,
            common.NPY,
            common.ZARR,
            common.PYTORCH,
        )
        return has_no_names and list(self.tensors) == [""]


class Share(NamedTuple):
    """The elements that one file has for one shard. Dims are in the file's order."""

    target: Dense
    corner: Shape  # Where they start in the file's tensor.


class Task(NamedTuple):
    file: File
    stored: StoredTensor
    shares: list[Share]

    def blocks(
        self, nbytes: int
    ) -> Iterator[tuple[Layout, list[tuple[Dense, striding.Key] | None]]]:
        """Blocks of the file's elements, in a good order, and where each share meets each."""
        _, dtype, shape, fortran_order, *_ = self.stored
        whole = Layout.contiguous(dtype, shape[::-1] if fortran_order else shape)
        for tile in blocks.tiles(whole.shape, self.stored.tile or whole.shape):
            for inner in blocks.blocks(blocks.shape_of(tile), nbytes // dtype.itemsize):
                block = blocks.moved(inner, (at.start for at in tile))
                spans = [range(at.start, at.stop) for at in block]
                meetings = [_meet(share, spans) for share in self.shares]
                if any(meetings) or self.stored.compressed:
                    yield striding.index(whole, block), meetings


def _meet(share: Share, spans: list[range]) -> tuple[Dense, striding.Key] | None:
    """The view of the shard that a block fills, and the part of the block that fills it."""
    in_shard, in_block = [], []
    for span, first, size in zip(spans, share.corner, share.target.layout.shape, strict=True):
        start, stop = max(span.start, first), min(span.stop, first + size)
        if start >= stop:
            return None
        in_shard.append(slice(start - first, stop - first))
        in_block.append(slice(start - span.start, stop - span.start))
    return share.target.index(tuple(in_shard)), tuple(in_block)


@contextlib.contextmanager
def naming(
    path: str, name: str = "", kinds: type | types.UnionType = FormatError
) -> Iterator[None]:
    """Makes errors say which file they are about."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from None
    except Exception as error:
        if not isinstance(error, kinds):
            raise
        kind = ValueError if isinstance(error, FormatError) else type(error)
        raise kind(f"{name!r} in {path}: {error}" if name else f"{path}: {error}") from None


def no_match(pattern: str) -> str:
    if common.format_of(pattern):
        return "no file matches"
    return "no .npy, .npz or .safetensors file matches (for others, end it in their extension)"


def content_of(content: str | Part, tensors: Mapping[str, Backing]) -> Backing:
    if isinstance(content, str):
        return tensors[content]
    return tensors[content.name].index(content.block)


def join(files: Sequence[File], name: str | None) -> dict[str, tuple[DType, Shape]]:
    """What the files make together. It raises unless all that is wanted can be loaded."""
    first = files[0]
    left_out = {
        key
        for file in files
        for key, stored in file.tensors.items()
        if stored.is_optional and not file.is_nameless
    }
    for file in files:
        if name is not None and file.is_nameless:
            raise ValueError(f"{file.path} holds one tensor, which has no name; leave out name=")
        if name is not None and name not in file.tensors:
            raise ValueError(f"{file.path} has no tensor {name!r}; it has {_contents(file)}")
        same = file.tensors.keys() - left_out == first.tensors.keys() - left_out
        if name is None and not (same and file.is_nameless == first.is_nameless):
            raise ValueError(
                f"part files must hold the same tensors, but {first.path} has {_contents(first)} "
                f"and {file.path} has {_contents(file)}"
            )
    keys = [key for key in first.tensors if key not in left_out] if name is None else [name]
    joined = {key: _joined(files, key) for key in keys}
    _warn(files, name)
    return joined


def _warn(files: Sequence[File], name: str | None) -> None:
    """Once for each name, however many parts there are."""
    messages: dict[str, str] = {}
    for file in files:
        for key, stored in file.tensors.items():
            if stored.warning and name in (None, key):
                what = f"{key!r} in {file.path} is left out" if stored.refusal else file.path
                messages.setdefault(key, f"{what}: {stored.warning}")
    for message in messages.values():
        warnings.warn(message, stacklevel=sites.depth())


def _contents(file: File) -> str:
    if file.is_nameless:
        return "one without a name"
    names = [repr(name) for name in file.tensors]
    if len(names) > _NAMES_SHOWN:
        names[_NAMES_SHOWN:] = [f"and {len(names) - _NAMES_SHOWN} more"]
    return ", ".join(names) or "none"


def _joined(files: Sequence[File], name: str) -> tuple[DType, Shape]:
    # A table with no rows cannot tell how long its lists are.
    shaped = [file for file in files if set(file.tensors[name].shape) != {0}] or files[:1]
    first = shaped[0].tensors[name]
    for file in files:
        stored = file.tensors[name]
        with naming(file.path, name):
            if stored.refusal:
                hint = " (name= loads one of the others)" if len(file.tensors) > 1 else ""
                raise FormatError(stored.refusal + hint)
            if len(files) > 1 and not stored.shape:
                raise FormatError("a tensor of rank 0 has no dim 0 to be joined on")
            is_blank = stored.shape == (0,) * len(first.shape)
            if stored.dtype != first.dtype or (
                stored.shape[1:] != first.shape[1:] and not is_blank
            ):
                raise FormatError(
                    f"its {stored.dtype} {stored.shape} cannot be joined on dim 0 with the "
                    f"{first.dtype} {first.shape} of {shaped[0].path}"
                )
    if len(files) == 1:
        return first.dtype, first.shape
    return first.dtype, (sum(file.tensors[name].shape[0] for file in files), *first.shape[1:])


def assign(files: Sequence[File], tensors: Mapping[str, Backing]) -> list[Task]:
    """What there is to read, file by file."""
    tasks, rows = [], dict.fromkeys(tensors, 0)
    for file in files:
        for name, data in tensors.items():
            stored = file.tensors[name]
            shares = [] if 0 in stored.shape else _shares(data, rows[name], stored.shape)
            if stored.fortran_order:
                backwards = tuple(reversed(range(len(stored.shape))))
                shares = [Share(part.permute(backwards), corner[::-1]) for part, corner in shares]
            tasks += [Task(file, stored, shares)] if shares else []
            rows[name] += stored.shape[0] if stored.shape else 0
    return tasks


def _shares(data: Backing, first_row: int, shape: Shape) -> list[Share]:
    shares, start = [], 0
    spans = [range(size) for size in shape]
    if shape:
        spans[0] = range(first_row, first_row + shape[0])
    for part in cast("Sequence[Dense]", data.parts):
        corner = tuple(start if dim == data.sharded_dim else 0 for dim in range(len(shape)))
        if met := _meet(Share(part, corner), spans):
            shares.append(Share(met[0], tuple(cast(slice, at).start for at in met[1])))
        start += 0 if data.sharded_dim is None else part.layout.shape[data.sharded_dim]
    return shares
