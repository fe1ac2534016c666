"""From PyTorch's tensors to teletensor's, and back.

A tensor on "tt" is a plain `torch.Tensor` whose storage has a made-up address, which nothing reads.
What it stands for hangs on that storage as a `Remote`, and so lives exactly as long.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref

import torch

from teletensor._client.session import Storage
from teletensor._core import defaults
from teletensor._core.dense import Dense
from teletensor._core.device import Device
from teletensor._core.tensor import Tensor
from teletensor.torch import _private
from teletensor.torch._private import NAME, TensorFactory
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape

TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()
}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

# Libraries tell tensors apart by `data_ptr()`. An odd step visits 2**53 places before it repeats,
# and scatters them so that a view into one storage does not land on the start of another.
_places = itertools.count(0, 0x13C6EF372FE94F)

_set = _private.on_metadata(torch.ops.aten.set_.source_Storage_storage_offset)
_indices: weakref.WeakKeyDictionary[Device, int] = weakref.WeakKeyDictionary()


class Remote:
    """The memory behind a storage of PyTorch's. `resize_` may give it a larger `storage`."""

    __slots__ = ("device", "storage")

    def __init__(self, device: Device, storage: Storage) -> None:
        self.device = device
        self.storage = storage


class _Current(threading.local):
    index = 0  # What "tt" means with no index.
    pinned: Device | None = None  # Inside an op, where that op runs.


current = _Current()


def as_dtype(dtype: torch.dtype) -> DType:
    try:
        return _DTYPES[dtype]
    except KeyError:
        raise NotImplementedError(f'the "{NAME}" device has no {dtype}') from None


def worker_of(device: torch.device) -> Device:
    """Where a new tensor on `device` goes."""
    if current.pinned is not None:
        return current.pinned
    workers = defaults.default_cluster()._devices
    index = current.index if device.index is None else device.index
    if index >= len(workers):
        raise RuntimeError(
            f'there is no "{NAME}:{index}": the default cluster has {len(workers)} worker(s)'
        )
    return workers[index]


def index_of(worker: Device) -> int:
    """Its place in its own cluster, which need not be the default one any longer."""
    if (index := _indices.get(worker)) is None:
        index = _indices[worker] = list(worker._exchange.devices).index(worker)
    return index


def remote_of(storage: torch.UntypedStorage) -> Remote:
    try:
        remote: Remote = storage._remote
    except AttributeError:
        raise RuntimeError(
            f'this "{NAME}" tensor was made from an address, and so stands for nothing on a worker'
        ) from None
    return remote


def dense_of(tensor: torch.Tensor) -> Dense:
    """The same memory. Any conjugate or negative bit of the tensor is left behind."""
    remote = remote_of(tensor.untyped_storage())
    dtype, shape = as_dtype(tensor.dtype), tuple(tensor.shape)
    layout = Layout(dtype, tensor.storage_offset(), shape, tensor.stride())
    return Dense(remote.device, remote.storage, layout)


def unwrap(tensor: torch.Tensor) -> Tensor:
    """The same values, which are the same memory unless a bit has to be resolved."""
    result = Tensor._wrap(dense_of(tensor))
    result = result.conj() if tensor.is_conj() else result
    return -result if tensor.is_neg() else result


def backing(tensor: Tensor) -> Dense:
    assert isinstance(tensor._data, Dense)
    return tensor._data


@functools.lru_cache(maxsize=4096)
def blueprint(index: int, dtype: DType, shape: Shape, strides: Shape) -> TensorFactory:
    return TensorFactory(index, dtype.kind, dtype.itemsize, shape, strides)


def _new_address() -> int:
    return 1 << 62 | (next(_places) & (1 << 53) - 1) << 8


def build(plan: TensorFactory, device: Device, storage: Storage) -> torch.Tensor:
    """A tensor that spans the whole of `storage`."""
    tensor = plan.make(_new_address())
    tensor.untyped_storage()._remote = Remote(device, storage)
    return tensor


def new_storage(remote: Remote) -> torch.UntypedStorage:
    storage = _private.storage_at(_new_address(), index_of(remote.device), remote.storage.nbytes)
    storage._remote = remote
    return storage


def is_whole(dense: Dense) -> bool:
    """Whether it reaches from the first byte of its storage to the last."""
    return not dense.layout.offset and dense.layout.span()[1] == dense.storage.nbytes


def wrap(tensor: Tensor, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    """The same memory. Strides must not be negative. It is a view of `storage`, if one is given."""
    dense = backing(tensor)
    dtype, offset, shape, strides = dense.layout
    index = index_of(dense.device)
    if storage is None and is_whole(dense):
        return build(blueprint(index, dtype, shape, strides), dense.device, dense.storage)
    if storage is None:
        storage = new_storage(Remote(dense.device, dense.storage))
    result = blueprint(index, dtype, (0,), (1,)).make(_new_address())
    _set(result, storage, offset, shape, strides)
    return result
