"""Making tensors. `device` defaults to the default cluster's first."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from teletensor._base import host
from teletensor._base.args import Size, as_float, as_int, as_ints, public
from teletensor._base.symbolic import is_open_float
from teletensor._core.backing import Placement
from teletensor._core.dispatch import call, placement, wrap
from teletensor._core.tensor import Tensor
from teletensor._ops import sliced, sparse
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout, check_shape
from teletensor_protocol.ops import Attrs, creation, elementwise
from teletensor_protocol.ops.rules import require

__all__ = [
    "arange",
    "empty",
    "empty_like",
    "empty_strided",
    "eye",
    "full",
    "full_like",
    "linspace",
    "logspace",
    "ones",
    "ones_like",
    "tensor",
    "zeros",
    "zeros_like",
]


def new(size: Any, dtype: DTypeLike | None, default: DType = dtypes.float32) -> Attrs:
    """The attributes that describe a new tensor."""
    chosen = default if dtype is None else host.as_dtype(dtype)
    return {"shape": as_ints(size, "a size"), "dtype": chosen}


def options_like(input: Tensor, dtype: DTypeLike | None, device: Placement | None) -> Attrs:
    """`dtype=` and `device=` for a new tensor, each taken from `input` unless given."""
    data = input._data
    return {
        "dtype": data.layout.dtype if dtype is None else dtype,
        "device": data.device if device is None else device,
    }


def _default_dtype(*numbers: Number) -> DType:
    kind = max(dtypes.KINDS[host.as_scalar(number).dtype] for number in numbers)
    return dtypes.promote_number(dtypes.bool_, kind)


@public
def tensor(data: Any, dtype: DTypeLike | None = None, device: Placement | None = None) -> Tensor:
    """Copies an array, nested lists, a number or a CPU DLPack object to a worker.

    Arrays keep their dtype, and Python floats become float32. On return `data` may be changed.
    A SciPy sparse array or matrix gives a sparse tensor. Anything with a shape, a dtype and
    slicing, such as an h5py dataset, is streamed.
    """
    wanted = None if dtype is None else host.as_dtype(dtype)
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=wanted, copy=True)
    if is_open_float(data) and (wanted is None or wanted in dtypes.FLOATING):  # So it may change.
        own = dtypes.float64 if isinstance(data, np.float64) else dtypes.float32
        return full((), data, dtype=own if wanted is None else wanted, device=device)
    if hasattr(data, "tocoo"):
        return sparse.from_scipy(data, wanted, device)
    if sliced.is_worth_slicing(data):
        return sliced.upload(data, wanted, device)
    array, wanted = host.as_array(data, wanted)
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
        dtype = _default_dtype(host.as_number(fill_value))
    attrs = new(size, dtype)
    value = host.as_element(fill_value, attrs["dtype"])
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
    first, stop, by = numbers = [host.as_number(number) + 0 for number in numbers]
    if not all(map(math.isfinite, numbers)) or by == 0:
        raise ValueError(f"cannot count from {first} to {stop} in steps of {by}")
    if (stop - first) * by < 0:
        raise ValueError(f"steps of {by} lead away from {stop}")
    exact = all(isinstance(number, int) for number in numbers)
    count = -((first - stop) // by) if exact else math.ceil((stop - first) / by)
    chosen = _default_dtype(*numbers) if dtype is None else host.as_dtype(dtype)
    for value in [first, first + (count - 1) * by] if count else []:
        host.as_element(value, chosen)
    if chosen in dtypes.FLOATING:
        first, by = float(first), float(by)
    return call(creation.arange, [first, by], {"count": count, "dtype": chosen}, device=device)[0]


@public
def linspace(
    start: Number,
    end: Number,
    steps: int,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    ends = [host.as_number(start), host.as_number(end)]
    chosen = _default_dtype(0.0, *ends) if dtype is None else host.as_dtype(dtype)
    attrs = {"count": as_int(steps, "steps"), "dtype": chosen}
    ends = [host.as_element(each, chosen) for each in ends]
    return call(creation.linspace, ends, attrs, device=device)[0]


@public
def logspace(
    start: Number,
    end: Number,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`base` to the power of `linspace(start, end, steps)`."""
    natural = _default_dtype(0.0, host.as_number(start), host.as_number(end))
    chosen = natural if dtype is None else host.as_dtype(dtype)
    require(chosen, dtypes.COMPLEX if natural in dtypes.COMPLEX else dtypes.NUMERIC)
    wide = dtypes.promote(natural, dtypes.float64)
    exponents = linspace(start, end, steps, dtype=wide, device=device)
    return (as_float(base, "base") ** exponents).to(chosen)


