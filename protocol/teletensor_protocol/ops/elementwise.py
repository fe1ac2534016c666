"""Ops that broadcast their operands and map elements to elements."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import ALL, EXACT, FLOATING, INTEGER, NUMERIC, REAL, DType
from teletensor_protocol.layout import Shape, check_shape
from teletensor_protocol.ops.rules import broadcast, common_dtype, require
from teletensor_protocol.ops.table import Family, Op, Spec, row


class Gives(enum.Enum):
    """How the result's dtype follows from the operands' common one."""

    SAME = enum.auto()
    INEXACT = enum.auto()  # Integers and bools are computed as float32.
    REAL = enum.auto()
    BOOL = enum.auto()


@dataclass(frozen=True)
class Ufunc:
    """An elementwise op's rule. Workers run the NumPy or CuPy function called `function`."""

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
    check_shape(shape, dtype)
    if broadcast(source.shape, shape) != shape:
        raise ValueError(f"shape {source.shape} does not broadcast to {shape}")
    return Spec(shape, dtype)


neg = _ufunc("neg", 1, NUMERIC, function="negative")
abs_ = _ufunc("abs", 1, NUMERIC, Gives.REAL, "absolute")
sqrt = _ufunc("sqrt", 1, ALL, Gives.INEXACT)
bitwise_not = _ufunc("bitwise_not", 1, EXACT, function="invert")

add = _ufunc("add", 2, ALL)
sub = _ufunc("sub", 2, NUMERIC, function="subtract")
mul = _ufunc("mul", 2, ALL, function="multiply")
div = _ufunc("div", 2, ALL, Gives.INEXACT, "true_divide")
floor_divide = _ufunc("floor_divide", 2, INTEGER + FLOATING)
remainder = _ufunc("remainder", 2, INTEGER + FLOATING)
pow_ = _ufunc("pow", 2, NUMERIC, function="power")
maximum = _ufunc("maximum", 2, REAL)
minimum = _ufunc("minimum", 2, REAL)
bitwise_and = _ufunc("bitwise_and", 2, EXACT)
bitwise_or = _ufunc("bitwise_or", 2, EXACT)
bitwise_xor = _ufunc("bitwise_xor", 2, EXACT)

eq = _ufunc("eq", 2, ALL, Gives.BOOL, "equal")
ne = _ufunc("ne", 2, ALL, Gives.BOOL, "not_equal")
lt = _ufunc("lt", 2, REAL, Gives.BOOL, "less")
le = _ufunc("le", 2, REAL, Gives.BOOL, "less_equal")
gt = _ufunc("gt", 2, REAL, Gives.BOOL, "greater")
ge = _ufunc("ge", 2, REAL, Gives.BOOL, "greater_equal")
