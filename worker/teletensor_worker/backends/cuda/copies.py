"""Copies between the host and the GPU, through pinned memory, which the GPU reaches by itself."""

import itertools
import logging
from collections.abc import Callable

import cupy
import numpy as np

from teletensor_protocol import codec, copying, limits
from teletensor_protocol.codec import Frame, HostArray
from teletensor_worker.backends.base import Array, Buffer
from teletensor_worker.backends.cuda.gpu import pointer

log = logging.getLogger(__name__)

_runtime = cupy.cuda.runtime
_STAGES = 4


class Copies:
    """All of it is on `stream`, which must be the calling thread's current one."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._pool = cupy.cuda.PinnedMemoryPool()
        # With the event of each one's last copy.
        self._stages: list[tuple[HostArray, cupy.cuda.Event]] = []
        self._turns = itertools.cycle(range(_STAGES))
        self._shared = range(0)
        self._shared_is_tried = self._shared_is_pinned = False
        self._landing = self._pinned(codec.BULK_BYTES)
        self._landing_address = self._landing.ctypes.data

    def share(self, memory: memoryview) -> None:
        start = np.frombuffer(memory, np.uint8).ctypes.data
        self._shared = range(start, start + len(memory))

    def upload(self, array: Array, data: HostArray) -> None:
        packed = array if array.flags.c_contiguous else cupy.empty(array.shape, array.dtype)
        address, nbytes = data.ctypes.data, data.nbytes
        if self._pin_if_shared(address):
            pointer(packed).copy_from_host_async(address, nbytes)
            _runtime.streamSynchronize(self._stream)
        elif codec.BULK_BYTES <= nbytes <= limits.MAX_PAYLOAD_BYTES:
            # The GPU fetches this chunk, once its kernels are done, while we receive the next.
            stage, fetched = self._next_stage()
            copying.copy(np.ndarray(data.shape, data.dtype, stage), data)
            pointer(packed).copy_from_host_async(stage.ctypes.data, nbytes)
            fetched.record()
        else:  # CUDA has taken its own copy of pageable memory by the time this returns.
            pointer(packed).copy_from_host_async(address, nbytes)
        if packed is not array:
            array[...] = packed

    def download_into(self, array: Array, out: HostArray) -> None:
        self._pin_if_shared(out.ctypes.data)
        self._download(array, out.ctypes.data)

    def snapshot(self, array: Array) -> Frame:
        """A long one is sent straight from pinned memory, while we fetch the next."""
        if array.nbytes < codec.BULK_BYTES:
            self._download(array, self._landing_address)
            return self._landing[: array.nbytes].tobytes()
        host = self._pinned(array.nbytes)
        self._download(array, host.ctypes.data)
        return host.data

    def small_reader(self, start: int, nbytes: int) -> Callable[[Buffer], bytes]:
        """`snapshot` for under BULK_BYTES that lie side by side, with no array to be made."""
        address, landed, stream = self._landing_address, self._landing.data[:nbytes], self._stream
        copy, direction = _runtime.memcpyAsync, _runtime.memcpyDeviceToHost

        def read(buffer: Buffer) -> bytes:
            copy(address, buffer.ptr + start, nbytes, direction, stream)
            _runtime.streamSynchronize(stream)
            return landed.tobytes()

        return read

    def trim(self) -> None:
        self._pool.free_all_blocks()

    def _download(self, array: Array, address: int) -> None:
        if array.size:
            packed = array if array.flags.c_contiguous else array.copy()
            _runtime.memcpyAsync(
                address,
                pointer(packed).ptr,
                array.nbytes,
                _runtime.memcpyDeviceToHost,
                self._stream,
            )
        _runtime.streamSynchronize(self._stream)

    def _pinned(self, nbytes: int) -> HostArray:
        try:
            return np.frombuffer(self._pool.malloc(nbytes), np.uint8, nbytes)
        except _runtime.CUDARuntimeError as error:
            raise MemoryError(f"allocating {nbytes} bytes of pinned memory: {error}") from None

    def _next_stage(self) -> tuple[HostArray, cupy.cuda.Event]:
        if len(self._stages) < _STAGES:
            event = cupy.cuda.Event(disable_timing=True)
            self._stages.append((self._pinned(limits.MAX_PAYLOAD_BYTES), event))
        stage, fetched = self._stages[next(self._turns) % len(self._stages)]
        fetched.synchronize()
        return stage, fetched

    def _pin_if_shared(self, address: int) -> bool:
        """Returns whether it is now pinned. Until its first use, shared memory takes no room."""
        if address not in self._shared:
            return False
        if not self._shared_is_tried:
            self._shared_is_tried = True
            try:
                _runtime.hostRegister(self._shared.start, len(self._shared), 0)
                self._shared_is_pinned = True
            except _runtime.CUDARuntimeError as error:
                log.warning(
                    "copies will be slower, since shared memory cannot be pinned: %s", error
                )
        return self._shared_is_pinned
