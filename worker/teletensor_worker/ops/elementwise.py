"""Elementwise rows run the ufunc that they name, unless they have a formula here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import TABLE, Attrs, Op, Spec
from teletensor_protocol.ops import elementwise as rows
from teletensor_protocol.ops.elementwise import Gives, Ufunc
from teletensor_worker.backend import Array, Backend
from teletensor_worker.ops.convert import number_as, store
from teletensor_worker.ops.registry import PREPARERS, Kernel, implements

# Takes the array module and operands of one dtype, of which some may be NumPy scalars.
Formula = Callable[..., Array]


@implements(rows.copy)
def copy(backend: Backend, outputs: list[Array], source: Array | Number, **attrs: Any) -> None:
    (out,) = outputs
    if isinstance(source, Number):
        out.fill(number_as(source, out.dtype))
    else:
        store(backend, out, source)


def _integer_power(xp: Any, base: Array, exponent: Array) -> Array:
    """A negative power is 0, unless the base is 1 or -1. NumPy would refuse it."""
    base, exponent = xp.asarray(base), xp.asarray(exponent)
    power = xp.power(base, xp.where(exponent < 0, exponent & 1, exponent))
    return power * ((exponent >= 0) | (xp.abs(base) == 1))


def _formula(op: Op, dtype: DType) -> Formula | None:
    return _integer_power if op is rows.pow_ and dtype in dtypes.SIGNED else None


def _comparable(value: Number, dtype: DType) -> Any:
    """A number beyond an integer dtype's range compares with its elements as infinity does."""
    if isinstance(value, int) and dtype in dtypes.INTEGER:
        limits = np.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            return np.float64(math.copysign(math.inf, value))
    return number_as(value, dtype)


def _prepare(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
    rule = op.rule
    assert isinstance(rule, Ufunc)
    dtype = rule.operand_dtype(specs)
    if rule.gives is not Gives.BOOL:
        dtype = dtypes.widen_half(dtype)
    convert = _comparable if rule.gives is Gives.BOOL else number_as
    formula = _formula(op, dtype)
    ufunc: Any = None if formula else getattr(backend.xp, rule.function)
    scalars = [at for at, spec in enumerate(specs) if spec.scalar]
    others = [at for at, spec in enumerate(specs) if not spec.scalar and spec.dtype != dtype]
    options: dict[str, Any] = {"casting": "unsafe"}
    if others and not formula and rule.gives in (Gives.SAME, Gives.INEXACT):
        options["dtype"], others = dtype, []  # The ufunc converts as it goes, with no copies.

    def run(outputs: list[Array], inputs: list[Any]) -> None:
        for at in scalars:
            inputs[at] = convert(inputs[at], dtype)
        for at in others:
            inputs[at] = inputs[at].astype(dtype)
        if formula:
            store(backend, outputs[0], formula(backend.xp, *inputs))
        else:
            ufunc(*inputs, out=outputs[0], **options)

    return Kernel(run)


PREPARERS.update({op: _prepare for op in TABLE.values() if isinstance(op.rule, Ufunc)})
