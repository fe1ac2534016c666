"""One GPU, as the launch plans see it: a stream, kernel launches, scratch and a few numbers."""

import contextlib
import functools
import os
import struct
import weakref
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, cast

import cupy
import numpy as np
import numpy.typing as npt
from cupy_backends.cuda.api import driver, runtime

from teletensor_protocol.dtypes import Number
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.aside import aside, result_of, undivided
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.compiler import compile_cached
from teletensor_worker.backends.cuda.kernel import NO_WATCH, VECTOR_BYTES, Kernel, Late

_STATIC_SHARED_BYTES = 48 * 1024
_CACHED_CUBINS = 1024
_REMEMBERED_USES = 4096

# Nothing checks a kernel's arguments. Each is a device array (passed as its first element's
# address), None (a null pointer), a NumPy scalar of the parameter's exact type, or a NumPy array
# of one void element (a struct, passed by value).
Argument: TypeAlias = object


def pointer(array: Array) -> cupy.cuda.MemoryPointer:
    """What a CuPy array has where a NumPy one has a memoryview."""
    return array.data


class _Function:
    """A loaded kernel. Its code leaves the GPU's memory when nothing refers to it."""

    def __init__(self, name: str, cubin: bytes) -> None:
        module = cupy.cuda.Module()
        module.load(cubin)
        self.loaded = module.get_function(name)
        self._shared_bytes = _STATIC_SHARED_BYTES // 2

    def allow(self, shared_bytes: int) -> None:
        """Dynamic and static shared memory together pass 48 KiB only on request."""
        if shared_bytes > self._shared_bytes:
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(self.loaded.ptr, attribute, shared_bytes)
            self._shared_bytes = shared_bytes


class Launch:
    """A launch with its arguments laid out once. A call supplies only those that were `Late`.

    Only its first call waits for the compiler, so kernels that are prepared together compile so.
    """

    __slots__ = ("_fill", "_keep", "_load", "_settings", "_start")

    def __init__(
        self,
        load: Callable[[], _Function],
        blocks: int,
        threads: int,
        shared_bytes: int,
        stream: int,
        args: tuple[Argument | Late, ...],
    ) -> None:
        # The driver takes a pointer to each argument, so the late ones can lie side by side,
        # wherever they come among the parameters, and one `pack_into` fills them all.
        late = struct.Struct("=" + "".join(arg.code for arg in args if isinstance(arg, Late)))
        data, late_size, starts = bytearray(late.size), 0, []
        for arg in args:
            if isinstance(arg, Late):
                starts.append(late_size)
                late_size += struct.calcsize(f"={arg.code}")
            else:
                starts.append(len(data))
                data += _bytes_of(arg)
        pointers = np.array(starts, np.int64) + np.frombuffer(data, np.uint8).ctypes.data
        self._keep: list[object] = [pointers, args]
        self._fill = functools.partial(late.pack_into, data, 0)
        self._start: Callable[[], None] | None = None if blocks else lambda: None
        self._load = load
        self._settings = blocks, 1, 1, threads, 1, 1, shared_bytes, stream, pointers.ctypes.data, 0

    def _loaded(self) -> Callable[[], None]:
        self._keep.append(function := self._load())
        self._start = functools.partial(driver.launchKernel, function.loaded.ptr, *self._settings)
        return self._start

    def __call__(self, *values: Number | bytes) -> None:
        start = self._start or self._loaded()  # First, since other clients may launch it meanwhile.
        self._fill(*values)
        start()


def _bytes_of(arg: Argument) -> bytes:
    if isinstance(arg, np.generic | np.ndarray):
        return arg.tobytes()
    return struct.pack("Q", 0 if arg is None else pointer(cast(Array, arg)).ptr)


@functools.cache
def _stream(device: int) -> cupy.cuda.Stream:
    """A graph cannot be captured from the default stream, so a process has one of its own.

    It stays in order with the default stream, on which some libraries still queue their work.
    """
    return cupy.cuda.Stream(non_blocking=False)


@functools.cache
def _lasting_pool() -> cupy.cuda.MemoryPool:
    return cupy.cuda.MemoryPool()


def lasting_memory(nbytes: int) -> cupy.cuda.MemoryPointer:
    """Not from the usual pool, where it could keep a large block from being given back."""
    return _lasting_pool().malloc(nbytes)


