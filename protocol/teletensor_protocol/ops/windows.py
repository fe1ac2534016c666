"""Cuts pooling or a convolution along a dimension that has windows.

The op runs unchanged on a run of cells that starts a whole number of strides in. Windows that then
see padding where there is none lie outside the part of the result that is kept.
"""

from typing import Any, NamedTuple, Self

from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.table import Attrs


class Windows(NamedTuple):
    """Along a dimension of `size` cells. Number `j` has `reach` from `j * stride - padding` on."""

    size: int
    reach: int
    stride: int
    padding: int
    ceil_mode: bool

    @classmethod
    def of(cls, size: int, kernel: Shape, attrs: Attrs, at: int) -> Self:
        """`at` counts among the dimensions that have windows."""
        dilation = attrs["dilation"][at] if "dilation" in attrs else 1
        padding = attrs["padding"][at] if "padding" in attrs else 0
        reach = dilation * (kernel[at] - 1) + 1
        return cls(size, reach, attrs["stride"][at], padding, attrs.get("ceil_mode", False))

    def made_of(self, cells: range) -> range:
        """Those that the op makes of a run of cells, by their numbers in the whole."""
        slack = len(cells) + 2 * self.padding - self.reach
        count = (slack + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        count -= self.ceil_mode and (count - 1) * self.stride >= len(cells) + self.padding
        return range(cells.start // self.stride, cells.start // self.stride + count)

    def first_from(self, cell: int) -> int:
        """The first that starts at `cell` or later."""
        return -(-(cell + self.padding) // self.stride)

    def cells_for_windows(self, wanted: range) -> range:
        """A run on which the `wanted` windows come out as they do on the whole."""
        start = self._start_before(wanted.start)
        if wanted.stop >= len(self.made_of(range(self.size))):
            return range(start, self.size)
        last = max((wanted.stop - 1) * self.stride - self.padding, start)
        return range(start, min(last + self.reach, self.size))

    def cells_for_gradients(self, wanted: range) -> range:
        """A run on which the backward pass gives the `wanted` cells what it does on the whole."""
        count = len(self.made_of(range(self.size)))
        first = min(self.first_from(wanted.start - self.reach + 1), wanted.start // self.stride)
        start = self._start_before(min(first, count - 1))
        return range(start, min(wanted.stop + self.reach, self.size))

    def _start_before(self, window: int) -> int:
        cell = max(min(window * self.stride - self.padding, self.size - 1), 0)
        return cell - cell % self.stride


# Pooling's indices count `h * W + w`. These turn those of a whole plane into those of the part that
# has `cells` along its dimension `at`, and back. They take tensors and arrays alike.


def indices_from(indices: Any, at: int, cells: range, width: int) -> Any:
    if at == 0:
        return indices + cells.start * width
    return indices + (indices // len(cells) * (width - len(cells)) + cells.start)


def indices_into(indices: Any, at: int, cells: range, width: int) -> Any:
    """One that lies outside the part is outside each of its windows too."""
    if at == 0:
        return indices - cells.start * width
    column = indices % width - cells.start
    is_inside = (column >= 0) & (column < len(cells))
    return (indices // width * len(cells) + column + 1) * is_inside - 1
