"""Making tensors. `device` defaults to the default cluster's first."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from teletensor import _host, _tensor
from teletensor._args import Size, as_ints, public
from teletensor._backing import Placement
from teletensor._dispatch import call, placement, wrap
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import Attrs, creation, elementwise

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = ["arange", "empty", "full", "ones", "tensor", "zeros"]


def new(size: Any, dtype: DTypeLike | None, default: DType = dtypes.float32) -> Attrs:
    """The attributes that describe a new tensor."""
    chosen = default if dtype is None else _host.as_dtype(dtype)
    return {"shape": as_ints(size, "a size"), "dtype": chosen}


def _default_dtype(*numbers: Number) -> DType:
    kind = max(dtypes.KINDS[_host.as_scalar(number).dtype] for number in numbers)
    return dtypes.promote_number(dtypes.bool_, kind)


@public
def tensor(data: Any, dtype: DTypeLike | None = None, device: Placement | None = None) -> Tensor:
    """Copies an array, nested lists, a number or a CPU DLPack object to a worker.

    Arrays keep their dtype, and Python floats become float32. On return `data` may be changed.
    """
    wanted = None if dtype is None else _host.as_dtype(dtype)
    if isinstance(data, _tensor.Tensor):
        return data.to(device=device, dtype=wanted, copy=True)
    array, wanted = _host.as_array(data, wanted)
    return wrap(placement(device)._upload(array, wanted))


@public
def zeros(*size: Size, dtype: DTypeLike | None = None, device: Placement | None = None) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return call(creation.zeros, [], new(size, dtype), device=device)[0]


@public
def empty(*size: Size, dtype: DTypeLike | None = None, device: Placement | None = None) -> Tensor:
    """A tensor whose values you mean to overwrite. It never shows what was in memory before."""
    return zeros(*size, dtype=dtype, device=device)


@public
def ones(*size: Size, dtype: DTypeLike | None = None, device: Placement | None = None) -> Tensor:
    """A tensor of ones, float32 by default."""
    return call(elementwise.copy, [1], new(size, dtype), device=device)[0]


@public
def full(
    size: Size,
    fill_value: Number,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """A tensor of one value. By default it is bool, int64, float32 or complex64, to match."""
    if dtype is None:
        dtype = _default_dtype(_host.as_number(fill_value))
    attrs = new(size, dtype)
    value = _host.as_element(fill_value, attrs["dtype"])
    return call(elementwise.copy, [value], attrs, device=device)[0]


@public
def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`start`, `start + step` and so on, short of `end`. With one argument, from 0 to that."""
    numbers: list[Any] = [0, start, step] if end is None else [start, end, step]
    first, stop, by = numbers = [_host.as_number(number) + 0 for number in numbers]
    if not all(map(math.isfinite, numbers)) or by == 0:
        raise ValueError(f"cannot count from {first} to {stop} in steps of {by}")
    if (stop - first) * by < 0:
        raise ValueError(f"steps of {by} lead away from {stop}")
    exact = all(isinstance(number, int) for number in numbers)
    count = -((first - stop) // by) if exact else math.ceil((stop - first) / by)
    chosen = _default_dtype(*numbers) if dtype is None else _host.as_dtype(dtype)
    for value in [first, first + (count - 1) * by] if count else []:
        _host.as_element(value, chosen)
    if chosen in dtypes.FLOATING:
        first, by = float(first), float(by)
    return call(creation.arange, [first, by], {"count": count, "dtype": chosen}, device=device)[0]
