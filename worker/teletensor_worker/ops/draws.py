"""Where random numbers come from: NumPy's generator on a CPU, and Philox in a GPU's kernels.

Philox has no state. An element is a function of the whole seed and of its own row-major position,
so it is the same on every card, and whichever kernel it is fused into.
"""

from typing import NamedTuple, Protocol

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.expression import DRAW, Expr
from teletensor_worker.backends.symbols import Symbol, call
from teletensor_worker.ops.lowering import row_major

_OTHER_STREAM = 0x9E3779B97F4A7C15  # Makes a second key from a seed.


class Draws(Protocol):
    """One variate for each element. A sampler may ask once."""

    def uniform(self, dtype: DType) -> Array:
        """From 0 up to, but not including, 1."""

    def normal(self, dtype: DType) -> Array: ...

    def up_to(self, highest: Array) -> Array:
        """A uint64 from 0 to `highest`, which is included."""


class HostDraws(NamedTuple):
    generator: "np.random.Generator"  # Naming it here would import it, in every worker.
    size: int

    def uniform(self, dtype: DType) -> Array:
        return self.generator.random(self.size, dtype)

    def normal(self, dtype: DType) -> Array:
        return self.generator.standard_normal(self.size, dtype)

    def up_to(self, highest: Array) -> Array:
        return self.generator.integers(0, highest, self.size, dtypes.uint64, endpoint=True)


class KernelDraws(NamedTuple):
    seed: Symbol
    shape: Shape

    def _draw(self, sequence: str, dtype: DType, stream: int = 0) -> Symbol:
        key = self.seed.astype(dtypes.uint64)
        key = key ^ stream if stream else key
        return Symbol(Expr(DRAW, dtype, key.expr, access=row_major(self.shape), detail=sequence))

    def uniform(self, dtype: DType) -> Symbol:
        digits = np.finfo(dtype).nmant + 1
        bits = self._draw("random_bits", np.dtype(f"u{dtype.itemsize}"))
        return (bits >> (8 * dtype.itemsize - digits)).astype(dtype) * 2.0**-digits

    def normal(self, dtype: DType) -> Symbol:
        return self._draw("random_normal", dtype)

    def up_to(self, highest: Symbol) -> Symbol:
        """Scales a fraction of 128 bits, which leaves no bias that could be measured."""
        upper, lower = (self._draw("random_bits", dtypes.uint64, s) for s in (0, _OTHER_STREAM))
        count = highest + 1
        whole, spill = (
            call("high_word_of_product", dtypes.uint64, x, count) for x in (upper, lower)
        )
        scaled = whole + (upper * count + spill < spill)
        return call("where", dtypes.uint64, count == 0, upper, scaled)

    def happens(self, p: Symbol) -> Symbol:
        """With 32 bits, a block of Philox serves four elements."""
        threshold = (p.astype(dtypes.widen_half(p.dtype)) * 2.0**32).astype(dtypes.int64)
        return self._draw("random_bits", dtypes.uint32) < threshold
