"""One GPU, as the launch plans see it: scratch memory, kernel launches and a few numbers."""

from typing import Any

import cupy
import numpy as np
import numpy.typing as npt

from teletensor_worker.backends.cuda.compiler import compile_cached
from teletensor_worker.backends.cuda.kernel import Kernel

_STATIC_SHARED_BYTES = 48 * 1024


class Gpu:
    """The current CUDA device.

    `max_blocks` caps every grid. Kernels loop over their work, so any cap gives the same result.
    """

    def __init__(self, max_blocks: int = 2**31 - 1) -> None:
        device = cupy.cuda.Device()
        self.max_blocks = max_blocks
        self.capability = int(device.compute_capability)
        self.multiprocessors: int = device.attributes["MultiProcessorCount"]
        self.max_shared_bytes: int = device.attributes["MaxSharedMemoryPerBlockOptin"]
        self._functions: dict[Kernel, Any] = {}
        self._pinned = cupy.cuda.alloc_pinned_memory(8)
        self._landing = np.frombuffer(self._pinned, np.int64, 1)

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, *args: Any, shared_bytes: int = 0
    ) -> None:
        """Launches a one-dimensional grid, unless it is empty.

        Nothing checks `args` against the kernel. Each is a device array (passed as its first
        element's address), None (a null pointer), a NumPy scalar of the parameter's exact type, or
        a NumPy array of one void element (a struct, passed by value).
        """
        if blocks == 0:
            return
        function = self._functions.get(kernel) or self._load(kernel)
        if shared_bytes > _STATIC_SHARED_BYTES // 2:
            # Dynamic and static shared memory together pass 48 KiB only on request.
            cupy.cuda.driver.funcSetAttribute(
                function.ptr,
                cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_bytes,
            )
        function((min(blocks, self.max_blocks),), (threads,), args, shared_mem=shared_bytes)

    def _load(self, kernel: Kernel) -> Any:
        name, cubin = compile_cached(kernel, self.capability)
        module = cupy.cuda.Module()
        module.load(cubin)
        function = self._functions[kernel] = module.get_function(name)
        return function

    def empty(self, count: int, dtype: npt.DTypeLike) -> Any:
        """Scratch memory holding old data. It may be dropped as soon as its kernels are queued."""
        return cupy.empty(count, dtype)

    def zeros(self, count: int, dtype: npt.DTypeLike) -> Any:
        return cupy.zeros(count, dtype)

    def address(self, array: Any) -> int:
        """Where an array's first element is, for alignment checks."""
        return int(array.data.ptr)

    def read_int64(self, array: Any, index: int) -> int:
        """Waits for queued work and returns one element. The GPU idles meanwhile, so be quick."""
        runtime, address = cupy.cuda.runtime, array.data.ptr + 8 * index
        runtime.memcpyAsync(self._pinned.ptr, address, 8, runtime.memcpyDeviceToHost, 0)
        runtime.streamSynchronize(0)
        return int(self._landing[0])
