"""Python numbers, lists and foreign arrays, as NumPy values of a dtype that we have."""

import math
import sys
from typing import Any

import numpy as np

from teletensor._base import dlpack
from teletensor._base.symbolic import Symbol, settled
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType, Number

_PYTHON_DEFAULTS = {dtypes.float64: dtypes.float32, dtypes.complex128: dtypes.complex64}


def as_dtype(dtype: Any) -> DType:
    try:
        return dtypes.BY_NAME[dtypes.NAMES[np.dtype(dtype).newbyteorder("=")]]
    except (KeyError, TypeError):
        if type(dtype).__module__ == "torch" and (name := str(dtype)[6:]) in dtypes.BY_NAME:
            raise TypeError(f"{dtype} is PyTorch's dtype; use tt.{name}") from None
        raise TypeError(
            f"the dtype must be one of {', '.join(dtypes.BY_NAME)}; not {dtype}"
        ) from None


def as_array(data: Any, dtype: DType | None) -> tuple[HostArray, DType]:
    """An array that may share `data`'s memory, and the dtype that its tensor should have."""
    data = settled(data)
    # `np.ma` is imported on first use, and a child that is forked meanwhile would hang in it.
    if isinstance(data, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("a tensor has no mask; pass array.filled(value)")
    if not isinstance(data, np.ndarray) and hasattr(data, "__dlpack__"):
        data = dlpack.as_array(data)
    if isinstance(data, np.ndarray | np.generic) or hasattr(data, "__array__"):
        array = np.asarray(data)
        own = as_dtype(array.dtype)
        return array, own if dtype is None else dtype
    if data is None or isinstance(data, str | bytes):
        raise TypeError(f"cannot make a tensor of {type(data).__name__}")
    array = np.array(data)
    if array.dtype.kind not in "biufcV" and not all(isinstance(x, Number) for x in array.flat):
        raise TypeError("the data must be numbers, or equally long lists of them")
    if dtype is None and _rounds_integers(data, array):
        dtype = dtypes.uint64
    if dtype is None:
        if array.dtype == object:
            raise ValueError("an integer in the data does not fit 64 bits")
        own = as_dtype(array.dtype)
        return array, own if _holds_arrays(data) else _PYTHON_DEFAULTS.get(own, own)
    if dtype in dtypes.INTEGER or array.dtype == object:
        try:  # Straight from Python's numbers, so that no integer passes through a float.
            return np.array(data, dtypes.widen_half(dtype)), dtype
        except OverflowError as error:
            raise ValueError(f"the data does not fit {dtype}: {error}") from None
    return array, dtype


def _rounds_integers(data: Any, array: HostArray) -> bool:
    """NumPy makes floats of a list in which one integer needs uint64 and another is signed."""
    if array.dtype != dtypes.float64 or not (array >= 2**63).any():
        return False
    return all(isinstance(x, int | np.integer) for x in np.array(data, object).flat)


def _holds_arrays(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype")


def convert(array: HostArray, dtype: DType) -> HostArray:
    """As a worker would convert it: quietly, and dropping any imaginary part."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind not in "cb":
        array = array.real
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def as_number(value: Any) -> Number:
    """An array or a tensor of rank 0 will do, though reading a tensor waits."""
    if type(value) is not Symbol and getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, Number):
        raise TypeError(f"expected a number, not {type(value).__name__}")
    return value


def as_scalar(value: Number) -> np.generic:
    """A Python number in the wire dtype that holds it exactly."""
    if type(value) is float:
        return np.float64(value)
    if isinstance(value, Symbol) and (scalar := value.as_scalar()) is not None:
        return scalar
    value = settled(value)
    if isinstance(value, float):
        return np.float64(value)
    if isinstance(value, bool):
        return np.bool_(value)
    if isinstance(value, complex):
        return np.complex128(value)
    if not -(2**63) <= value < 2**64:
        raise ValueError("an integer does not fit 64 bits; pass it as a float")
    return np.int64(value) if value < 2**63 else np.uint64(value)


def as_element(value: Any, dtype: DType) -> Number:
    """A number that is to be stored in `dtype`, if it can be."""
    number = as_number(value)
    if isinstance(number, complex) and dtype in dtypes.INTEGER + dtypes.FLOATING:
        raise TypeError(f"{number} cannot be stored in {dtype}")
    if dtype in dtypes.INTEGER:
        limits = np.iinfo(dtype)
        if not limits.min - 1 < number.real < limits.max + 1:
            raise ValueError(f"{number} does not fit {dtype}")
        return math.trunc(number.real)
    return float(number) if isinstance(number, int) and abs(number) >= 2**63 else number
