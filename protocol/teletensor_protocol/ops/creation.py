"""Ops that make a tensor from nothing but numbers."""

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape, check_shape
from teletensor_protocol.ops.rules import require
from teletensor_protocol.ops.table import Family, Spec, row


def _new(shape: Shape, dtype: DType) -> Spec:
    check_shape(shape, dtype)
    return Spec(shape, dtype)


def _require_scalars(*specs: Spec) -> None:
    if not all(spec.scalar for spec in specs):
        raise TypeError("the operands must be numbers, not tensors")


@row(Family.CREATION)
def zeros(*, shape: Shape, dtype: DType) -> Spec:
    return _new(shape, dtype)


@row(Family.CREATION, scalars=range(2))
def arange(start: Spec, step: Spec, *, count: int, dtype: DType) -> Spec:
    _require_scalars(start, step)
    for each in (start.dtype, step.dtype, dtype):
        require(each, dtypes.INTEGER + dtypes.FLOATING)
    return _new((count,), dtype)


@row(Family.CREATION, scalars=range(2))
def linspace(start: Spec, end: Spec, *, count: int, dtype: DType) -> Spec:
    _require_scalars(start, end)
    require(dtype, dtypes.NUMERIC)
    return _new((count,), dtype)


def _random(seed: Spec, shape: Shape, dtype: DType) -> Spec:
    _require_scalars(seed)
    require(seed.dtype, dtypes.INTEGER, "the seed")
    require(dtype, dtypes.INEXACT)
    return _new(shape, dtype)


@row(Family.CREATION, scalars=range(1))
def rand(seed: Spec, *, shape: Shape, dtype: DType) -> Spec:
    return _random(seed, shape, dtype)


@row(Family.CREATION, scalars=range(1))
def randn(seed: Spec, *, shape: Shape, dtype: DType) -> Spec:
    return _random(seed, shape, dtype)
