"""Comparisons. Operands broadcast, and may be tensors, numbers or arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teletensor._args import public
from teletensor._dispatch import Value, call
from teletensor._ops.operators import in_place, operator
from teletensor_protocol.ops import elementwise as rows

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = ["eq", "ge", "gt", "le", "lt", "maximum", "minimum", "ne"]


@public
def eq(input: Value, other: Value) -> Tensor:
    """`input == other`, as bools."""
    return call(rows.eq, [input, other])[0]


@public
def ne(input: Value, other: Value) -> Tensor:
    """`input != other`, as bools."""
    return call(rows.ne, [input, other])[0]


@public
def lt(input: Value, other: Value) -> Tensor:
    """`input < other`, as bools."""
    return call(rows.lt, [input, other])[0]


@public
def le(input: Value, other: Value) -> Tensor:
    """`input <= other`, as bools."""
    return call(rows.le, [input, other])[0]


@public
def gt(input: Value, other: Value) -> Tensor:
    """`input > other`, as bools."""
    return call(rows.gt, [input, other])[0]


@public
def ge(input: Value, other: Value) -> Tensor:
    """`input >= other`, as bools."""
    return call(rows.ge, [input, other])[0]


@public
def maximum(input: Value, other: Value) -> Tensor:
    """The greater of each pair of elements. NaN wins."""
    return call(rows.maximum, [input, other])[0]


@public
def minimum(input: Value, other: Value) -> Tensor:
    """The lesser of each pair of elements. NaN wins."""
    return call(rows.minimum, [input, other])[0]


class Methods:
    __slots__ = ()

    maximum = maximum
    minimum = minimum

    eq = eq
    eq_ = in_place(rows.eq)
    __eq__ = operator(rows.eq)  # type: ignore[assignment]

    ne = ne
    ne_ = in_place(rows.ne)
    __ne__ = operator(rows.ne)  # type: ignore[assignment]

    lt = lt
    lt_ = in_place(rows.lt)
    __lt__ = operator(rows.lt)

    le = le
    le_ = in_place(rows.le)
    __le__ = operator(rows.le)

    gt = gt
    gt_ = in_place(rows.gt)
    __gt__ = operator(rows.gt)

    ge = ge
    ge_ = in_place(rows.ge)
    __ge__ = operator(rows.ge)
