"""Inside a program, reductions are generated, so that they can join the steps around them."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import reduction as rows
from teletensor_worker.backends.symbols import Symbol, call
from teletensor_worker.ops import fusion
from teletensor_worker.ops.groups import SymbolGroups
from teletensor_worker.ops.lowering import (
    Builder,
    NotGeneratedError,
    Operand,
    lowers,
    setting,
    with_dims,
)
from teletensor_worker.ops.registry import launches

_ROWS = (
    *(rows.sum_, rows.scaled_sum, rows.mean, rows.prod, rows.var, rows.var_mean),
    *(rows.amin, rows.amax, rows.min_, rows.max_, rows.any_, rows.all_, rows.count_nonzero),
)


def _lower(
    op: str,
    build: Builder,
    outputs: Sequence[Operand],
    source: Operand,
    *,
    dims: Shape,
    correction: float = 0,
    root: bool = False,
    **attrs: object,
) -> None:
    x, groups = build.read(source, source.shape), SymbolGroups(build, source.shape, dims)
    dtype = outputs[0].dtype
    if dtype in dtypes.COMPLEX:
        raise NotGeneratedError
    if op in ("var", "var_mean"):
        results = _moments(groups, x, correction, root)
    elif op == "scaled_sum":
        results = _both_sums(groups, x)
    elif op in ("min", "max"):
        results = groups.extreme_and_index(x, largest=op == "max")
    elif op in ("amin", "amax"):
        results = [groups.extreme(x, largest=op == "amax")]
    elif dtype == dtypes.bool_:
        results = [groups.extreme(x.astype(dtype), largest=op in ("any", "sum"))]
    elif op == "count_nonzero":
        results = [groups.count_nonzero(x)]
    else:
        results = [_total(groups, op, x, dtype)]
    for out, result in zip(outputs, results, strict=False):
        build.write(with_dims(out, source.shape, dims), result)


def _total(groups: SymbolGroups, op: str, x: Symbol, dtype: DType) -> Symbol:
    if x.dtype == dtypes.float64 and dtype in dtypes.FLOATING and op != "prod":
        return _wide_total(groups, x, groups.length if op == "mean" else 1)
    if dtype in dtypes.INTEGER:
        x = x.astype(dtype) if x.dtype in dtypes.FLOATING else x
    elif dtype == dtypes.float64 or x.dtype in dtypes.INTEGER:
        x = x.astype(dtypes.float64)
    total = groups.product(x) if op == "prod" else groups.sum(x)
    return total / setting(dtypes.float64, groups.length) if op == "mean" else total


def _wide_total(groups: SymbolGroups, x: Symbol, divisor: int) -> Symbol:
    """A sum of doubles may overflow on the way, so it is also taken scaled down."""
    count = setting(dtypes.float64, divisor)
    plain, scaled = (total / count for total in _both_sums(groups, x))
    return call("where", dtypes.float64, np.isfinite(plain), plain, scaled * rows.HEADROOM)


def _both_sums(groups: SymbolGroups, x: Symbol) -> list[Symbol]:
    return [groups.sum(x), groups.sum(x * (1 / rows.HEADROOM))]


def _moments(groups: SymbolGroups, x: Symbol, correction: float, root: bool) -> list[Symbol]:
    if x.dtype == dtypes.float64:  # Nothing wider holds its squares.
        raise NotGeneratedError
    origin, first, second = groups.moments(x)
    shift = first * setting(dtypes.float64, 1 / groups.length)
    degrees = groups.length - correction
    scale = setting(dtypes.float64, 1 / degrees if degrees > 0 else math.inf)
    var = np.maximum(second - first * shift, 0) * scale
    return [np.sqrt(var) if root else var, origin + shift]


for _op in _ROWS:
    lowers(_op)(partial(_lower, _op.name))
launches(rows.scaled_sum)(fusion.launcher)
