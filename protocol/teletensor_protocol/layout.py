"""Where a view's elements lie in its storage."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_protocol.limits import MAX_BYTES, MAX_RANK

Shape: TypeAlias = tuple[int, ...]

_MAX_ENUMERATED = 1 << 22


def check_shape(shape: Shape, dtype: DType) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}")
    if shape and min(shape) < 0:
        raise ValueError(f"a size is negative in {shape}")
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
        raise ValueError(f"shape {shape} of {dtype} has more bytes than an int64 can count")


def contiguous_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * (shape[dim] or 1)
    return tuple(strides)


class Layout(NamedTuple):
    """A view of a storage. The offset and strides count elements; strides may be 0 or negative."""

    dtype: DType
    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def contiguous(dtype: DType, shape: Shape) -> "Layout":
        return Layout(dtype, 0, shape, contiguous_strides(shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def start(self) -> int:
        """The bytes before the first element."""
        return self.offset * self.dtype.itemsize

    def span(self) -> tuple[int, int]:
        """The range of the storage's bytes that the view reaches."""
        if 0 in self.shape:
            return 0, 0
        first = last = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                first += (size - 1) * stride
            else:
                last += (size - 1) * stride
        return first * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    def check(self) -> int:
        """Raises ValueError unless well formed. Returns how many bytes the storage must hold."""
        check_shape(self.shape, self.dtype)
        if len(self.strides) != len(self.shape):
            raise ValueError(f"strides {self.strides} do not fit shape {self.shape}")
        start, stop = self.span()
        if start < 0:
            raise ValueError("the view starts before its storage")
        longest = max(map(abs, (self.offset, *self.strides))) * self.dtype.itemsize
        if max(stop, longest) > MAX_BYTES:
            raise ValueError(
                f"shape {self.shape} with strides {self.strides} reaches further than an int64 "
                "can count"
            )
        return stop

    def is_contiguous(self) -> bool:
        wanted = contiguous_strides(self.shape)
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return 0 in self.shape or all(size == 1 or a == b for size, a, b in steps)

    def may_overlap(self, other: "Layout") -> bool:
        (start, stop), (other_start, other_stop) = self.span(), other.span()
        return start < other_stop and other_start < stop

    def overlaps_itself(self) -> bool:
        """Whether two elements share an address. Huge interleaved views are presumed to."""
        if 0 in self.shape:
            return False
        steps = sorted((abs(s), n) for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
        reach = 0
        for stride, size in steps:
            if stride <= reach:
                break
            reach += (size - 1) * stride
        else:
            return False
        if steps[0][0] == 0 or math.prod(self.shape) > _MAX_ENUMERATED:
            return True
        addresses = np.zeros(1, np.int64)
        for stride, size in steps:
            addresses = np.add.outer(np.arange(size) * stride, addresses).ravel()
        addresses.sort()  # `np.unique` would import numpy.ma. See `imports`.
        return bool((addresses[1:] == addresses[:-1]).any())
