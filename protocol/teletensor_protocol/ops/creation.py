"""Ops that make a tensor from nothing but numbers."""

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import new, require, require_numbers
from teletensor_protocol.ops.table import Family, Spec, row


@row(Family.CREATION)
def zeros(*, shape: Shape, dtype: DType) -> Spec:
    return new(shape, dtype)


@row(Family.CREATION, scalars=range(2))
def arange(start: Spec, step: Spec, *, count: int, dtype: DType) -> Spec:
    require_numbers(start, step)
    for each in (start.dtype, step.dtype, dtype):
        require(each, dtypes.INTEGER + dtypes.FLOATING)
    return new((count,), dtype)


@row(Family.CREATION, scalars=range(2))
def linspace(start: Spec, end: Spec, *, count: int, dtype: DType) -> Spec:
    require_numbers(start, end)
    require(dtype, dtypes.NUMERIC)
    return new((count,), dtype)
