"""Puts every way of indexing into one form, which `indices.cuh` reads."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.divisor import struct
from teletensor_worker.backends.cuda.kernel import Late, c_type
from teletensor_worker.backends.cuda.space import Axis, broadcast_strides

THREADS = 256
MAX_INDICES = 8  # With more, a kernel's arguments might pass their 4 KiB.

_FULL_GRID = 1024  # So many blocks fill any GPU.


# Takes the addresses of the target, the source and the indices. A null source stands for the
# number, which is one element repeated to fill 16 bytes.
Write: TypeAlias = Callable[[int, int, bytes, Sequence[int]], None]


class Index(NamedTuple):
    """A tensor of indices, and the dimension that it points into."""

    dtype: DType
    size: int
    stride: int


class Arguments(NamedTuple):
    types: str  # The template arguments S and X.
    data: Late  # The indices' addresses.
    space: npt.NDArray[np.void]
    indices: npt.NDArray[np.void]


class Access(NamedTuple):
    """Pairs each element of a plain tensor with the one that indices name in another.

    The operands of the axes are the indexed tensor, the plain one, and then the indices.
    """

    axes: Sequence[Axis]
    indices: Sequence[Index]
    from_end: bool
    leads: tuple[int, ...]  # The two tensors' offsets, which tell how they are aligned.
    is_resolved: bool = False  # The indices are our own, and one out of range means "skip this".

    @property
    def items(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def is_lone(self) -> bool:
        """Whether one index is used, once."""
        return all(x.strides[0] and not any(x.strides[2:]) for x in self.axes if x.size > 1)

    @property
    def reach(self) -> int:
        """What the indices may add to an offset."""
        return sum(size * abs(stride) for _, size, stride in self.indices)

    @property
    def indices_type(self) -> str:
        return f"Indices<{', '.join(c_type(index.dtype) for index in self.indices)}>"

    def arguments(self) -> Arguments:
        packed = space.pack(self.axes, 2 + len(self.indices), self.reach)
        fields = [self.from_end, *(field for index in self.indices for field in index[1:])]
        types, data = f"{packed.type}, {self.indices_type}", Late(f"{len(self.indices)}Q")
        return Arguments(types, data, packed.argument, struct(fields, 64))

    def grid(self, item_bytes: int) -> tuple[int, int]:
        """How many items a thread takes at once, and how many blocks that makes."""
        depth = 1 if self.items <= _FULL_GRID * THREADS else 4 if item_bytes > 4 else 8
        return depth, space.ceil_div(self.items, depth * THREADS)

    def in_runs(self, most: int) -> tuple[int, Self]:
        """The longest runs, up to `most`, that are whole and aligned in both tensors.

        The result counts those in place of elements.
        """
        *outer, last = space.merged(self.axes, 2 + len(self.indices))
        if last.strides[0] != 1 or last.strides[1] != 1 or any(last.strides[2:]):
            return 1, self
        strides = [stride for axis in outer for stride in axis.strides[:2]]
        run = math.gcd(most, last.size, *self.leads, *strides, *(x.stride for x in self.indices))
        axes = [Axis(size, (a // run, b // run, *rest)) for size, (a, b, *rest) in outer]
        return run, self._replace(
            axes=[*axes, last._replace(size=last.size // run)],
            indices=[index._replace(stride=index.stride // run) for index in self.indices],
        )

    def named(self) -> Self:
        """Only the axes along which an index changes."""
        return self._replace(axes=[axis for axis in self.axes if any(axis.strides[2:])])

    def parted(self) -> tuple[list[Axis], list[Axis]]:
        """The axes along which no index changes, and the rest. None has a size of 1."""
        axes = [axis for axis in space.merged(self.axes, 2 + len(self.indices)) if axis.size > 1]
        named = [axis for axis in axes if any(axis.strides[2:])]
        return [axis for axis in axes if axis not in named], named

    def restrided(self, indexed: Layout, strides: Shape) -> Self:
        """The same into an aligned tensor with other strides. Neither may overlap itself."""
        pairs = zip(indexed.shape, indexed.strides, strides, strict=True)
        new = {old: stride for size, old, stride in pairs if size > 1}
        return self._replace(
            axes=[Axis(size, (new.get(first, 0), *rest)) for size, (first, *rest) in self.axes],
            indices=[index._replace(stride=new.get(index.stride, 0)) for index in self.indices],
            leads=(0, self.leads[1]),
        )


def by_arrays(
    x: Layout, plain: Layout, arrays: Sequence[Layout], dim: int, from_end: bool
) -> Access:
    """`x[:, ..., :, *arrays]`, with `dim` slices in front. `plain` broadcasts to that."""
    stop, middle = dim + len(arrays), np.broadcast_shapes(*(each.shape for each in arrays))
    shape, after = (*x.shape[:dim], *middle, *x.shape[stop:]), [0] * (len(x.shape) - stop)
    axes = space.axes_of(
        shape,
        (*x.strides[:dim], *[0] * len(middle), *x.strides[stop:]),
        broadcast_strides(plain, len(shape)),
        *((*broadcast_strides(each, dim + len(middle)), *after) for each in arrays),
    )
    dims = zip(arrays, x.shape[dim:], x.strides[dim:], strict=False)
    indices = [Index(each.dtype, size, stride) for each, size, stride in dims]
    return Access(axes, indices, from_end, (x.offset, plain.offset))


def along(x: Layout, plain: Layout, index: Layout, dim: int, from_end: bool) -> Access:
    """As in `gather`: `index` gives the coordinate on `dim`, and its own place the others."""
    own = (*x.strides[:dim], 0, *x.strides[dim + 1 :])
    axes = space.axes_of(index.shape, own, broadcast_strides(plain, len(own)), index.strides)
    indices = [Index(index.dtype, x.shape[dim], x.strides[dim])]
    return Access(axes, indices, from_end, (x.offset, plain.offset))


def wrapping(dtype: DType) -> str:
    """The C++ type for sums and products. Those of signed integers have unsigned ones' bits."""
    return f"u{8 * dtype.itemsize}" if dtype.kind == "i" else c_type(dtype)


def sum_dtype(dtype: DType) -> DType:
    """One in which real elements can be summed atomically."""
    return dtypes.widen_half(dtype) if dtype in dtypes.FLOATING else dtypes.uint64
