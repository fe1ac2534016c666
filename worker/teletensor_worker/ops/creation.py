"""Tensors made from numbers. Each element is a formula of its position."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import runs
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import creation as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.namespace import Namespace
from teletensor_worker.backends.symbols import Symbol, traced
from teletensor_worker.ops import fusion
from teletensor_worker.ops.convert import array_as, store
from teletensor_worker.ops.lowering import Builder, Operand, lowers, position, setting
from teletensor_worker.ops.registry import implements, launches

_BLOCK = 1 << 18

# Takes the array module, int64 positions, the count and the two numbers, and the dtype.
Series: TypeAlias = Callable[[Namespace, Array, Array, Array, Array, DType], Array]


@implements(rows.zeros, zeroed=True, capturable=True)
def zeros(backend: Backend, outputs: list[Array], **attrs: object) -> None:
    """Allocating it was all there is to do."""


@lowers(rows.zeros)
def _lower_zeros(build: Builder, outputs: Sequence[Operand], **attrs: object) -> None:
    build.write(outputs[0], setting(dtypes.bool_, False))


def _series(op: Op) -> Callable[[Series], Series]:
    def register(series: Series) -> Series:
        @implements(op)
        def fill(
            backend: Backend,
            outputs: list[Array],
            a: Number,
            b: Number,
            *,
            count: int,
            dtype: DType,
        ) -> None:
            numbers = [array_as(backend, x, np.asarray(x).dtype) for x in (count, a, b)]
            total, first, second = numbers
            for run in runs(count, _BLOCK):
                at = backend.xp.arange(run.start, run.stop, dtype=dtypes.int64)
                store(backend, outputs[0][run], series(backend.xp, at, total, first, second, dtype))

        @lowers(op)
        def lower(
            build: Builder,
            outputs: Sequence[Operand],
            a: Symbol,
            b: Symbol,
            *,
            count: int,
            dtype: DType,
        ) -> None:
            total = setting(dtypes.int64, count)
            build.write(outputs[0], traced(series, np, position((count,)), total, a, b, dtype))

        launches(op)(fusion.launcher)
        return series

    return register


@_series(rows.arange)
def arange(
    xp: Namespace, at: Array, count: Array, start: Array, step: Array, dtype: DType
) -> Array:
    wide = dtypes.int64 if {start.dtype, step.dtype} <= {*dtypes.INTEGER} else dtypes.float64
    return xp.add(at.astype(wide) * step.astype(wide), start.astype(wide))


@_series(rows.linspace)
def linspace(
    xp: Namespace, at: Array, count: Array, start: Array, end: Array, dtype: DType
) -> Array:
    """Measures from the nearer end, so that a symmetric range gives symmetric values."""
    wide = dtypes.promote(dtype, dtypes.float64)
    if wide not in dtypes.COMPLEX:
        start, end = start.real, end.real
    low, high, last = start.astype(wide), end.astype(wide), count - 1
    step = (high / 2 - low / 2) / xp.maximum(last, 1) * 2  # Halved, lest the difference overflow.
    values = xp.where(2 * at < last, low + at * step, high - (last - at) * step).astype(dtype)
    # A double cannot hold every integer, and a single step is `start`.
    return xp.where(at == 0, start.astype(dtype), xp.where(at == last, end.astype(dtype), values))
