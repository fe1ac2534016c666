"""Launches resample.cu."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda.kernel import Kernel, c_type

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_THREADS = 256
_INDEX_TYPES = (dtypes.uint32, dtypes.uint64)


def _kernel(dtype: DType, index: DType) -> Kernel:
    types = ", ".join(map(c_type, (dtype, dtypes.widen_half(dtype), index)))
    return Kernel("resample.cu", f"resample<{types}>")


def variants() -> list[Kernel]:
    return [_kernel(dtype, index) for dtype in dtypes.FLOATING for index in _INDEX_TYPES]


def resample(gpu: Gpu, x: Array, places: Array, weights: Array, out: Array, dim: int) -> None:
    """All four are contiguous."""
    index = _INDEX_TYPES[out.size >= 2**30]
    counts = map(index.type, (out.size, len(places), math.prod(x.shape[dim + 1 :])))
    sizes = map(np.int64, (x.shape[dim], places.shape[1]))
    blocks = -(-out.size // _THREADS)
    gpu.launch(_kernel(x.dtype, index), blocks, _THREADS, x, places, weights, out, *counts, *sizes)
