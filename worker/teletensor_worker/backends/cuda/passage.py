"""A passage in a GPU's memory, through CUDA IPC.

A handle gives away its whole allocation, so this has one to itself, outside the pool.
"""

import contextlib
from collections.abc import Iterator
from typing import Self

import cupy

from teletensor_protocol import limits
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.gpu import pointer
from teletensor_worker.backends.passage import Key, Passage

_runtime = cupy.cuda.runtime
_HANDLE_BYTES = 64


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except _runtime.CUDARuntimeError as error:
        raise OSError(str(error)) from None


class GpuPassage(Passage):
    slots = 2
    slot_bytes = limits.MAX_PASSAGE_BYTES

    def __init__(self, address: int, handle: bytes = b"") -> None:
        self._address = address
        device = cupy.cuda.Device().id
        self._memory = cupy.cuda.UnownedMemory(address, self.slots * self.slot_bytes, None, device)
        self.key = Key(handle, [])

    @classmethod
    def create(cls) -> Self:
        with _as_os_error(), contextlib.ExitStack() as undo:
            address = _runtime.malloc(cls.slots * cls.slot_bytes)
            undo.callback(_runtime.free, address)
            stream = cupy.cuda.get_current_stream()
            _runtime.memsetAsync(address, 0, cls.slots * cls.slot_bytes, stream.ptr)
            stream.synchronize()
            passage = cls(address, _runtime.ipcGetMemHandle(address))
            undo.pop_all()
        return passage

    @classmethod
    def open(cls, key: Key) -> Self:
        if len(key.handle) != _HANDLE_BYTES:
            raise OSError("the other worker has another backend")
        with _as_os_error():
            return cls(_runtime.ipcOpenMemHandle(key.handle))

    def put(self, slot: int, array: Array) -> None:
        _copy(self._like(array, slot), array)

    def get(self, slot: int, array: Array) -> None:
        _copy(array, self._like(array, slot))

    def close(self) -> None:
        with contextlib.suppress(_runtime.CUDARuntimeError):  # A ruined context is found elsewhere.
            (_runtime.free if self.key.handle else _runtime.ipcCloseMemHandle)(self._address)

    def _like(self, array: Array, slot: int) -> Array:
        start = cupy.cuda.MemoryPointer(self._memory, slot * self.slot_bytes)
        view: Array = cupy.ndarray(array.shape, array.dtype, start)
        return view


def _copy(out: Array, source: Array) -> None:
    stream = cupy.cuda.get_current_stream()
    if out.flags.c_contiguous and source.flags.c_contiguous:
        kind = _runtime.memcpyDefault
        _runtime.memcpyAsync(pointer(out).ptr, pointer(source).ptr, out.nbytes, kind, stream.ptr)
    else:
        out[...] = source
    stream.synchronize()
