"""Builds the functions, operators and in-place methods of an elementwise row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from teletensor._base.args import public
from teletensor._core.dispatch import Value, call, deliver
from teletensor._core.tensor import Tensor
from teletensor_protocol.ops import Op

Unary: TypeAlias = "Callable[[Tensor], Tensor]"
Binary: TypeAlias = "Callable[[Tensor, Value], Tensor]"

_OPERANDS = (int, float, complex, np.generic, np.ndarray, list, tuple)


def compute(op: Op, *operands: Value, out: Tensor | None = None) -> Tensor:
    return deliver(call(op, operands), out)[0]


def update(op: Op, target: Tensor, *operands: Value) -> Tensor:
    """Runs `op` in place, with `target` as its first operand."""
    call(op, (target, *operands), target=target)
    return target


def _named(function: Callable[..., Any], name: str, doc: str | None = None) -> Callable[..., Any]:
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
