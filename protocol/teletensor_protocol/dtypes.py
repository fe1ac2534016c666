"""The element types, and the one promotion table that every op uses."""

import enum
import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGER = SIGNED + UNSIGNED
HALF = (float16, bfloat16)
FLOATING = (*HALF, float32, float64)
COMPLEX = (complex64, complex128)
INEXACT = FLOATING + COMPLEX
EXACT = (bool_, *INTEGER)
REAL = EXACT + FLOATING
NUMERIC = INTEGER + INEXACT
ALL = REAL + COMPLEX

BY_NAME = {dtype.name: dtype for dtype in ALL}
NAMES = {dtype: dtype.name for dtype in ALL}  # `dtype.name` itself takes microseconds.


class Kind(enum.IntEnum):
    """A value can be stored as any later kind without changing its nature."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3


KINDS = {
    dtype: kind
    for kind, group in zip(Kind, [(bool_,), INTEGER, FLOATING, COMPLEX], strict=True)
    for dtype in group
}


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """The Array API standard's result where it defines one, else PyTorch's."""
    low, high = sorted((a, b), key=KINDS.__getitem__)
    if low == high or (low in EXACT and KINDS[low] < KINDS[high]):
        return high
    if high in INEXACT:
        return np.promote_types(widen_half(low), widen_half(high))
    result = np.promote_types(low, high)
    if result not in INTEGER:
        raise TypeError(f"no dtype holds both {a} and {b}; convert one of them with .to()")
    return result


def promote_number(dtype: DType, kind: Kind) -> DType:
    """The result for a tensor and a Python number, which counts only if it is of a later kind."""
    if kind <= KINDS[dtype]:
        return dtype
    return promote(dtype, (bool_, int64, float32, complex64)[kind])


def widen_half(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if dtype in HALF else dtype


def real_part(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)
