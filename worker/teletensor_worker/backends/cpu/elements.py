"""Reading elements quickly, whatever their dtype.

NumPy has no vector loops for the two 16-bit float types, so these are read through their bits.
"""

import functools

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array

HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def compute_dtype(dtype: DType) -> DType:
    """The narrowest dtype that holds every value of `dtype` and that NumPy is fast in."""
    return np.dtype(np.float32) if dtype in HALVES else dtype


def computable(x: Array) -> Array:
    """`x` as a contiguous array of its `compute_dtype`. That may be `x` itself."""
    return widen(x, compute_dtype(x.dtype))


def widen(x: Array, dtype: DTypeLike, *, copy: bool = False) -> Array:
    """`x` as a contiguous array of `dtype`. Without `copy`, that may be `x` itself."""
    if x.dtype == np.float16:
        x, copy = _float16_values().take(x.view(np.uint16), mode="wrap"), False
    return x.astype(dtype, order="C", copy=copy)


@functools.cache
def _float16_values() -> Array:
    """Every float16, by its bits. A look-up is faster than NumPy's conversion."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def is_nonzero(x: Array) -> Array:
    """Where `x` is neither of the two zeros. The result may be `x` itself."""
    if x.dtype == np.bool_:
        return x
    if x.dtype in HALVES:
        x = x.view(np.uint16) & 0x7FFF
    mask: Array = x != 0
    return mask
