"""Builds the functions, operators and in-place methods of an elementwise row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor._base import host
from teletensor._base.args import public
from teletensor._core.dense import Dense
from teletensor._core.dispatch import Value, call, deliver
from teletensor._core.tensor import Tensor
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Op, Spec

Unary: TypeAlias = "Callable[[Tensor], Tensor]"
Binary: TypeAlias = "Callable[[Tensor, Value], Tensor]"

_OPERANDS = (int, float, complex, np.generic, np.ndarray, list, tuple)
_CACHED_FITS = 1024


def compute(op: Op, *operands: Value, out: Tensor | None = None) -> Tensor:
    if out is not None and _suits(out, op, operands):
        call(op, operands, target=out)
        return out
    return deliver(call(op, operands), out)[0]


def _suits(out: object, op: Op, operands: Sequence[Value]) -> bool:
    """Whether the op can write straight into `out`, which then needs no resizing or converting."""
    if not op.in_place or not isinstance(out, Tensor) or type(target := out._data) is not Dense:
        return False
    kinds: list[Layout | DType] = []
    for x in operands:
        if isinstance(x, Number):
            kinds.append(host.as_scalar(x).dtype)
        elif isinstance(x, Tensor) and type(x._data) is Dense and x.device == out.device:
            kinds.append(x._data.layout)
        else:
            return False
    return _fits(op, target.layout, *kinds)


@functools.lru_cache(_CACHED_FITS)
def _fits(op: Op, target: Layout, *kinds: Layout | DType) -> bool:
    (result,) = op.infer([Spec.of(kind) for kind in kinds], {})
    return result == Spec.of(target) and not target.overlaps_itself()


def update(op: Op, target: Tensor, *operands: Value) -> Tensor:
    """Runs `op` in place, with `target` as its first operand."""
    call(op, (target, *operands), target=target)
    return target


def _named(
    function: Callable[..., object], name: str, doc: str | None = None
) -> Callable[..., Any]:
    function.__name__, function.__qualname__, function.__doc__ = name, f"Tensor.{name}", doc
    return public(function)


def unary_in_place(op: Op) -> Unary:
    def method(self: Tensor) -> Tensor:
        call(op, (self,), target=self)
        return self

    return _named(method, f"{op.name}_", f"`{op.name}`, in place.")


def in_place(op: Op) -> Binary:
    def method(self: Tensor, other: Value) -> Tensor:
        call(op, (self, other), target=self)
        return self

    return _named(method, f"{op.name}_", f"`{op.name}`, in place.")


def operator(op: Op, *, reflected: bool = False) -> Binary:
    def method(self: Tensor, other: Value) -> Any:
        if not isinstance(other, (Tensor, _OPERANDS)):
            return NotImplemented
        return call(op, (other, self) if reflected else (self, other))[0]

    return _named(method, op.name)
