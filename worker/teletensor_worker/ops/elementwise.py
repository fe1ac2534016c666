"""Elementwise rows run the ufunc that they name, unless they have a formula.

On a GPU the same goes into a generated kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import TABLE, Attrs, Op, Spec
from teletensor_protocol.ops import elementwise as rows
from teletensor_protocol.ops.elementwise import Gives, Ufunc
from teletensor_worker.backends.base import Array, Backend, Key
from teletensor_worker.backends.symbols import Symbol, call, traced
from teletensor_worker.errors import BadValueError
from teletensor_worker.ops import fusion, scratch
from teletensor_worker.ops.convert import array_as, number_as, scalar_array, store
from teletensor_worker.ops.formulas import FORMULAS, Formula, apply
from teletensor_worker.ops.lowering import Builder, Input, Operand, lowers, spec
from teletensor_worker.ops.registry import PREPARERS, Kernel, implements, launches

DIVISIONS = (rows.floor_divide, rows.trunc_divide, rows.remainder, rows.fmod)
_BOUNDS = (rows.maximum, rows.minimum, rows.clamp)
_FORMULA_BYTES = 256  # The most that a formula's temporaries take for each element.

Convert = Callable[[Number, DType], np.generic]


@implements(rows.copy)
def copy(backend: Backend, outputs: list[Array], source: Array | Number, **attrs: object) -> None:
    (out,) = outputs
    if not isinstance(source, Number):
        store(backend, out, source)
    elif (element := number_as(source, out.dtype)) == 0 and any(element.tobytes()):
        store(backend, out, scalar_array(backend, element))  # A negative zero.
    else:
        out.fill(element)


@implements(rows.masked_fill)
def masked_fill(
    backend: Backend, outputs: list[Array], x: Array | Number, mask: Array, value: Array | Number
) -> None:
    (out,) = outputs
    value = array_as(backend, value, out.dtype)
    copy(backend, outputs, x)
    backend.xp.copyto(out, value, where=mask)


@implements(rows.where)
def where(
    backend: Backend,
    outputs: list[Array],
    condition: Array,
    chosen: Array | Number,
    other: Array | Number,
) -> None:
    masked_fill(backend, outputs, other, condition, chosen)


def _saturated(value: Number, dtype: DType) -> np.generic:
    """As a bound, a number beyond an integer dtype's range is the nearer end of that range."""
    if isinstance(value, int) and dtype in dtypes.INTEGER:
        limits = np.iinfo(dtype)
        value = min(max(value, limits.min), limits.max)
    return number_as(value, dtype)


def _comparable(value: Number, dtype: DType) -> np.generic:
    """A number beyond an integer dtype's range compares with its elements as infinity does."""
    element = _saturated(value, dtype)
    if isinstance(value, int) and dtype in dtypes.INTEGER and element.item() != value:
        return np.float64(math.copysign(math.inf, value))
    widened: np.generic = element.astype(dtypes.widen_half(dtype))
    return widened


def _by_ufunc(
    backend: Backend, rule: Ufunc, specs: Sequence[Spec], dtype: DType, convert: Convert
) -> Kernel:
    ufunc = getattr(backend.xp, rule.function)
    scalars = [at for at, spec in enumerate(specs) if spec.scalar]
    others = [at for at, spec in enumerate(specs) if not spec.scalar and spec.dtype != dtype]
    options: dict[str, Any] = {"casting": "unsafe"}
    if others and rule.gives is not Gives.BOOL:
        options["dtype"], others = dtype, []  # The ufunc converts as it goes, with no copies.

    def run(outputs: list[Array], inputs: list[Any]) -> None:
        for at in scalars:
            inputs[at] = convert(inputs[at], dtype)
        for at in others:
            inputs[at] = inputs[at].astype(dtype)
        if ufunc is np.negative and not outputs[0].flags.forc:
            # NumPy 2.4 misreads an input that takes every fourth float32, if `out` has gaps too.
            store(backend, outputs[0], np.asarray(ufunc(*inputs, **options)))
        else:
            ufunc(*inputs, out=outputs[0], **options)

    return Kernel(run)


def _by_formula(backend: Backend, formula: Formula, dtype: DType, convert: Convert) -> Kernel:
    xp = backend.xp

    def evaluate(out: Array, operands: list[Array]) -> None:
        if out.size <= min(scratch.block_size(backend), scratch.fitting(_FORMULA_BYTES)):
            store(backend, out, formula(xp, *(x.astype(dtype, copy=False) for x in operands)))
            return
        # A formula makes several temporaries of its result's size, so that is halved until small.
        dim = next(dim for dim, size in enumerate(out.shape) if size > 1)
        middle = out.shape[dim] // 2
        for half in (slice(middle), slice(middle, None)):
            key: Key = (..., half, *[slice(None)] * (out.ndim - dim - 1))
            cut = [x.ndim >= out.ndim - dim and x.shape[dim - out.ndim] > 1 for x in operands]
            evaluate(out[key], [x[key] if c else x for x, c in zip(operands, cut, strict=True)])

    def run(outputs: list[Array], inputs: list[Any]) -> None:
        operands = [
            scalar_array(backend, convert(x, dtype)) if isinstance(x, Number) else x for x in inputs
        ]
        if outputs[0].size:  # A GPU has no kernel for nothing, and some formulas are only NumPy's.
            evaluate(outputs[0], operands)

    return Kernel(run)


