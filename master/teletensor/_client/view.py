"""Some elements of a storage on a worker: what transfers read and write."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from teletensor._base import sites, striding
from teletensor._client.session import Storage
from teletensor_protocol import codec, dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import creation

if TYPE_CHECKING:
    from teletensor._client.worker import RemoteWorker


class StorageView:
    __slots__ = ("device", "layout", "storage")

    def __init__(self, device: RemoteWorker, storage: Storage, layout: Layout) -> None:
        self.device = device
        self.storage = storage
        self.layout = layout

    def index(self, key: striding.Key) -> Self:
        return type(self)(self.device, self.storage, striding.index(self.layout, key))


def zero_byte(worker: RemoteWorker) -> StorageView:
    """A new storage, the least that can be sent."""
    layout = Layout.contiguous(dtypes.uint8, (1,))
    storage = Storage(worker._link.live_session())
    attrs = {"shape": layout.shape, "dtype": layout.dtype}
    signature = codec.pack(m.Signature(creation.zeros.name, (), None, attrs))
    worker._link.submit(storage.session, m.Call(signature, (), (storage.id,), sites.current()))
    return StorageView(worker, storage, layout)
