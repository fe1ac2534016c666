"""Gives a thread several elements that share their indices, so that it looks those up once.

The elements lie along one axis, which is *folded*. The order of the threads then suits both the
tensor that is read and the one that is written, even if one of them is transposed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.divisor import struct
from teletensor_worker.backends.cuda.indices import THREADS
from teletensor_worker.backends.cuda.space import Axis, ceil_div

# Threads side by side on an axis that is the fastest only in the tensor that is read, or written.
# Their others lie along the other tensor's fastest axis. Stores suffer more from being apart.
READING_LANES, WRITING_LANES = 2, 16
MIN_LANES = 8  # A short axis is folded less, to keep so many stores side by side.


class Arguments(NamedTuple):
    types: str  # The template arguments DEPTH and S.
    blocks: int
    # The space, whose last operand is the place along the folded axis; how far apart a thread's
    # elements are in each operand; and the length of that axis.
    values: tuple[npt.NDArray[np.void], ...]


class Fold(NamedTuple):
    axis: Axis
    others: Sequence[Axis]  # The slowest first.
    is_read_fastest: bool
    is_written_fastest: bool

    def arguments(self, depth: int, reach: int) -> Arguments:
        """A thread takes up to `depth` elements. `reach` is what a kernel may add to an offset."""
        length, strides = self.axis.size, (*self.axis.strides, 1)
        if self.is_written_fastest:
            lanes, fewest = length if self.is_read_fastest else WRITING_LANES, MIN_LANES
        else:
            lanes = fewest = READING_LANES if self.is_read_fastest else 1
        depth = min(depth, space.power_of_two(ceil_div(length, fewest)))
        lanes = min(lanes, ceil_div(length, depth))
        step, tile = [lanes * stride for stride in strides], lanes * depth
        axes = [
            Axis(ceil_div(length, tile), tuple(tile * stride for stride in strides)),
            *(Axis(size, (*own, 0)) for size, own in self.others),
            Axis(lanes, strides),
        ]
        packed = space.pack(axes, len(strides), reach + depth * max(map(abs, step)))
        values = packed.argument, struct(step, packed.bits), struct([length], packed.bits)
        return Arguments(f"{depth}, {packed.type}", ceil_div(packed.items, THREADS), values)


def fold(free: Sequence[Axis], named: Sequence[Axis], written: int, jump: int) -> Fold:
    """Folds one of the `free` axes, along which no index changes. None has a size of 1.

    Of operands 0 and 1, one is `written` and the other read. `jump` is the stride of the reads
    along the `named` axes.
    """

    def read_stride(axis: Axis) -> float:
        return abs(axis.strides[1 - written]) or math.inf

    axes, for_reads = space.in_memory_order([*named, *free], written), min(free, key=read_stride)
    axis = axes[-1] if axes[-1] in free else for_reads
    is_read_fastest = axis is for_reads and read_stride(axis) <= (abs(jump) or math.inf)
    others = [each for each in axes if each is not axis]
    return Fold(axis, others, is_read_fastest, axis is axes[-1])