class Gpu:
    """The current CUDA device. Making one also makes its stream the thread's current one.

    `max_blocks` caps every grid. Written kernels loop over their work, so any cap suits them.
    """

    def __init__(self, max_blocks: int = 2**31 - 1) -> None:
        device = cupy.cuda.Device()
        self.max_blocks = max_blocks
        self.capability = int(device.compute_capability)
        self.multiprocessors: int = device.attributes["MultiProcessorCount"]
        self.max_shared_bytes: int = device.attributes["MaxSharedMemoryPerBlockOptin"]
        self.stream = _stream(device.id)
        self.stream.use()
        self.watch = NO_WATCH  # The error flags that the running op tests and may raise.
        # While this is a list, `prepare` adds to it what first calls would wait for.
        self.awaited: list[Future[tuple[str, bytes]]] | None = None
        self._lenders = 0
        self._used: set[Hashable] = set()
        self._compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "compiler")
        self._cubins = functools.lru_cache(_CACHED_CUBINS)(self._start_compiling)
        # Written kernels are few, and stay. A generated one lasts as long as its launches.
        self._written: dict[Kernel, _Function] = {}
        self._generated = weakref.WeakValueDictionary[Kernel, _Function]()
        self._pinned = cupy.cuda.alloc_pinned_memory(8)
        self.landing = np.frombuffer(self._pinned, np.int64, 1)  # Kernels may write here too.

    def compile(self, kernel: Kernel) -> Future[tuple[str, bytes]]:
        """Starts compiling in another thread, so that several kernels compile side by side."""
        return self._cubins(kernel)

    def _start_compiling(self, kernel: Kernel) -> Future[tuple[str, bytes]]:
        return self._compilers.submit(compile_cached, kernel, self.capability)

    def _function(self, kernel: Kernel, shared_bytes: int) -> _Function:
        loaded = self._generated if kernel.text else self._written
        function = loaded.get(kernel)
        if function is None:
            compiled = result_of(self.compile(kernel))
            function = loaded[kernel] = loaded.get(kernel) or _Function(*compiled)
        function.allow(shared_bytes)
        return function

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, *args: Argument, shared_bytes: int = 0
    ) -> None:
        """Launches a written kernel on a one-dimensional grid, unless that is empty."""
        if blocks:
            function = self._function(kernel, shared_bytes).loaded
            grid = (min(blocks, self.max_blocks),)
            function(grid, (threads,), args, shared_mem=shared_bytes, stream=self.stream)

    def prepare(
        self,
        kernel: Kernel,
        blocks: int,
        threads: int,
        *args: Argument | Late,
        shared_bytes: int = 0,
    ) -> Launch:
        """Does all of a launch that need not be done again. Keep it while a graph holds it."""
        if blocks and kernel not in self._written and kernel not in self._generated:
            compiling = self.compile(kernel)
            if self.awaited is not None:
                self.awaited.append(compiling)
        load = functools.partial(self._function, kernel, shared_bytes)
        return Launch(
            load, min(blocks, self.max_blocks), threads, shared_bytes, self.stream.ptr, args
        )

    @contextlib.contextmanager
    def aside_at_first(self, use: Hashable) -> Iterator[None]:
        """For a call in which a library loads or compiles what it needs for this `use`, once."""
        with contextlib.nullcontext() if use in self._used else aside():
            yield
        if len(self._used) >= _REMEMBERED_USES:
            self._used.clear()
        self._used.add(use)

    @property
    def can_capture(self) -> bool:
        """Not while a command is aside. Its library may use the device, or replace a kernel."""
        return not self._lenders

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Keeps the running op's settings from the ops of other clients, which run meanwhile."""
        own, self.watch, self.awaited = (self.watch, self.awaited), NO_WATCH, None
        self._lenders += 1
        try:
            yield
        finally:
            self._lenders -= 1
            self.watch, self.awaited = own

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Records what `work` queues, without running it. Returns a function that replays it.

        `work` must not wait for the device, and the memory that it uses must outlive the replays.
        """
        self.stream.begin_capture(runtime.streamCaptureModeRelaxed)
        try:
            with undivided():
                work()
        finally:
            graph = self.stream.end_capture()
        return functools.partial(graph.launch, self.stream)

    def scratch(self, nbytes: int, *, zeroed: bool = False) -> cupy.cuda.MemoryPointer:
        """`empty` or `zeros` in less time, for those that need only an address."""
        memory = cupy.cuda.alloc(nbytes)
        if zeroed:
            memory.memset_async(0, nbytes, self.stream)
        return memory

    def empty(self, count: int, dtype: npt.DTypeLike) -> Array:
        """Scratch memory holding old data. It may be dropped as soon as its kernels are queued."""
        array: Array = cupy.empty(count, dtype)
        return array

    def zeros(self, count: int, dtype: npt.DTypeLike) -> Array:
        array: Array = cupy.zeros(count, dtype)
        return array

    def address(self, array: Array) -> int:
        """Where an array's first element is."""
        return int(pointer(array).ptr)

    def layout(self, array: Array) -> Layout:
        """An array's layout, from the last address before it at which a vector load may start."""
        size = array.dtype.itemsize
        strides = tuple(stride // size for stride in array.strides)
        return Layout(array.dtype, self.address(array) % VECTOR_BYTES // size, array.shape, strides)
