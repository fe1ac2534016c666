"""Tensors made from numbers. The `*_like` and `new_*` forms are PyTorch's `empty`, then a fill."""

from __future__ import annotations

import numpy as np

import teletensor as tt
from teletensor._core.dispatch import call
from teletensor.torch import _layouts
from teletensor.torch._layouts import Result
from teletensor.torch._rules import lowers
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import creation


def storable(value: Number, dtype: DType) -> Number:
    """PyTorch lets a negative integer wrap round in an unsigned dtype."""
    if dtype in dtypes.UNSIGNED and isinstance(value, int) and -np.iinfo(dtype).max <= value < 0:
        return value + np.iinfo(dtype).max + 1
    return value


@lowers("scalar_tensor", numbers=("s",))
def filled(value: Number, *, result: Result) -> tt.Tensor:
    dtype = result.dtype
    return tt.full(result.shape, storable(value, dtype), dtype=dtype, device=result.device)


@lowers("full", numbers=("fill_value",))
def full(size: list[int], value: Number, *, result: Result) -> tt.Tensor:
    return filled(value, result=result)


@lowers("zeros", "zero", "_efficientzerotensor")
def zeros(*, result: Result) -> tt.Tensor:
    return filled(0, result=result)


@lowers("ones")
def ones(*, result: Result) -> tt.Tensor:
    return filled(1, result=result)


@lowers("fill.*", numbers=("value",))
def fill(x: tt.Tensor, value: tt.Tensor | Number) -> tt.Tensor:
    return fill_(tt.empty_like(x), value)


@lowers("fill_.*", numbers=("value",))
def fill_(x: tt.Tensor, value: tt.Tensor | Number = 0) -> tt.Tensor:
    """Unlike other writes, this may go to a tensor that has been expanded."""
    once = _layouts.without_repeats(x)
    target = _layouts.permuted(once, _layouts.memory_order(once.shape, once.stride()))
    target.fill_(value if isinstance(value, tt.Tensor) else storable(value, x.dtype))
    return x


lowers("zero_")(fill_)


@lowers("arange")
def arange_to(*, result: Result) -> tt.Tensor:
    return arange(0, None, result=result)


@lowers("arange.start", "arange.start_step")
def arange(start: float, end: float | None, step: float = 1, *, result: Result) -> tt.Tensor:
    if result.dtype in dtypes.INTEGER:
        start, step = int(start), int(step)
    attrs = {"count": result.shape[0], "dtype": result.dtype}
    return call(creation.arange, [start + 0, step + 0], attrs, device=result.device)[0]


@lowers("linspace")
def linspace(start: float, end: float, steps: int, *, result: Result) -> tt.Tensor:
    if result.dtype in dtypes.INTEGER:
        start, end = int(start), int(end)
    return tt.linspace(start, end, steps, dtype=result.dtype, device=result.device)
