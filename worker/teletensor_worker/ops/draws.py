"""Where random numbers come from: NumPy's generator on a CPU, and Philox in a GPU's kernels.

Philox has no state. An element is a function of the whole seed and of its own row-major position,
so it is the same on every card, and whichever kernel it is fused into.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.expression import DRAW, Expr
from teletensor_worker.backends.symbols import Symbol, call
from teletensor_worker.ops.lowering import position, row_major


class Draws(Protocol):
    """One variate for each element. A sampler may ask once."""

    def precision(self, dtype: DType) -> DType:
        """What to compute a distribution with a long tail in, for results of `dtype`."""

    def uniform(self, dtype: DType) -> Array:
        """From 0 up to, but not including, 1."""

    def normal(self, dtype: DType) -> Array: ...

    def exponential(self, dtype: DType) -> Array: ...

    def cauchy(self, dtype: DType) -> Array: ...

    def up_to(self, highest: Array) -> Array:
        """A uint64 from 0 to `highest`, which is included."""


class HostDraws(NamedTuple):
    generator: "np.random.Generator"  # Naming it here would import it, in every worker.
    size: int

    def precision(self, dtype: DType) -> DType:
        return dtypes.float64

    def uniform(self, dtype: DType) -> Array:
        return self.generator.random(self.size, dtype)

    def normal(self, dtype: DType) -> Array:
        return self.generator.standard_normal(self.size, dtype)

    def exponential(self, dtype: DType) -> Array:
        return -np.log1p(-self.uniform(dtype))

    def cauchy(self, dtype: DType) -> Array:
        return np.tan((self.uniform(dtype) - 0.5) * math.pi)

    def up_to(self, highest: Array) -> Array:
        return self.generator.integers(0, highest, self.size, dtypes.uint64, endpoint=True)


class KernelDraws(NamedTuple):
    seed: Symbol
    shape: Shape

    def _draw(self, sequence: str, dtype: DType) -> Symbol:
        key = self.seed.astype(dtypes.uint64)
        return Symbol(Expr(DRAW, dtype, key.expr, access=row_major(self.shape), detail=sequence))

    def _bits(self, like: DType) -> Symbol:
        return self._draw("random_bits", np.dtype(f"u{like.itemsize}"))

    def precision(self, dtype: DType) -> DType:
        return dtypes.widen_half(dtype)

    def uniform(self, dtype: DType) -> Symbol:
        digits = np.finfo(dtype).nmant + 1
        return (self._bits(dtype) >> (8 * dtype.itemsize - digits)).astype(dtype) * 2.0**-digits

    def normal(self, dtype: DType) -> Symbol:
        return self._draw("random_normal", dtype)

    def exponential(self, dtype: DType) -> Symbol:
        return call("exponential_variate", dtype, self._bits(dtype))

    def cauchy(self, dtype: DType) -> Symbol:
        return call("cauchy_variate", dtype, self._bits(dtype))

    def up_to(self, highest: Symbol) -> Symbol:
        bits, key = self._bits(dtypes.uint64), self.seed.astype(dtypes.uint64)
        return call("integer_variate", dtypes.uint64, bits, highest, key, position(self.shape))

    def happens(self, p: Symbol) -> Symbol:
        """With 32 bits, a block of Philox serves four elements."""
        threshold = (p.astype(dtypes.widen_half(p.dtype)) * 2.0**32).astype(dtypes.int64)
        return self._bits(dtypes.uint32) < threshold
