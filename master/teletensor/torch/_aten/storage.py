"""Allocating, resizing and re-pointing: the ops that are about storages and not values."""

from __future__ import annotations

from collections.abc import Sequence

import torch

import teletensor as tt
from teletensor._client import borrowed
from teletensor._core import dense
from teletensor._core.device import Device
from teletensor.torch import _errors, _private, _tensors
from teletensor.torch._private import NAME
from teletensor.torch._rules import handles
from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout

aten = torch.ops.aten
_set = _private.on_metadata(aten.set_.source_Storage_storage_offset)


def _blank(device: Device, nbytes: int) -> _tensors.Remote:
    return _tensors.Remote(device, dense.blank(device, (nbytes,), dtypes.uint8).storage)


def _strides(size: Sequence[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    strides: tuple[int, ...] = torch.empty(
        size, memory_format=memory_format, device="meta"
    ).stride()
    return strides


@handles("empty.memory_format")
def empty(
    size: list[int], *, memory_format: torch.memory_format | None = None, **options: object
) -> torch.Tensor:
    return empty_strided(size, _strides(size, memory_format), **options)


@handles("empty_strided")
def empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    *,
    device: torch.device,
    dtype: torch.dtype | None = None,
    **options: object,
) -> torch.Tensor:
    """The memory is zeroed, since it may have held another client's data."""
    checked = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    own = _tensors.as_dtype(checked.dtype)
    count = checked.untyped_storage().nbytes() // own.itemsize
    blank = dense.blank(_tensors.worker_of(device), (count,), own)
    return _tensors.wrap(
        tt.Tensor._wrap(blank.restride(Layout(own, 0, tuple(size), tuple(stride))))
    )


def _allocate(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    return _tensors.new_storage(_blank(_tensors.worker_of(device), nbytes))


def _grow(remote: _tensors.Remote, nbytes: int) -> None:
    """Moves to a larger storage, which views follow. Growing the same one would have to wait."""
    old = remote.storage
    if nbytes <= old.nbytes:
        return
    borrowed.check_writable(old)
    new = _blank(remote.device, nbytes).storage
    if old.nbytes:
        kept = Layout.contiguous(dtypes.uint8, (old.nbytes,))
        source, target = (dense.Dense(remote.device, each, kept) for each in (old, new))
        tt.Tensor._wrap(target).copy_(tt.Tensor._wrap(source))
    remote.storage = new


def _resize_storage(storage: torch.UntypedStorage, nbytes: int) -> None:
    if nbytes != storage.nbytes():
        raise _errors.missing("UntypedStorage.resize_")


@handles("set_.source_Storage_storage_offset")
def set_(
    x: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int] = (),
) -> torch.Tensor:
    if storage.device.type == NAME:
        stride = stride or _strides(size, None)
        needs = Layout(_tensors.as_dtype(x.dtype), offset, tuple(size), tuple(stride)).span()[1]
        if needs > storage.nbytes():
            _grow(remote := _tensors.remote_of(storage), needs)
            storage = _tensors.new_storage(remote)
    _set(x, storage, offset, size, stride)
    return x


@handles("set_")
def set_empty(x: torch.Tensor) -> torch.Tensor:
    device = _tensors.remote_of(x.untyped_storage()).device
    return set_(x, _tensors.new_storage(_blank(device, 0)), 0, [0])


@handles("resize_")
def resize_(
    x: torch.Tensor, size: list[int], *, memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if list(x.shape) == size and memory_format is None:
        return x
    return set_(x, x.untyped_storage(), x.storage_offset(), size, _strides(size, memory_format))


@handles("record_stream")
def record_stream(x: torch.Tensor, stream: torch.Stream) -> None:
    """A worker runs a client's ops in order."""


for _name in ("set_.source_Storage", "set_.source_Tensor", "is_set_to"):
    handles(_name)(_private.on_metadata(_private.operator(_name)))


def _can_share_one_tensor(a: torch.Tensor, b: torch.Tensor) -> bool:
    """If so, `module.to()` changes its parameters in place, and those that are tied stay tied."""
    return all(
        x.device.type in ("cpu", "cuda", NAME)
        and x.layout == torch.strided
        and not (x.is_quantized or x.is_nested or _private.is_wrapper(x))
        for x in (a, b)
    )


def _pin_memory(x: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """Pinning would gain nothing, since the data goes to a socket."""
    return x.clone()


def register() -> None:
    for key in (_private.KEY, f"Autograd{_private.KEY}"):
        _private.register(
            aten._has_compatible_shallow_copy_type.default, _can_share_one_tensor, key
        )
    _private.register(aten._pin_memory.default, _pin_memory, "CPU")
    _private.intercept_storages(_allocate, _resize_storage)
