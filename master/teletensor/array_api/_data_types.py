"""Data type functions. They know float16 and bfloat16 too, which the standard does not name."""

from dataclasses import dataclass
from typing import TypeAlias, cast

import ml_dtypes
import numpy as np

from teletensor._base import host, sites
from teletensor._base.args import public
from teletensor._core.backing import Placement
from teletensor._core.tensor import Tensor
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import Spec
from teletensor_protocol.ops.rules import common_dtype, require

__all__ = ["astype", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

Kinds: TypeAlias = DType | str | tuple[DType | str, ...]

_KINDS: dict[str, tuple[DType, ...]] = {
    "bool": (dtypes.bool_,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGER,
    "real floating": dtypes.FLOATING,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMERIC,
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Tensor | DType) -> DType:
    return value.dtype if isinstance(value, Tensor) else host.as_dtype(value)


@public
def astype(
    x: Tensor, dtype: DType, /, *, copy: bool = True, device: Placement | None = None
) -> Tensor:
    """Converts and perhaps moves. Without `copy`, it returns `x` if there is nothing to do."""
    if isinstance(x, np.ndarray):  # xarray converts its NumPy operands here too.
        return cast(Tensor, x.astype(dtype, copy=copy))
    return Tensor.to(x, dtype=host.as_dtype(dtype), device=device, copy=copy)


@public
def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether promotion with `to` gives `to`."""
    source, target = _dtype_of(from_), host.as_dtype(to)
    try:
        return dtypes.promote(source, target) == target
    except TypeError:
        return False


@public
def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of each part of a complex one."""
    dtype = dtypes.real_part(_dtype_of(type))
    require(dtype, dtypes.INEXACT)
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    eps, high, low, tiny = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, high, low, tiny, dtype)


@public
def iinfo(type: DType | Tensor, /) -> IntInfo:
    """The limits of an integer dtype."""
    require(dtype := _dtype_of(type), dtypes.INTEGER)
    info = np.iinfo(dtype)
    return IntInfo(info.bits, info.max, info.min, dtype)


@public
def isdtype(dtype: DType, kind: Kinds) -> bool:
    """Whether `dtype` is the dtype or of the kind given, or any of several."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return np.dtype(dtype) == host.as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"a kind must be a dtype or one of {', '.join(_KINDS)}; not {kind!r}")
    return np.dtype(dtype) in _KINDS[kind]


@public
def result_type(*arrays_and_dtypes: Tensor | DType | Number) -> DType:
    """The dtype that these promote to. A Python number counts only if it is of a later kind."""
    specs = [
        Spec.of(host.as_scalar(each).dtype)
        if isinstance(each, Number)
        else Spec((), _dtype_of(each))
        for each in arrays_and_dtypes
    ]
    # A NumPy scalar that decides the kind also decides the width.
    kind = max((dtypes.KINDS[spec.dtype] for spec in specs if not spec.scalar), default=-1)
    given: tuple[object, ...] = arrays_and_dtypes
    typed = [each.dtype for each in given if isinstance(each, np.generic)]
    if float in map(type, given) and sites.is_called_by("xarray"):
        typed.append(dtypes.float64)  # It casts integers to this, and counts on NumPy's answer.
    specs += [Spec((), dtype) for dtype in typed if dtypes.KINDS[dtype] > kind]
    if all(spec.scalar for spec in specs):
        raise ValueError("at least one argument must be an array or a dtype")
    return common_dtype(specs)
