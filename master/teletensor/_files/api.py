"""`load` and `save`: their arguments, and what holds wherever the files are."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, overload

from teletensor._base.args import public
from teletensor._base.errors import RemoteError
from teletensor._core.backing import Backing, Placement
from teletensor._core.dispatch import call, placement, wrap
from teletensor._core.tensor import Tensor
from teletensor._files import local, parts, remote_load, remote_save
from teletensor._files.pipeline import Pipeline, check_usable
from teletensor._files.progress import Progress
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats import common, draft, patterns
from teletensor_protocol.ops import creation

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_LONE_NAMES = {common.NPY: "", common.ZARR: "", common.NPZ: "arr_0"}


@overload
def load(
    path: Path | Iterable[Path], *, name: str, device: Placement | None = None, remote: bool = False
) -> Tensor: ...
@overload
def load(
    path: Path | Iterable[Path],
    *,
    name: str | None = None,
    device: Placement | None = None,
    remote: bool = False,
) -> Tensor | dict[str, Tensor]: ...
@public
def load(
    path: Path | Iterable[Path],
    *,
    name: str | None = None,
    device: Placement | None = None,
    remote: bool = False,
) -> Tensor | dict[str, Tensor]:
    """Loads a file as a tensor, or as a dict of them if its tensors have names.

    It reads .npy, .npz, .safetensors, HDF5, Zarr, Parquet, Arrow and .pt files, and a Hugging Face
    checkpoint's folder or index. It streams, so a file may be far larger than this machine's
    memory. No code in a file is run.

    Args:
        path: A file, or a glob or a list of part files, which are joined on dim 0. Parts are
            always sorted by path, even those of a list, and naturally: part2 comes before part10.
            For another order, load each and use `tt.cat`.
        name: Loads this one tensor, dataset or column. Otherwise all numeric ones are loaded.
        device: A worker, or a sharded placement.
        remote: The path is under the workers' --data-dir, and they read it themselves. Only the
            workers of `device` are asked, so a glob finds no part that is only on others.
    """
    given = _as_paths(path)
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {type(name).__name__}")

    file_source = remote_load.FileSource(placement(device)) if remote else local.FileSource()
    with contextlib.closing(file_source), _failing_as("load"):
        files = file_source.describe(given)
        files.sort(key=lambda file: patterns.natural_key(file.path))
        if name is not None and name not in files[0].tensors and name[1:] in files[0].tensors:
            name = name.removeprefix("/")  # As h5py and Zarr spell it.
        tensors = {}
        for key, (dtype, shape) in parts.join(files, name).items():
            with parts.naming(files[0].path, key, IndexError | ValueError):
                (made,) = call(creation.zeros, [], {"shape": shape, "dtype": dtype}, device=device)
            tensors[key] = made._data
        check_usable(tensors.values())
        with _progress("load", given, tensors) as progress, Pipeline(progress) as pipeline:
            file_source.fill(parts.assign(files, tensors), pipeline)
    if name is not None or files[0].is_nameless:
        return wrap(tensors[name or ""])
    return {key: wrap(data) for key, data in tensors.items()}


@public
def save(
    tensor_or_dict: Tensor | Mapping[str, Tensor], path: Path, *, remote: bool = False
) -> None:
    """Saves a tensor as .npy, or it or a dict as .npz, .safetensors, .h5, .zarr or .parquet.

    It streams, and returns once the file is safely on disk. If it fails or is interrupted, the old
    file stays. A lone tensor is named "arr_0" in a .npz file and "tensor" where else
    it needs a name.

    Args:
        remote: The path is under the workers' --data-dir, and they write it themselves. Tensors on
            several workers need a folder that those workers share.
    """
    if isinstance(path, Tensor | Mapping):
        raise TypeError("the tensor comes first, and then the path")
    where = _as_path(path)
    with parts.naming(where):
        format = draft.format_to_write(where)
        tensors = _as_named(tensor_or_dict, format)
        progress = _progress("save", [where], tensors)

        def fetch(part: common.Part) -> HostArray:
            array = wrap(parts.content_of(part, tensors)).numpy()
            progress.advance(array.nbytes)
            return array

        sections = draft.plan(format, {name: data.layout for name, data in tensors.items()}, fetch)
    check_usable(tensors.values())
    with progress, _failing_as("save"):
        (remote_save.save if remote else local.save)(where, format, sections, tensors, progress)


def _as_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"a path must be a string or an os.PathLike, not {type(path).__name__}")
    return os.fsdecode(path)


def _as_paths(value: object) -> list[str]:
    if isinstance(value, str | bytes | io.IOBase | Tensor) or not isinstance(value, Iterable):
        value = [value]
    paths = [_as_path(each) for each in value]
    if not paths:
        raise ValueError("the list of files is empty")
    return paths


def _as_named(value: object, format: str) -> dict[str, Backing]:
    if not isinstance(value, Mapping):
        value = {_LONE_NAMES.get(format, "tensor"): value}
    elif format == common.NPY:
        raise common.FormatError(
            "a .npy file holds one tensor; save a dict as .npz or .safetensors"
        )
    elif format == common.ZARR and "" in value:
        raise common.FormatError("Zarr cannot hold the name ''")
    named = {}
    for name, tensor in value.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of tensors must be strings, not {name!r}")
        if name.encode(errors="replace").decode() != name:
            raise ValueError(f"the name {name!r} is not valid Unicode")
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"expected a Tensor or a dict of them, not {type(tensor).__name__}; see tt.tensor()"
            )
        if tensor.is_sparse:
            raise TypeError(
                "these formats cannot hold a sparse tensor; call to_dense() first, or save its "
                "indices() and values()"
            )
        named[name] = tensor._data
    return named


@contextlib.contextmanager
def _failing_as(call: str) -> Iterator[None]:
    """A worker names its own request, such as `openfile`, which the user has never heard of."""
    try:
        yield
    except RemoteError as error:
        error.args = (re.sub(r"^[a-z]+file[a-z]*(?= failed)", call, str(error)),)
        raise


def _progress(verb: str, paths: list[str], tensors: Mapping[str, Backing]) -> Progress:
    what = os.path.basename(paths[0]) if len(paths) == 1 else f"{len(paths)} files"
    return Progress(f"{verb} {what}", sum(data.nbytes for data in tensors.values()))
