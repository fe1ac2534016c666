"""Ops that broadcast their operands and map elements to elements."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import ALL, EXACT, FLOATING, INEXACT, INTEGER, NUMERIC, REAL, DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import broadcast, common_dtype, new, require, require_broadcast
from teletensor_protocol.ops.table import Family, Op, Spec, row

REAL_NUMERIC = INTEGER + FLOATING


class Gives(enum.Enum):
    """How the result's dtype follows from the operands' common one."""

    SAME = enum.auto()
    INEXACT = enum.auto()  # Integers and bools are computed as float32.
    REAL = enum.auto()
    BOOL = enum.auto()


@dataclass(frozen=True)
class Ufunc:
    """An elementwise op's rule.

    Workers run the NumPy or CuPy function called `function`, unless they have a formula for it.
    """

    function: str
    arity: int
    takes: tuple[DType, ...]
    gives: Gives

    def operand_dtype(self, inputs: Sequence[Spec]) -> DType:
        dtype = common_dtype(inputs)
        require(dtype, self.takes)
        return dtypes.float32 if self.gives is Gives.INEXACT and dtype in EXACT else dtype

    def __call__(self, *inputs: Spec) -> Spec:
        if len(inputs) != self.arity:
            raise TypeError(f"expected {self.arity} operands, not {len(inputs)}")
        if all(spec.scalar for spec in inputs):
            raise TypeError("at least one operand must be a tensor")
        dtype = self.operand_dtype(inputs)
        dtype = {Gives.BOOL: dtypes.bool_, Gives.REAL: dtypes.real_part(dtype)}.get(
            self.gives, dtype
        )
        return Spec(broadcast(*(spec.shape for spec in inputs)), dtype)


def _ufunc(
    name: str, arity: int, takes: tuple[DType, ...], gives: Gives = Gives.SAME, function: str = ""
) -> Op:
    rule = Ufunc(function or name, arity, takes, gives)
    return Op(name, Family.ELEMENTWISE, rule, in_place=True, scalars=range(arity))


@row(Family.ELEMENTWISE, in_place=True, scalars=range(1))
def copy(source: Spec, *, shape: Shape, dtype: DType) -> Spec:
    """Broadcasts and converts: this is clone, to, copy_, fill_ and full."""
    result = new(shape, dtype)
    require_broadcast(source.shape, shape)
    return result


@row(Family.ELEMENTWISE, scalars=range(1, 3))
def where(condition: Spec, chosen: Spec, other: Spec) -> Spec:
    require(condition.dtype, (dtypes.bool_,), "the condition")
    shape = broadcast(condition.shape, chosen.shape, other.shape)
    return Spec(shape, common_dtype([chosen, other]))


@row(Family.ELEMENTWISE, in_place=True, scalars=range(2, 3))
def masked_fill(x: Spec, mask: Spec, value: Spec) -> Spec:
    require(mask.dtype, (dtypes.bool_,), "the mask")
    if value.shape:
        raise ValueError("the value must be a number or a tensor of rank 0")
    return Spec(broadcast(x.shape, mask.shape), x.dtype)


neg = _ufunc("neg", 1, NUMERIC, function="negative")
abs_ = _ufunc("abs", 1, NUMERIC, Gives.REAL, "absolute")
sign = _ufunc("sign", 1, REAL)
sgn = _ufunc("sgn", 1, ALL, function="sign")
conj = _ufunc("conj", 1, dtypes.COMPLEX, function="conjugate")
square = _ufunc("square", 1, NUMERIC)
reciprocal = _ufunc("reciprocal", 1, ALL, Gives.INEXACT)
sqrt = _ufunc("sqrt", 1, ALL, Gives.INEXACT)
rsqrt = _ufunc("rsqrt", 1, ALL, Gives.INEXACT)

exp = _ufunc("exp", 1, ALL, Gives.INEXACT)
expm1 = _ufunc("expm1", 1, ALL, Gives.INEXACT)
log = _ufunc("log", 1, ALL, Gives.INEXACT)
log2 = _ufunc("log2", 1, ALL, Gives.INEXACT)
log10 = _ufunc("log10", 1, ALL, Gives.INEXACT)
log1p = _ufunc("log1p", 1, ALL, Gives.INEXACT)
sigmoid = _ufunc("sigmoid", 1, ALL, Gives.INEXACT)

sin = _ufunc("sin", 1, ALL, Gives.INEXACT)
cos = _ufunc("cos", 1, ALL, Gives.INEXACT)
tan = _ufunc("tan", 1, ALL, Gives.INEXACT)
asin = _ufunc("asin", 1, ALL, Gives.INEXACT, "arcsin")
acos = _ufunc("acos", 1, ALL, Gives.INEXACT, "arccos")
atan = _ufunc("atan", 1, ALL, Gives.INEXACT, "arctan")
sinh = _ufunc("sinh", 1, ALL, Gives.INEXACT)
cosh = _ufunc("cosh", 1, ALL, Gives.INEXACT)
tanh = _ufunc("tanh", 1, ALL, Gives.INEXACT)
asinh = _ufunc("asinh", 1, ALL, Gives.INEXACT, "arcsinh")
acosh = _ufunc("acosh", 1, ALL, Gives.INEXACT, "arccosh")
atanh = _ufunc("atanh", 1, ALL, Gives.INEXACT, "arctanh")

ceil = _ufunc("ceil", 1, REAL_NUMERIC)
floor = _ufunc("floor", 1, REAL_NUMERIC)
trunc = _ufunc("trunc", 1, REAL_NUMERIC)
round_ = _ufunc("round", 1, NUMERIC, function="rint")
frac = _ufunc("frac", 1, FLOATING)

isnan = _ufunc("isnan", 1, ALL, Gives.BOOL)
isinf = _ufunc("isinf", 1, ALL, Gives.BOOL)
isfinite = _ufunc("isfinite", 1, ALL, Gives.BOOL)
signbit = _ufunc("signbit", 1, REAL, Gives.BOOL)

add = _ufunc("add", 2, ALL)
sub = _ufunc("sub", 2, NUMERIC, function="subtract")
mul = _ufunc("mul", 2, ALL, function="multiply")
div = _ufunc("div", 2, ALL, Gives.INEXACT, "true_divide")
floor_divide = _ufunc("floor_divide", 2, REAL_NUMERIC)
trunc_divide = _ufunc("trunc_divide", 2, REAL_NUMERIC)
remainder = _ufunc("remainder", 2, REAL_NUMERIC)
fmod = _ufunc("fmod", 2, REAL_NUMERIC)
pow_ = _ufunc("pow", 2, NUMERIC, function="power")
atan2 = _ufunc("atan2", 2, REAL, Gives.INEXACT, "arctan2")
hypot = _ufunc("hypot", 2, REAL, Gives.INEXACT)
copysign = _ufunc("copysign", 2, REAL, Gives.INEXACT)
logaddexp = _ufunc("logaddexp", 2, REAL, Gives.INEXACT)
nextafter = _ufunc("nextafter", 2, FLOATING)

add_scaled = _ufunc("add_scaled", 3, ALL)  # x + alpha * y, of (x, y, alpha)
lerp = _ufunc("lerp", 3, INEXACT)
addcmul = _ufunc("addcmul", 4, NUMERIC)  # x + value * y * z, of (x, y, z, value)
addcdiv = _ufunc("addcdiv", 4, INEXACT)

maximum = _ufunc("maximum", 2, REAL)
minimum = _ufunc("minimum", 2, REAL)
clamp = _ufunc("clamp", 3, REAL, function="clip")

bitwise_not = _ufunc("bitwise_not", 1, EXACT, function="invert")
bitwise_and = _ufunc("bitwise_and", 2, EXACT)
bitwise_or = _ufunc("bitwise_or", 2, EXACT)
bitwise_xor = _ufunc("bitwise_xor", 2, EXACT)
bitwise_left_shift = _ufunc("bitwise_left_shift", 2, INTEGER, function="left_shift")
bitwise_right_shift = _ufunc("bitwise_right_shift", 2, INTEGER, function="right_shift")

logical_not = _ufunc("logical_not", 1, ALL, Gives.BOOL)
logical_and = _ufunc("logical_and", 2, ALL, Gives.BOOL)
logical_or = _ufunc("logical_or", 2, ALL, Gives.BOOL)
logical_xor = _ufunc("logical_xor", 2, ALL, Gives.BOOL)

eq = _ufunc("eq", 2, ALL, Gives.BOOL, "equal")
ne = _ufunc("ne", 2, ALL, Gives.BOOL, "not_equal")
lt = _ufunc("lt", 2, REAL, Gives.BOOL, "less")
le = _ufunc("le", 2, REAL, Gives.BOOL, "less_equal")
gt = _ufunc("gt", 2, REAL, Gives.BOOL, "greater")
ge = _ufunc("ge", 2, REAL, Gives.BOOL, "greater_equal")
