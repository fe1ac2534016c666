"""The reductions that a formula may use. Each keeps the reduced dimensions, with size 1.

A formula over groups is written once, as an elementwise one is. It runs on arrays through
`ArrayGroups`, and is traced into generated kernels through `SymbolGroups`.
"""

import math
from typing import NamedTuple, Protocol

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cpu import reduce as cpu_reduce
from teletensor_worker.backends.expression import Statistic
from teletensor_worker.backends.symbols import Symbol
from teletensor_worker.ops.lowering import Builder, position, setting
from teletensor_worker.ops.reduction import real_truth, reduced, wide_total


class Groups(Protocol):
    def number(self, value: float, dtype: DType) -> Array | float:
        """A client's number as an operand. In a kernel it is an argument, and not compiled."""

    def extreme(self, x: Array, *, largest: bool) -> Array: ...

    def sum(self, x: Array) -> Array:
        """In double precision."""

    def sum_of_shares(self, x: Array) -> Array:
        """Of terms from 0 to 1, for which their own precision will do."""

    def sum_of_squares(self, x: Array, precision: DType) -> Array:
        """In float64, which holds the square of any narrower float."""

    def count_nonzero(self, x: Array) -> Array: ...

    def is_known(self, condition: Array) -> bool:
        """Whether it holds for every group, as far as can be told without waiting for a GPU."""


class ArrayGroups(NamedTuple):
    backend: Backend
    dims: Shape

    def number(self, value: float, dtype: DType) -> float:
        return value

    def extreme(self, x: Array, *, largest: bool) -> Array:
        return reduced(self.backend, "amax" if largest else "amin", x, self.dims)

    def sum(self, x: Array) -> Array:
        return wide_total(self.backend, "sum", x, self.dims)

    def sum_of_shares(self, x: Array) -> Array:
        return self.sum(x)

    def sum_of_squares(self, x: Array, precision: DType) -> Array:
        """With no copy of `x`. On a GPU, the mean square is the variance plus the squared mean.

        Neither is negative, so nothing cancels.
        """
        xp = self.backend.xp
        kept = [1 if dim in self.dims else size for dim, size in enumerate(x.shape)]
        var, mean = xp.empty(kept, dtypes.float64), xp.empty(kept, dtypes.float64)
        if self.backend.gpu is None:
            cpu_reduce.sum_of_squares(x, var, dims=self.dims)
            return var
        self.backend.moments(x, var, mean, dims=self.dims, correction=0.0, root=False)
        total = (var + mean * mean) * (x.size // max(var.size, 1))
        peak = self.extreme(x, largest=True).astype(dtypes.float64)
        # An infinite element also makes the variance NaN, but only a NaN makes the maximum so.
        return xp.where(xp.isnan(total) & ~xp.isnan(peak), math.inf, total)

    def count_nonzero(self, x: Array) -> Array:
        truths = real_truth(self.backend, x)
        return reduced(self.backend, "count_nonzero", truths, self.dims, dtypes.int64)

    def is_known(self, condition: Array) -> bool:
        return self.backend.gpu is None and bool(condition.all())


class SymbolGroups(NamedTuple):
    build: Builder
    shape: Shape
    dims: Shape

    @property
    def length(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)

    def number(self, value: float, dtype: DType) -> Symbol:
        return setting(dtype, value)

    def _reduce(self, accumulator: str, *args: Symbol, **results: DType) -> list[Symbol]:
        statistics = {Statistic(accumulator, name): dtype for name, dtype in results.items()}
        return self.build.reduce(self.shape, self.dims, args, statistics)

    def extreme(self, x: Symbol, *, largest: bool) -> Symbol:
        key = _as_key(x)
        (best,) = self._reduce("Greatest" if largest else "Least", key, value=key.dtype)
        return best.astype(x.dtype)

    def extreme_and_index(self, x: Symbol, *, largest: bool) -> list[Symbol]:
        key, index = _as_key(x), dtypes.int32 if self.length < 2**31 else dtypes.int64
        at = position(self.shape, self.dims).astype(index)
        name = "GreatestAt" if largest else "LeastAt"
        return self._reduce(name, key, at, value=key.dtype, index=index)

    def sum(self, x: Symbol) -> Symbol:
        """Of integers, it is a uint64 that has wrapped round."""
        return self._total("Sum", x)

    def product(self, x: Symbol) -> Symbol:
        return self._total("Product", x)

    def _total(self, accumulator: str, x: Symbol) -> Symbol:
        wide = dtypes.float64 if x.dtype in dtypes.FLOATING else dtypes.uint64
        return self._reduce(accumulator, x.astype(dtypes.widen_half(x.dtype)), value=wide)[0]

    def sum_of_shares(self, x: Symbol) -> Symbol:
        return self._reduce("SumOfShares", x, value=x.dtype)[0]

    def sum_of_squares(self, x: Symbol, precision: DType) -> Symbol:
        return self._reduce("SumOfSquares", x.astype(precision), value=dtypes.float64)[0]

    def count_nonzero(self, x: Symbol) -> Symbol:
        return self.sum(x.astype(dtypes.bool_))

    def is_known(self, condition: Symbol) -> bool:
        return False

    def moments(self, x: Symbol) -> list[Symbol]:
        """Some element, and the sums of the deviations from it and of their squares."""
        results = dict.fromkeys(("origin", "first_moment", "second_moment"), dtypes.float64)
        return self._reduce("Moments", x.astype(dtypes.widen_half(x.dtype)), **results)


def _as_key(x: Symbol) -> Symbol:
    """In the same order, with at least the 32 bits that threads pass to each other."""
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(dtypes.float32 if x.dtype in dtypes.HALF else dtypes.int32)
