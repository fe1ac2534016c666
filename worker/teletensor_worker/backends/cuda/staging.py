"""Prepared copies and sums, for ops that must bring an operand into a form that they take.

Complex operands must both be complex.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cuda.generator.mapping import prepare_map

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu


def as_real(x: Layout) -> Layout:
    """A complex tensor as a real one, with one more dimension. Any other as it is."""
    if x.dtype not in dtypes.COMPLEX:
        return x
    strides = (*(2 * stride for stride in x.strides), 1)
    return Layout(dtypes.real_part(x.dtype), 2 * x.offset, (*x.shape, 2), strides)


def prepare_copy(
    gpu: Gpu, target: Layout, source: Layout, *, is_watched: bool = False
) -> Callable[[int, int], None]:
    return prepare_map(gpu, lambda x: x, as_real(target), as_real(source), is_watched=is_watched)


def prepare_sum(gpu: Gpu, target: Layout, source: Layout) -> Callable[[int, int], None]:
    """Adds the source to the target."""
    add = prepare_map(gpu, lambda a, b: a + b, *map(as_real, (target, target, source)))
    return lambda target, source: add(target, target, source)
