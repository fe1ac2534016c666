"""What the functions that are made of other ops share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, cast

import numpy as np

from teletensor._base import host
from teletensor._base.args import public
from teletensor._core.composite import composite
from teletensor._core.dispatch import Value, deliver
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import full, tensor
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import Spec, elementwise
from teletensor_protocol.ops.rules import common_dtype, require

P = ParamSpec("P")


def delivered(result: Tensor, out: Tensor | None) -> Tensor:
    return deliver([result], out)[0]


def inexact(dtype: DType) -> DType:
    return dtypes.promote_number(dtype, dtypes.Kind.FLOATING)


def wide(x: Tensor) -> Tensor:
    """In float32, unless it is in a wider floating-point or complex type."""
    return x.to(dtypes.widen_half(inexact(x._data.layout.dtype)))


def promoted(*values: Value, takes: tuple[DType, ...] = dtypes.ALL) -> list[Tensor]:
    """Operands of any kind, as tensors of the dtype that they have in common."""
    device = next((x.device for x in values if isinstance(x, Tensor)), None)
    given = [
        x
        if isinstance(x, Tensor)
        else host.as_number(x)
        if isinstance(x, Number | np.generic)
        else tensor(x, device=device)
        for x in values
    ]
    dtype = common_dtype(
        [
            Spec.of(x._data.layout if isinstance(x, Tensor) else host.as_scalar(x).dtype)
            for x in given
        ]
    )
    require(dtype, takes)
    return [
        x.to(dtype) if isinstance(x, Tensor) else full((), x, dtype=dtype, device=device)
        for x in given
    ]


def widened(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Makes a `composite` that works in float32 or wider, and rounds once.

    The tensors that are given by position are widened, and decide the dtype of the result.
    """

    @functools.wraps(function)
    def run(*args: object, **kwargs: object) -> Tensor:
        kinds = [x.dtype for x in args if isinstance(x, Tensor)]
        if not kinds:
            raise TypeError(f"expected a Tensor, not {type(args[0]).__name__}; see tt.tensor()")
        dtype = inexact(functools.reduce(dtypes.promote, kinds))
        given = [x.to(dtypes.widen_half(dtype)) if isinstance(x, Tensor) else x for x in args]
        return function(*given, **kwargs).to(dtype)  # type: ignore[arg-type]

    return cast(Callable[P, Tensor], composite(run))


def overwrite(target: Tensor, result: Tensor, dtype: dtypes.DType | None = None) -> Tensor:
    """Ends an in-place form. `copy_` alone would broadcast, and would convert to any dtype.

    `dtype` is the one that the result counts as, if it was computed in a wider one.
    """
    slot = Spec(target.shape, target.dtype).layout()
    elementwise.add.check_target(
        [Spec(result.shape, result.dtype if dtype is None else dtype)], slot
    )
    return target.copy_(result)


def in_place_form(
    function: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The method `f_` of a function `f` whose rows cannot write in place."""

    @functools.wraps(function)
    def method(self: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        return overwrite(self, function(self, *args, **kwargs))

    method.__name__, method.__doc__ = f"{function.__name__}_", f"`{function.__name__}`, in place."
    return public(method)
