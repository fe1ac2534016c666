"""Comparing and choosing. Operands broadcast, and may be tensors, numbers or arrays."""

from __future__ import annotations

from typing import Any, overload

from teletensor._base import host
from teletensor._base.args import as_bool, as_float, public
from teletensor._core.dispatch import Value
from teletensor._core.tensor import Tensor
from teletensor._ops.memory import as_source
from teletensor._ops.operators import compute, in_place, operator, update
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import elementwise as rows

__all__ = [
    "allclose",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clip",
    "eq",
    "equal",
    "ge",
    "gt",
    "isclose",
    "le",
    "logical_and",
    "logical_or",
    "logical_xor",
    "lt",
    "masked_fill",
    "maximum",
    "minimum",
    "ne",
    "where",
]


@public
def eq(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input == other`, as bools."""
    return compute(rows.eq, input, other, out=out)


@public
def ne(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input != other`, as bools."""
    return compute(rows.ne, input, other, out=out)


@public
def lt(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input < other`, as bools."""
    return compute(rows.lt, input, other, out=out)


@public
def le(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input <= other`, as bools."""
    return compute(rows.le, input, other, out=out)


@public
def gt(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input > other`, as bools."""
    return compute(rows.gt, input, other, out=out)


@public
def ge(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """`input >= other`, as bools."""
    return compute(rows.ge, input, other, out=out)


@public
def logical_and(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """True where neither element is zero."""
    return compute(rows.logical_and, input, other, out=out)


@public
def logical_or(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """True where either element is not zero."""
    return compute(rows.logical_or, input, other, out=out)


@public
def logical_xor(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """True where exactly one element is zero."""
    return compute(rows.logical_xor, input, other, out=out)


@public
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all elements are equal. NaN equals nothing. It waits."""
    return input._data.layout.shape == other._data.layout.shape and bool(eq(input, other).all())


@public
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """`abs(input - other) <= atol + rtol * abs(other)`. An infinity is close only to itself."""
    rtol, atol = as_float(rtol, "rtol"), as_float(atol, "atol")
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    dtype = dtypes.promote(input._data.layout.dtype, other._data.layout.dtype)
    close = eq(input, other)
    if as_bool(equal_nan, "equal_nan"):
        close |= input.isnan() & other.isnan()
    if rtol or atol:
        other = other.to(dtypes.float64 if dtype in dtypes.EXACT else dtypes.widen_half(dtype))
        error = (input - other).abs()
        close |= error.isfinite() & (error <= other.abs().mul_(rtol).add_(atol))
    return close


@public
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. It waits for the answer."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@public
def maximum(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The greater of each pair of elements. NaN wins."""
    return compute(rows.maximum, input, other, out=out)


@public
def minimum(input: Value, other: Value, *, out: Tensor | None = None) -> Tensor:
    """The lesser of each pair of elements. NaN wins."""
    return compute(rows.minimum, input, other, out=out)


def _clamping(min: Value | None, max: Value | None) -> tuple[Op, tuple[Value, ...]]:
    """The row that applies these bounds, and its operands after the first."""
    if min is not None:
        return (rows.maximum, (min,)) if max is None else (rows.clamp, (min, max))
    if max is None:
        raise ValueError("at least one of min and max must be given")
    return rows.minimum, (max,)


@public
def clamp(
    input: Tensor, min: Value | None = None, max: Value | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`minimum(maximum(input, min), max)`. Either bound may be left out."""
    op, bounds = _clamping(min, max)
    return compute(op, input, *bounds, out=out)


@public
def clamp_min(input: Tensor, min: Value, *, out: Tensor | None = None) -> Tensor:
    """`clamp` with only a lower bound."""
    return compute(rows.maximum, input, min, out=out)


@public
def clamp_max(input: Tensor, max: Value, *, out: Tensor | None = None) -> Tensor:
    """`clamp` with only an upper bound."""
    return compute(rows.minimum, input, max, out=out)


clip = clamp


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Value, input: Value, other: Value, *, out: Tensor | None = None) -> Tensor: ...
@public
def where(
    condition: Any,
    input: Value | None = None,
    other: Value | None = None,
    *,
    out: Tensor | None = None,
) -> Any:
    """`input` where the bool `condition` holds, else `other`.

    Given only a condition, it is `nonzero(condition, as_tuple=True)`.
    """
    if input is None and other is None and out is None:
        return Tensor.nonzero(condition, as_tuple=True)
    if input is None or other is None:
        raise TypeError("give both input and other, or neither")
    for number, tensor in (input, other), (other, input):
        if isinstance(number, int) and isinstance(tensor, Tensor):
            host.as_element(number, tensor.dtype)
    return compute(rows.where, condition, input, other, out=out)


@public
def masked_fill(input: Tensor, mask: Value, value: Number | Tensor) -> Tensor:
    """A copy with `value`, converted to its dtype, wherever the bool `mask` is true."""
    return compute(rows.masked_fill, input, mask, as_source(value, input))


class Methods:
    __slots__ = ()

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

    logical_and = logical_and
    logical_and_ = in_place(rows.logical_and)
    logical_or = logical_or
    logical_or_ = in_place(rows.logical_or)
    logical_xor = logical_xor
    logical_xor_ = in_place(rows.logical_xor)

    equal = equal
    isclose = isclose
    allclose = allclose
    maximum = maximum
    minimum = minimum
    clamp = clip = clamp
    clamp_min = clamp_min
    clamp_max = clamp_max
    masked_fill = masked_fill

    @public
    def clamp_(self: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
        """`clamp`, in place."""
        op, bounds = _clamping(min, max)
        return update(op, self, *bounds)

    clip_ = clamp_

    def clamp_min_(self: Tensor, min: Value) -> Tensor:
        """`clamp_min`, in place."""
        return self.clamp_(min=min)

    def clamp_max_(self: Tensor, max: Value) -> Tensor:
        """`clamp_max`, in place."""
        return self.clamp_(max=max)

    @public
    def masked_fill_(self: Tensor, mask: Value, value: Number | Tensor) -> Tensor:
        """`masked_fill`, in place."""
        return update(rows.masked_fill, self, mask, as_source(value, self))

    @public
    def __contains__(self: Tensor, element: Value) -> bool:
        return bool(eq(self, element).any())

    def where(self: Tensor, condition: Value, other: Value) -> Tensor:
        """This tensor where the bool `condition` holds, else `other`."""
        return where(condition, self, other)
