"""Tensors on one GPU. Everything is queued on one stream, so it runs in order."""

from collections.abc import Callable
from functools import lru_cache, partial

import cupy
import numpy as np

from teletensor_protocol.codec import BULK_BYTES, Frame, HostArray
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.base import Array, Backend, Buffer
from teletensor_worker.backends.cuda import cards, compiler, nonzero, pooling, reduce, topk
from teletensor_worker.backends.cuda.copies import Copies
from teletensor_worker.backends.cuda.generator.mapping import prepare_copy
from teletensor_worker.backends.cuda.gpu import Gpu
from teletensor_worker.backends.cuda.passage import GpuPassage
from teletensor_worker.errors import DeviceLostError

_CACHED_COPIES = 1024


class CupyBackend(Backend):
    name = "cupy"
    xp = cupy
    passage = GpuPassage
    gpu: Gpu

    def __init__(self, index: int) -> None:
        self._device = cupy.cuda.Device(index)
        self._device.use()
        self.gpus = cupy.cuda.runtime.getDeviceCount()
        card = cupy.cuda.runtime.getDeviceProperties(index)
        self.hardware = card["name"].decode()
        cards.check(index, self.hardware, (card["major"], card["minor"]))
        self.total_memory = self._device.mem_info[1]
        compiler.step_aside_for_cupy()
        self.gpu = gpu = Gpu()
        self._copies = Copies(gpu.stream.ptr)
        self._prepare_copy = lru_cache(_CACHED_COPIES)(partial(prepare_copy, gpu))
        self.topk = partial(topk.topk, gpu)
        self.nonzero = partial(nonzero.nonzero, gpu)
        self.moments = partial(reduce.moments, gpu)
        self.reduce = partial(reduce.reduce, gpu)
        self.arg_reduce = partial(reduce.arg_reduce, gpu)
        self.max_pool = partial(pooling.max_forward, gpu)
        self.max_pool_backward = partial(pooling.max_backward, gpu)
        self.avg_pool = partial(pooling.avg_forward, gpu)
        self.avg_pool_backward = partial(pooling.avg_backward, gpu)
        self.stochastic_pool = partial(pooling.stochastic_forward, gpu)
        self.stochastic_mean = partial(pooling.stochastic_mean, gpu)

    def enter_thread(self) -> None:
        super().enter_thread()
        self._device.use()
        self.gpu.stream.use()

    def allocate(self, nbytes: int, *, zeroed: bool) -> Buffer:
        pointer = cupy.cuda.alloc(nbytes)
        if zeroed:
            pointer.memset_async(0, nbytes)
        buffer: Buffer = pointer
        return buffer

    def viewer(self, layout: Layout) -> Callable[[Buffer], Array]:
        dtype, offset, shape, strides = layout
        if 0 in shape:
            return lambda buffer: cupy.empty(shape, dtype)
        start = offset * dtype.itemsize
        steps = tuple(stride * dtype.itemsize for stride in strides)
        return lambda buffer: cupy.ndarray(shape, dtype, buffer + start, steps)

    def upload(self, array: Array, data: HostArray) -> None:
        self._copies.upload(array, data)

    def download(self, array: Array) -> HostArray:
        return np.asarray(cupy.asnumpy(array))

    def download_into(self, array: Array, out: HostArray) -> None:
        self._copies.download_into(array, out)

    def snapshot(self, array: Array) -> Frame:
        return self._copies.snapshot(array)

    def advance(self, buffer: Buffer, nbytes: int) -> Buffer:
        return buffer + nbytes

    def reader(self, layout: Layout) -> Callable[[Buffer], Frame]:
        if 0 < layout.nbytes < BULK_BYTES and layout.is_contiguous():
            return self._copies.small_reader(layout.start, layout.nbytes)
        return super().reader(layout)

    def share(self, memory: memoryview) -> None:
        self._copies.share(memory)

    def copy(self, out: Array, source: Array) -> None:
        is_plain = isinstance(source, cupy.ndarray) and source.ndim <= out.ndim
        if is_plain and not cupy.may_share_memory(out, source):
            launch = self._prepare_copy(self.gpu.layout(out), self.gpu.layout(source))
            launch(self.gpu.address(out), self.gpu.address(source))
        else:
            cupy.copyto(out, source, casting="unsafe")

    def synchronize(self) -> None:
        try:
            self._device.synchronize()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise DeviceLostError(str(error)) from error

    def trim(self, keep: int) -> None:
        pool = cupy.get_default_memory_pool()
        if pool.total_bytes() > keep:
            pool.free_all_blocks()
        if not keep:
            self._copies.trim()
