"""Stands in for a NumPy array, so that running a formula on it writes the formula down.

NumPy itself chooses the dtypes of each step, so a kernel computes in the same ones as a CPU.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_worker.backends.expression import LITERAL, REINTERPRET, Expr, constant

Operand: TypeAlias = "Symbol | Number | np.generic"


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """It never changes. An augmented assignment or an `out=` only returns the new value."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def real(self) -> "Symbol":
        is_complex = self.dtype in dtypes.COMPLEX
        return call("real", dtypes.real_part(self.dtype), self) if is_complex else self

    @property
    def imag(self) -> "Symbol":
        """Only of a complex number."""
        return call("imag", dtypes.real_part(self.dtype), self)

    def astype(self, dtype: npt.DTypeLike, copy: bool = True) -> "Symbol":
        return Symbol(self.expr.cast(np.dtype(dtype)))

    def view(self, dtype: npt.DTypeLike) -> "Symbol":
        return call(REINTERPRET, np.dtype(dtype), self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an element; use xp.where")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Operand, out: object = None
    ) -> "Symbol":
        given = (_weak_type(operand) for operand in operands)
        *wanted, result = map(dtypes.widen_half, ufunc.resolve_dtypes((*given, None)))
        return call(ufunc.__name__, result, *map(_as, operands, wanted))

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        operands: tuple[Operand, ...],
        options: object,
    ) -> "Symbol":
        if function is not np.where:
            raise TypeError(f"a formula cannot use {function.__name__}")
        condition, *choices = operands
        dtype = np.result_type(*(x.dtype if isinstance(x, Symbol) else x for x in choices))
        return call("where", dtype, _as(condition, dtypes.bool_), *(_as(x, dtype) for x in choices))


def traced(formula: Callable[..., object], *args: object) -> Symbol:
    """Runs a formula that is written for arrays."""
    result = formula(*args)
    assert isinstance(result, Symbol)
    return result


def call(function: str, dtype: DType, *args: Symbol) -> Symbol:
    return Symbol(Expr(function, dtype, *(arg.expr for arg in args)))


def _weak_type(operand: Operand) -> DType | type:
    if isinstance(operand, Symbol | np.generic):
        # Kernels only store halves, and NumPy too widens them for each step.
        return dtypes.widen_half(operand.dtype)
    return dtypes.bool_ if isinstance(operand, bool) else type(operand)


def _as(operand: Operand, dtype: DType) -> Symbol:
    if isinstance(operand, Symbol):
        return operand.astype(dtype)
    return Symbol(constant(LITERAL, dtype.type(operand)))
