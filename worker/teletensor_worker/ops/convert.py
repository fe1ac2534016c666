"""Conversions between dtypes that mean the same on both backends."""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_worker.backends.base import Array, Backend


def store(backend: Backend, out: Array, source: Array) -> None:
    """Broadcasts and converts `source` into `out`."""
    if source.dtype.kind == "c" and out.dtype.kind != "c":
        source = source != 0 if out.dtype == dtypes.bool_ else source.real
    backend.copy(out, source)


def number_as(value: Number, dtype: DType) -> np.generic:
    """A NumPy scalar. An integer that does not fit wraps round, as it would in arithmetic."""
    try:
        element: np.generic = dtype.type(value)
    except (OverflowError, TypeError, ValueError):
        element = np.array([value if dtype in dtypes.COMPLEX else value.real]).astype(dtype)[0]
    return element


def scalar_array(backend: Backend, element: np.generic) -> Array:
    """An array of rank 0 with the same bits. CuPy's `asarray` and `fill` turn -0.0 into 0.0."""
    array = backend.xp.empty((), element.dtype)
    backend.upload(array, np.asarray(element))
    return array


def array_as(backend: Backend, value: Array | Number, dtype: DType) -> Array:
    """An array of `dtype`, which may be `value` itself. A number becomes one of rank 0."""
    if isinstance(value, Number):
        return scalar_array(backend, number_as(value, dtype))
    if value.dtype == dtype:
        return value
    converted = backend.xp.empty(value.shape, dtype)
    store(backend, converted, value)
    return converted
