"""Elementwise rows that no ufunc computes, or that NumPy's and CuPy's compute differently.

A formula takes the array module and arrays of one dtype, which broadcast, and returns the result.
It is written once: a CPU runs it on NumPy's arrays, and a GPU's kernel is generated from a run on
symbols. So it may use operators, ufuncs, `xp.where`, `astype` and `view`, but not branch on data.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

import numpy as np

from teletensor_protocol.dtypes import ALL, EXACT, FLOATING, INTEGER, REAL, SIGNED, DType
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import elementwise as rows
from teletensor_protocol.ops.elementwise import Ufunc
from teletensor_worker.backends import symbols
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.namespace import Namespace

Formula: TypeAlias = (
    Callable[[Namespace, Array], Array]
    | Callable[[Namespace, Array, Array], Array]
    | Callable[[Namespace, Array, Array, Array], Array]
    | Callable[[Namespace, Array, Array, Array, Array], Array]
)
Binary: TypeAlias = Callable[[Array, Array], Array]
F = TypeVar("F", bound=Formula)

FORMULAS: dict[tuple[Op, DType], Formula] = {}


def formula(*ops: Op, of: tuple[DType, ...] = ALL, cuda: str = "") -> Callable[[F], F]:
    """Registers a formula for operands whose common dtype is one of those given.

    `cuda` names a function of CUDA's math library, which generated kernels then call instead.
    """

    def register(function: F) -> F:
        def either(xp: Namespace, *operands: Array) -> Array:
            if isinstance(operands[0], symbols.Symbol):
                return symbols.call(cuda, operands[0].dtype, *operands)
            return function(xp, *operands)

        chosen = cast(F, either) if cuda else function
        FORMULAS.update({(op, dtype): chosen for op in ops for dtype in of})
        return chosen

    return register


def apply(xp: Namespace, op: Op, *operands: Array) -> Array:
    """Computes a row by its formula, or else by the ufunc that it names."""
    assert isinstance(op.rule, Ufunc)
    if found := FORMULAS.get((op, operands[0].dtype)):
        return found(xp, *operands)
    return getattr(xp, op.rule.function)(*operands)


@formula(rows.ceil, rows.floor, rows.trunc, rows.round_, of=EXACT)
def already_whole(xp: Namespace, x: Array) -> Array:
    return x


@formula(rows.frac)
def frac(xp: Namespace, x: Array) -> Array:
    return x - xp.trunc(x)


@formula(rows.sign, rows.sgn, of=REAL)
def sign(xp: Namespace, x: Array) -> Array:
    """0 for NaN, as in PyTorch."""
    return (x > 0).astype(np.int8) - (x < 0)


@formula(rows.rsqrt, cuda="rsqrt")
def rsqrt(xp: Namespace, x: Array) -> Array:
    return xp.reciprocal(xp.sqrt(x))


@formula(cuda="moderate_quotient")
def moderate_quotient(xp: Namespace, a: Array, b: Array) -> Array:
    return a / b


@formula(rows.sigmoid, of=FLOATING)
def sigmoid(xp: Namespace, x: Array) -> Array:
    """The exponential is never above 1, so it cannot overflow where the result is only tiny."""
    small = xp.exp(-xp.abs(x))
    return moderate_quotient(xp, xp.where(x < 0, small, 1), 1 + small)


# Division. CuPy floors the rounded quotient of floats, so that 1 // 0.1 is 10, and takes the fmod
# of integers in double precision. But fmod of floats and floor_divide of integers are exact.


def _straddle(a: Array, b: Array, rest: Array) -> Array:
    """Where the quotient is negative and not whole, so that its floor and its truncation differ."""
    return (rest != 0) & ((a < 0) != (b < 0))


@formula(rows.remainder, of=FLOATING)
def remainder(xp: Namespace, a: Array, b: Array) -> Array:
    rest = xp.fmod(a, b)
    return xp.copysign(xp.where(_straddle(a, b, rest), rest + b, rest), b)


@formula(rows.floor_divide, of=FLOATING)
def floor_divide(xp: Namespace, a: Array, b: Array) -> Array:
    """With an infinite operand it is `a / b`, as the Array API standard has it."""
    rest, quotient = xp.fmod(a, b), a / b
    nearly_whole = (a - rest) / b - _straddle(a, b, rest)
    whole = xp.floor(nearly_whole)
    whole = whole + (nearly_whole - whole > 0.5)
    return xp.where((b == 0) | xp.isinf(a) | xp.isinf(b), quotient, xp.copysign(whole, quotient))


@formula(rows.fmod, of=INTEGER)
def integer_fmod(xp: Namespace, a: Array, b: Array) -> Array:
    rest = a % b
    return rest - b * _straddle(a, b, rest)


@formula(rows.trunc_divide, of=INTEGER)
def integer_trunc_divide(xp: Namespace, a: Array, b: Array) -> Array:
    return a // b + _straddle(a, b, a % b)


@formula(rows.trunc_divide, of=FLOATING)
def trunc_divide(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.trunc(a / b)


@formula(rows.pow_, of=SIGNED)
def integer_power(xp: Namespace, base: Array, exponent: Array) -> Array:
    """A negative power is 0, unless the base is 1 or -1. NumPy would refuse it."""
    power = xp.power(base, xp.where(exponent < 0, exponent & 1, exponent))
    return power * ((exponent >= 0) | (xp.abs(base) == 1))


@formula(rows.nextafter)
def nextafter(xp: Namespace, x: Array, towards: Array) -> Array:
    """By the bits, which count the floats outwards from zero. CuPy would skip the subnormals."""
    integer = np.dtype(f"i{x.dtype.itemsize}")
    start, goal = x.view(integer), towards.view(integer)
    top = np.iinfo(integer).max
    start_size, goal_size = start & top, goal & top
    inwards = ((start ^ goal) < 0) | (goal_size < start_size)
    bits = xp.where(inwards, start - 1, start + 1)
    bits = xp.where(start_size == 0, goal & ~top | 1, bits)
    bits = xp.where((start == goal) | (start_size | goal_size == 0), goal, bits)
    return xp.where(xp.isnan(x) | xp.isnan(towards), integer.type(top), bits).view(x.dtype)


def _unless_it_overflows(xp: Namespace, linear: Binary, x: Array, y: Array) -> Array:
    """`linear(x, y)`. A term of it can be twice the greatest float, and the sum still finite."""
    direct = linear(x, y)
    if direct.dtype not in FLOATING:
        return direct
    is_finite = xp.isfinite(direct)
    if isinstance(is_finite, np.ndarray) and is_finite.all():
        return direct
    return xp.where(is_finite, direct, 2 * linear(x * 0.5, y * 0.5))


def _scaled(xp: Namespace, combine: Binary, value: Array, y: Array, z: Array) -> Array:
    """`combine(value * y, z)`, but with `value` applied last where `value * y` is out of range."""
    first = value * y
    if first.dtype not in FLOATING:
        return combine(first, z)
    size, limits = xp.abs(first), np.finfo(first.dtype)
    is_lost = ((size < limits.tiny) & (y != 0)) | (size > limits.max)
    is_lost = is_lost & ((value != 0) & xp.isfinite(value))
    if isinstance(is_lost, np.ndarray) and not is_lost.any():
        return combine(first, z)
    return combine(xp.where(is_lost, y, first), z) * xp.where(is_lost, value, 1)


@formula(rows.add_scaled, of=FLOATING, cuda="add_scaled")
@formula(rows.add_scaled)
def add_scaled(xp: Namespace, x: Array, y: Array, alpha: Array) -> Array:
    return _unless_it_overflows(xp, lambda x, y: x + alpha * y, x, y)


@formula(rows.lerp)
def lerp(xp: Namespace, start: Array, end: Array, weight: Array) -> Array:
    """Measures from the nearer end, so that weights 0 and 1 give the ends exactly."""
    near = xp.abs(weight) < 0.5
    share = xp.where(near, weight, weight - 1)
    return _unless_it_overflows(xp, lambda a, b: xp.where(near, a, b) + share * (b - a), start, end)


@formula(rows.addcmul)
def addcmul(xp: Namespace, x: Array, y: Array, z: Array, value: Array) -> Array:
    return _unless_it_overflows(xp, lambda x, y: x + _scaled(xp, xp.multiply, value, y, z), x, y)


@formula(rows.addcdiv)
def addcdiv(xp: Namespace, x: Array, y: Array, z: Array, value: Array) -> Array:
    return _unless_it_overflows(xp, lambda x, y: x + _scaled(xp, xp.divide, value, y, z), x, y)


@formula(rows.clamp)
def clamp(xp: Namespace, x: Array, low: Array, high: Array) -> Array:
    """CuPy's clip would ignore a bound that is NaN."""
    return xp.minimum(xp.maximum(x, low), high)


# C leaves a shift by a negative count, or by the whole width, undefined. Here every bit falls out.


@formula(rows.bitwise_left_shift)
def left_shift(xp: Namespace, x: Array, count: Array) -> Array:
    kept = count & (8 * x.dtype.itemsize - 1)
    return (x << kept) * (kept == count)


@formula(rows.bitwise_right_shift)
def right_shift(xp: Namespace, x: Array, count: Array) -> Array:
    kept = count & (8 * x.dtype.itemsize - 1)
    return xp.where(kept == count, x >> kept, -(x < 0).astype(x.dtype))