def _refuse_zero(divisor: Number) -> None:
    if not divisor:
        raise BadValueError("integer division by zero")


def _refusing_zero_divisors(backend: Backend, kernel: Kernel, dtype: DType) -> Kernel:
    """No integer can stand for the result, and each processor would make up its own."""

    def all_nonzero(divisor: Array | Number) -> bool:
        if isinstance(divisor, Number):
            return bool(number_as(divisor, dtype))
        verdict = backend.xp.empty((), dtypes.bool_)
        backend.reduce(divisor, verdict, op="all", dims=tuple(range(divisor.ndim)))
        return bool(backend.download(verdict))

    def run(outputs: list[Array], inputs: list[Any]) -> None:
        if outputs[0].size:
            _refuse_zero(all_nonzero(inputs[1]))
        kernel.run(outputs, inputs)

    return Kernel(run)


def _prepare(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
    rule = op.rule
    assert isinstance(rule, Ufunc)
    dtype = rule.operand_dtype(specs)
    formula = FORMULAS.get((op, dtype))
    convert: Convert = _saturated if op in _BOUNDS else number_as
    if rule.gives is Gives.BOOL:
        convert = _comparable
    elif op is not rows.nextafter:  # Its step is the dtype's own.
        dtype = dtypes.widen_half(dtype)
    if formula:
        kernel = _by_formula(backend, formula, dtype, convert)
    else:
        kernel = _by_ufunc(backend, rule, specs, dtype, convert)
    if op in DIVISIONS and dtype in dtypes.INTEGER:
        return _refusing_zero_divisors(backend, kernel, dtype)
    return kernel


def _lower(op: Op, build: Builder, outputs: Sequence[Operand], *inputs: Input) -> None:
    """Converts the operands as `_prepare` does."""
    (out,), rule = outputs, op.rule
    assert isinstance(rule, Ufunc)
    dtype = rule.operand_dtype([*map(spec, inputs)])
    if rule.gives is not Gives.BOOL and op is not rows.nextafter:
        dtype = dtypes.widen_half(dtype)
    if op in DIVISIONS and dtype in dtypes.INTEGER:
        _forbid_zeros(build, inputs[1], dtype)

    def operand(x: Input) -> Symbol:
        value = build.read(x, out.shape, may_be_complex=True)
        if isinstance(x, Symbol) and {x.dtype, dtype} <= {*dtypes.INTEGER}:
            if rule.gives is Gives.BOOL:
                return value  # Any two integers can be compared as they are.
            if op in _BOUNDS:
                own, limits = np.iinfo(x.dtype), np.iinfo(dtype)
                low, high = max(limits.min, own.min), min(limits.max, own.max)
                value = traced(np.minimum, traced(np.maximum, value, low), high)
        value = value.astype(dtype)
        return value if op is rows.nextafter else value.astype(dtypes.widen_half(dtype))

    build.write(out, traced(apply, np, op, *map(operand, inputs)))


def _forbid_zeros(build: Builder, divisor: Input, dtype: DType) -> None:
    if isinstance(divisor, Symbol):
        build.check_numbers(lambda given: _refuse_zero(bool(number_as(given[0], dtype))), divisor)
    else:
        values = build.read(divisor, divisor.shape).astype(dtypes.int64)
        build.forbid(divisor.shape, values == 0, "ZERO_DIVISOR", values)


@lowers(rows.copy)
def _lower_copy(build: Builder, outputs: Sequence[Operand], source: Input, **attrs: object) -> None:
    build.copy(outputs[0], source)


@lowers(rows.where)
def _lower_where(build: Builder, outputs: Sequence[Operand], *inputs: Input) -> None:
    (out,) = outputs
    condition, *choices = (build.read(x, out.shape, may_be_complex=True) for x in inputs)
    build.write(out, call("where", out.dtype, condition, *(x.astype(out.dtype) for x in choices)))


@lowers(rows.masked_fill)
def _lower_masked_fill(
    build: Builder, outputs: Sequence[Operand], x: Input, mask: Input, value: Input
) -> None:
    _lower_where(build, outputs, mask, value, x)


_UFUNCS = [op for op in TABLE.values() if isinstance(op.rule, Ufunc)]
for _op in _UFUNCS:
    PREPARERS[_op] = _prepare
    lowers(_op)(functools.partial(_lower, _op))
launches(*_UFUNCS, rows.copy, rows.where, rows.masked_fill)(fusion.launcher)
