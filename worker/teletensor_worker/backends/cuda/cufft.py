"""cuFFT's transforms of lines, through ctypes.

Each plan that CuPy keeps holds a work area as large as its data, which no limit would count. These
hold none, and take one for each call. What some do hold is their tables.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

# From cufft.h, by the dtypes that are read and written.
_KINDS = {
    (dtypes.complex64, dtypes.complex64): ("C2C", 0x29),
    (dtypes.float32, dtypes.complex64): ("R2C", 0x2A),
    (dtypes.complex64, dtypes.float32): ("C2R", 0x2C),
    (dtypes.complex128, dtypes.complex128): ("Z2Z", 0x69),
    (dtypes.float64, dtypes.complex128): ("D2Z", 0x6A),
    (dtypes.complex128, dtypes.float64): ("Z2D", 0x6C),
}
_FORWARD, _INVERSE = -1, 1
_ALLOCATION_FAILED = 2

_CACHED_PLANS = 16
_LARGEST_RADIX = 127  # A length with a larger prime factor takes Bluestein's algorithm.
_TABLE_LINES = 9  # Its tables are as large as 4 to 8.4 complex lines, and cuFFT does not tell.


class CufftError(Exception):
    """cuFFT refused a call."""


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path)


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), f"cufft{name}")(*args):
        error = MemoryError if status == _ALLOCATION_FAILED else CufftError
        raise error(f"cufft{name} failed with status {status}")


@functools.lru_cache(_CACHED_PLANS)
def table_bytes(n: int, dtype: DType) -> int:
    """About what a plan holds, for signals of `n` points in the precision of `dtype`."""
    rest = n
    for factor in range(2, _LARGEST_RADIX + 1):
        while rest > 1 and not rest % factor:
            rest //= factor
    return 0 if rest == 1 else _TABLE_LINES * n * dtypes.promote(dtype, dtypes.complex64).itemsize


class Plan:
    """For so many `lines`, side by side, of signals of `n` points."""

    def __init__(self, gpu: "Gpu", source: DType, result: DType, n: int, lines: int) -> None:
        self._gpu, self._handle, nbytes = gpu, c_int(), c_size_t()
        self._kind, code = _KINDS[source, result]
        packed = None, c_longlong(1), c_longlong(0)
        with gpu.aside_at_first((self._kind, n)):
            _call("Create", byref(self._handle))
            weakref.finalize(self, _call, "Destroy", self._handle).atexit = False
            _call("SetAutoAllocation", self._handle, 0)
            sizes = 1, byref(c_longlong(n)), *packed, *packed
            _call("MakePlanMany64", self._handle, *sizes, code, c_longlong(lines), byref(nbytes))
            _call("SetStream", self._handle, c_void_p(gpu.stream.ptr))
        self.work_bytes, self.table_bytes = nbytes.value, table_bytes(n, result)
        _plans.add(self)

    def __call__(self, source: Array, result: Array, *, inverse: bool) -> None:
        """Does not normalise, and may overwrite `source`."""
        gpu = self._gpu
        if self.work_bytes:
            area = gpu.empty(self.work_bytes, dtypes.uint8)
            _call("SetWorkArea", self._handle, c_void_p(gpu.address(area)))
        direction = [_INVERSE if inverse else _FORWARD] if source.dtype == result.dtype else []
        addresses = c_void_p(gpu.address(source)), c_void_p(gpu.address(result))
        _call(f"Exec{self._kind}", self._handle, *addresses, *direction)


plan = functools.lru_cache(_CACHED_PLANS)(Plan)
_plans = weakref.WeakSet[Plan]()


def held_bytes() -> int:
    """By all plans, until `plan.cache_clear` is called."""
    return sum(each.table_bytes for each in _plans)
