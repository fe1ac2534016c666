"""The host's half of `space.cuh`: axes along which several operands are walked in step."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from teletensor_protocol.blocks import Block
from teletensor_protocol.layout import Layout, Shape
from teletensor_worker.backends.cuda.divisor import divisor, struct

_NARROW_LIMIT = 2**31 - 2**20  # A block may count a little past the end.


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # For each operand, in elements.

    def joined(self, inner: "Axis") -> "Axis | None":
        """One axis that walks through both, if there is one."""
        if inner.size == 1:
            return self
        if self.strides == tuple(inner.size * stride for stride in inner.strides):
            return Axis(self.size * inner.size, inner.strides)
        return None


class Space(NamedTuple):
    """A kernel's argument, and its C++ type."""

    type: str
    argument: npt.NDArray[np.void]
    items: int
    bits: int  # Of its integers.


def broadcast_strides(x: Layout, rank: int) -> Shape:
    own = (0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return (*[0] * (rank - len(x.shape)), *own)


def axes_of(shape: Shape, *strides: Sequence[int]) -> list[Axis]:
    return list(map(Axis, shape, zip(*strides, strict=True)))


def merged(axes: Iterable[Axis], operands: int) -> list[Axis]:
    """The fewest axes, one at least, that visit the same items in the same order."""
    found: list[Axis] = []
    for axis in axes:
        if axis.size != 1:
            both = found[-1].joined(axis) if found else None
            found[len(found) - bool(both) :] = [both or axis]
    return found or [Axis(1, (0,) * operands)]


def in_memory_order(axes: Iterable[Axis], operand: int = 0) -> list[Axis]:
    """The slowest first. One along which the operand repeats is slowest of all."""
    return sorted(axes, key=lambda axis: -(abs(axis.strides[operand]) or math.inf))


def pack(axes: Iterable[Axis], operands: int, reach: int = 0) -> Space:
    """The slowest axis comes first. `reach` is what the kernel may add to an offset."""
    axes = merged(axes, operands)
    items = math.prod(axis.size for axis in axes)
    reach += sum((size - 1) * max(map(abs, strides)) for size, strides in axes)
    bits = 32 if max(items, reach) < _NARROW_LIMIT else 64
    fields = [items]
    for size, strides in reversed(axes):
        fields += (*divisor(size, bits), *strides)
    return Space(f"Space<i{bits}, {len(axes)}, {operands}>", struct(fields, bits), items, bits)


def corner(block: Block, axes: Sequence[Axis], operands: int) -> list[int]:
    """Where a block starts in each operand."""
    starts = [(at.start, axis.strides) for at, axis in zip(block, axes, strict=True)]
    return [sum(start * strides[each] for start, strides in starts) for each in range(operands)]


def cut(axes: Sequence[Axis], shape: Shape) -> list[Axis]:
    return [Axis(size, axis.strides) for size, axis in zip(shape, axes, strict=True)]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