@public
def eye(
    n: int, m: int | None = None, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """A matrix of `n` rows and `m` or `n` columns, with ones on its diagonal and else zeros."""
    attrs = new((n, n if m is None else m), dtype)
    check_shape(**attrs)
    rows, columns = (arange(size, device=device) for size in attrs["shape"])
    return rows.unsqueeze(1).eq(columns).to(attrs["dtype"])


@public
def empty_strided(
    size: Size, stride: Size, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """Like `empty`, with the strides given, in a storage just large enough for them."""
    attrs, strides = new(size, dtype), as_ints(stride, "a stride")
    nbytes = Layout(attrs["dtype"], 0, attrs["shape"], strides).check()
    storage = empty(nbytes // attrs["dtype"].itemsize, dtype=dtype, device=device)
    return storage.as_strided(attrs["shape"], strides)


@public
def empty_like(
    input: Tensor, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """`empty`, with the shape of `input` and by default its dtype and device."""
    return zeros_like(input, dtype=dtype, device=device)


@public
def zeros_like(
    input: Tensor, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """`zeros`, with the shape of `input` and by default its dtype and device."""
    if input._data.is_sparse:
        return sparse.without_entries(input).to(device=device, dtype=dtype)
    return zeros(input._data.layout.shape, **options_like(input, dtype, device))


@public
def ones_like(
    input: Tensor, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """`ones`, with the shape of `input` and by default its dtype and device."""
    return ones(input._data.layout.shape, **options_like(input, dtype, device))


@public
def full_like(
    input: Tensor,
    fill_value: Number,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """`full`, with the shape of `input` and by default its dtype and device."""
    return full(input._data.layout.shape, fill_value, **options_like(input, dtype, device))


class Methods:
    __slots__ = ()

    @public
    def new_empty(
        self: Tensor, *size: Size, dtype: DTypeLike | None = None, device: Placement | None = None
    ) -> Tensor:
        """`tt.empty`, by default with this tensor's dtype and device."""
        return empty(*size, **options_like(self, dtype, device))

    @public
    def new_zeros(
        self: Tensor, *size: Size, dtype: DTypeLike | None = None, device: Placement | None = None
    ) -> Tensor:
        """`tt.zeros`, by default with this tensor's dtype and device."""
        return zeros(*size, **options_like(self, dtype, device))

    @public
    def new_ones(
        self: Tensor, *size: Size, dtype: DTypeLike | None = None, device: Placement | None = None
    ) -> Tensor:
        """`tt.ones`, by default with this tensor's dtype and device."""
        return ones(*size, **options_like(self, dtype, device))

    def new_full(
        self: Tensor,
        size: Size,
        fill_value: Number,
        *,
        dtype: DTypeLike | None = None,
        device: Placement | None = None,
    ) -> Tensor:
        """`tt.full`, by default with this tensor's dtype and device."""
        return full(size, fill_value, **options_like(self, dtype, device))

    def new_tensor(
        self: Tensor, data: Any, *, dtype: DTypeLike | None = None, device: Placement | None = None
    ) -> Tensor:
        """`tt.tensor`, by default with this tensor's dtype and device."""
        return tensor(data, **options_like(self, dtype, device))
