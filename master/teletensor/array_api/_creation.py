"""Creation functions.

`_placing` says where an array goes that is made with no `device`.
"""

import math
from typing import Any, Literal

import numpy as np

from teletensor._base import host, sites
from teletensor._base.args import Size, as_int, as_ints, public
from teletensor._core.backing import Placement
from teletensor._core.dispatch import placement
from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor._ops.creation import options_like
from teletensor.array_api._axes import rank_of
from teletensor.array_api._placing import placed
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import check_shape

__all__ = [
    "arange",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]


@public
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`start`, `start + step` and so on, short of `stop`. Steps that lead away give no elements."""
    ends: list[Any] = [
        host.as_number(end) for end in ((0, start) if stop is None else (start, stop))
    ]
    first, last = ends
    if (last < first) if step > 0 else (last > first):
        first = last = type(first + last)(0)  # The type decides the default dtype.
    count = (
        int(min(abs((last - first) / (step or 1)), 2.0**63))
        if math.isfinite(first + last + step)
        else 0
    )
    return placed(lambda at: tt.arange(first, last, step, dtype=dtype, device=at), count, device)


def _unwrap_buffer(obj: Any) -> Any:
    """A buffer has a dtype, which a plain sequence of its elements would lose."""
    if hasattr(obj, "dtype"):
        return obj
    try:
        return np.asarray(memoryview(obj))
    except TypeError:
        return obj


@public
def asarray(
    obj: object,
    /,
    *,
    dtype: DType | None = None,
    device: Placement | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor as it is, unless it must be converted, moved or copied. Other data is uploaded."""
    if isinstance(obj, Tensor):
        if copy is False and dtype is not None and host.as_dtype(dtype) != obj.dtype:
            raise ValueError(f"it cannot be converted to {dtype} without a copy")
        if copy is False and device is not None and not placement(device)._holds(obj._data):
            raise ValueError(f"it cannot be moved to {device} without a copy")
        return obj.to(device=device, dtype=dtype, copy=bool(copy))
    if copy is False:
        raise ValueError("data cannot reach a worker without a copy")
    if isinstance(obj, list | tuple) and obj and all(isinstance(each, Tensor) for each in obj):
        return tt.stack(obj).to(device=device, dtype=dtype)
    if dtype is None and isinstance(obj, float | complex) and sites.is_called_by("xarray"):
        obj = np.asarray(obj)  # It casts only afterwards, when float32 would have lost digits.
    data = _unwrap_buffer(obj)
    return placed(lambda at: tt.tensor(data, dtype, at), getattr(data, "shape", ()), device)


@public
def empty(shape: Size, *, dtype: DType | None = None, device: Placement | None = None) -> Tensor:
    """An array whose values you mean to overwrite."""
    return placed(lambda at: tt.empty(shape, dtype=dtype, device=at), shape, device)


@public
def empty_like(
    x: Tensor, /, *, dtype: DType | None = None, device: Placement | None = None
) -> Tensor:
    """`empty`, with the shape of `x` and by default its dtype and device."""
    return tt.empty_like(x, dtype=dtype, device=device)


@public
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: Placement | None = None,
) -> Tensor:
    """Ones on diagonal `k`, which counts upwards from the main one, and else zeros."""
    rows, columns = shape = as_ints((n_rows, n_rows if n_cols is None else n_cols), "a size")
    dtype = tt.float32 if dtype is None else host.as_dtype(dtype)
    check_shape(shape, dtype)
    first = min(max(as_int(k, "k"), -rows), columns)
    ones_at = arange(first, first + rows, device=device).unsqueeze(1)
    return (ones_at == arange(columns, device=device)).to(dtype)


@public
def from_dlpack(
    x: object, /, *, device: Placement | None = None, copy: bool | None = None
) -> Tensor:
    """Uploads another library's array. A tensor is treated as by `asarray`."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: {type(x).__name__} has no __dlpack__")
    return asarray(x, device=device, copy=copy)


@public
def full(
    shape: Size, fill_value: Number, *, dtype: DType | None = None, device: Placement | None = None
) -> Tensor:
    """An array of one value. By default it is bool, int64, float32 or complex64, to match."""
    if isinstance(fill_value, Tensor):  # Libraries pass these, though the standard does not.
        return asarray(fill_value, dtype=dtype, device=device).expand(shape).clone()
    return placed(lambda at: tt.full(shape, fill_value, dtype=dtype, device=at), shape, device)


@public
def full_like(
    x: Tensor, /, fill_value: Number, *, dtype: DType | None = None, device: Placement | None = None
) -> Tensor:
    """`full`, with the shape of `x` and by default its dtype and device."""
    return full(x._data.layout.shape, fill_value, **options_like(x, dtype, device))


@public
def linspace(
    start: Number,
    stop: Number,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: Placement | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, or without `endpoint` to a step short."""
    if (count := as_int(num, "num")) < 0:
        raise ValueError(f"num cannot be negative, as {count} is")
    steps = count + (not endpoint)
    return placed(
        lambda at: tt.linspace(start, stop, steps, dtype=dtype, device=at), steps, device
    )[:count]


@public
def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Each vector repeated along the others' axes. With "xy" the first two axes swap."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    if any(rank_of(vector) != 1 for vector in arrays):
        raise ValueError("the arrays must be vectors")
    shape = [len(vector) for vector in arrays]
    grids = [
        vector.reshape(len(vector), *[1] * (len(shape) - 1 - axis)).expand(shape)
        for axis, vector in enumerate(arrays)
    ]
    swap = indexing == "xy" and len(shape) > 1
    return tuple((grid.transpose(0, 1) if swap else grid).clone() for grid in grids)


@public
def ones(shape: Size, *, dtype: DType | None = None, device: Placement | None = None) -> Tensor:
    """An array of ones."""
    return placed(lambda at: tt.ones(shape, dtype=dtype, device=at), shape, device)


@public
def ones_like(
    x: Tensor, /, *, dtype: DType | None = None, device: Placement | None = None
) -> Tensor:
    """`ones`, with the shape of `x` and by default its dtype and device."""
    return tt.ones_like(x, dtype=dtype, device=device)


@public
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above diagonal `k`."""
    return tt.tril(x, k)


@public
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below diagonal `k`."""
    return tt.triu(x, k)


@public
def zeros(shape: Size, *, dtype: DType | None = None, device: Placement | None = None) -> Tensor:
    """An array of zeros."""
    return placed(lambda at: tt.zeros(shape, dtype=dtype, device=at), shape, device)


@public
def zeros_like(
    x: Tensor, /, *, dtype: DType | None = None, device: Placement | None = None
) -> Tensor:
    """`zeros`, with the shape of `x` and by default its dtype and device."""
    return tt.zeros_like(x, dtype=dtype, device=device)
