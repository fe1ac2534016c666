"""What dtypes can hold, and how they combine."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from teletensor._base import host
from teletensor._base.args import public
from teletensor._core.tensor import Tensor
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import Spec
from teletensor_protocol.ops.rules import common_dtype, require

__all__ = ["can_cast", "finfo", "get_default_dtype", "iinfo", "promote_types", "result_type"]


class FloatLimits(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float
    resolution: float
    dtype: DType


class IntegerLimits(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


@public
def finfo(type: DTypeLike = dtypes.float32) -> FloatLimits:
    """The limits of a floating-point dtype, or of each part of a complex one."""
    dtype = dtypes.real_part(host.as_dtype(type))
    require(dtype, dtypes.INEXACT)
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    eps, high, tiny = map(float, (info.eps, info.max, info.smallest_normal))
    return FloatLimits(info.bits, eps, high, -high, tiny, tiny, 10.0 ** -int(info.precision), dtype)


@public
def iinfo(type: DTypeLike) -> IntegerLimits:
    """The limits of an integer dtype."""
    require(dtype := host.as_dtype(type), dtypes.INTEGER)
    info = np.iinfo(dtype)
    return IntegerLimits(info.bits, info.max, info.min, dtype)


@public
def promote_types(type1: DTypeLike, type2: DTypeLike) -> DType:
    """The dtype in which tensors of these two are added."""
    return dtypes.promote(host.as_dtype(type1), host.as_dtype(type2))


@public
def result_type(tensor1: Tensor | Number, tensor2: Tensor | Number) -> DType:
    """The dtype of `tensor1 + tensor2`."""
    return common_dtype(
        [
            Spec.of(
                x._data.layout if isinstance(x, Tensor) else host.as_scalar(host.as_number(x)).dtype
            )
            for x in (tensor1, tensor2)
        ]
    )


@public
def can_cast(from_: DTypeLike, to: DTypeLike) -> bool:
    """Whether an in-place op may store a result of the first dtype in a tensor of the second."""
    return dtypes.KINDS[host.as_dtype(from_)] <= dtypes.KINDS[host.as_dtype(to)]


@public
def get_default_dtype() -> DType:
    """float32, always."""
    return dtypes.float32
