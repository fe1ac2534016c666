"""Tensors in the worker's own memory."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np

from teletensor_protocol import codec, copying, limits
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.base import Array, Backend, Buffer
from teletensor_worker.backends.cpu import heap, nonzero, pooling, reduce, topk
from teletensor_worker.backends.cpu.passage import SharedPassage
from teletensor_worker.backends.namespace import Namespace

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _machines_memory() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    status = (ctypes.c_uint64 * 8)(64, limits.MAX_BYTES)  # A MEMORYSTATUSEX of Windows.
    if hasattr(ctypes, "windll"):
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
    return int(status[1])


def _total_memory() -> int:
    total = _machines_memory()
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total


class NumpyBackend(Backend):
    name = "numpy"
    gpus = 0
    xp = cast(Namespace, np)
    passage = SharedPassage

    def __init__(self) -> None:
        self.hardware = f"{platform.machine()} CPU"
        self.total_memory = _total_memory()
        self._may_have_holes = False
        self.topk = topk.topk
        self.nonzero = nonzero.nonzero
        self.moments = reduce.moments
        self.reduce = reduce.reduce
        self.arg_reduce = reduce.arg_reduce
        self.max_pool = pooling.max_forward
        self.max_pool_backward = pooling.max_backward
        self.avg_pool = pooling.avg_forward
        self.avg_pool_backward = pooling.avg_backward
        self.stochastic_pool = pooling.stochastic_forward
        self.stochastic_mean = pooling.stochastic_mean

    def allocate(self, nbytes: int, *, zeroed: bool) -> Buffer:
        self._may_have_holes = True
        return (np.zeros if zeroed else np.empty)(nbytes, np.uint8)  # type: ignore[return-value]

    def viewer(self, layout: Layout) -> Callable[[Buffer], Array]:
        dtype, offset, shape, strides = layout
        if 0 in shape:
            return lambda buffer: np.empty(shape, dtype)
        start = offset * dtype.itemsize
        steps = tuple(stride * dtype.itemsize for stride in strides)
        return lambda buffer: np.ndarray(shape, dtype, buffer, start, steps)  # type: ignore[arg-type]

    def advance(self, buffer: Buffer, nbytes: int) -> Buffer:
        return buffer[nbytes:]

    def upload(self, array: Array, data: HostArray) -> None:
        copying.copy(array, data)

    def download(self, array: Array) -> HostArray:
        return np.asarray(array)

    def download_into(self, array: Array, out: HostArray) -> None:
        copying.copy(out, array)

    def snapshot(self, array: Array) -> Frame:
        return codec.encode_array(array, copy=True)

    def copy(self, out: Array, source: Array) -> None:
        np.copyto(out, source, casting="unsafe")

    def synchronize(self) -> None:
        """NumPy queues nothing."""

    def trim(self, keep: int) -> None:
        """NumPy keeps no pool, but the C library does. Holes are cheap to fill again, so all go."""
        if self._may_have_holes:
            heap.give_back()
            self._may_have_holes = keep > 0  # Until it rests, tensors may yet be freed.
