"""Chooses a pooling kernel and its launch, from shapes and strides alone.

The structs built here are declared in `pooling.cuh`.
"""

import functools
import math
from enum import Enum
from typing import NamedTuple

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.cuda.divisor import divisor, struct
from teletensor_worker.backends.cuda.kernel import Kernel, c_type

THREADS = 256
MAX_TEAM = 1024

# A window is compiled in while the unrolled code stays within a thread's registers.
MAX_COMPILED_STEP = 8  # stride and dilation
MAX_COMPILED_CELLS = 81  # forward: in one window
MAX_HELD_CELLS = 72  # forward: under a strip of several windows
MAX_COMPILED_WINDOWS = 100  # backward: over one strip

LOADS_IN_FLIGHT = 16  # Windows that share no rows are put in strips only to reach this.
FORWARD_ROWS = 4
BACKWARD_ROWS = 8

# Threads share a window of this many cells if its neighbours are this far away, or in other planes:
# with a window each, a warp's loads would be scattered too widely.
MIN_SHARED_CELLS = 32
MIN_SHARED_STRIDE = 6
CELLS_PER_MEMBER = 4

# With channels last, a warp takes this many columns of windows from each channel.
MIN_INTERLEAVED_CHANNELS = 8
FORWARD_GROUP = 8
INDEXED_GROUP = 16  # With indices to write too, longer stores count for more than wider loads.
BACKWARD_GROUP = 8

Shape = tuple[int, ...]
Pair = tuple[int, int]


class Op(Enum):
    """A forward op. The value is its struct in the kernels."""

    MAX = "Max"
    AVERAGE = "Average"
    STOCHASTIC = "Stochastic"
    STOCHASTIC_MEAN = "StochasticMean"


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    count_padding: bool = False


class Operand(NamedTuple):
    strides: Shape  # in bytes
    dtype: DType


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    args: tuple[object, ...]  # what follows the arrays


class Strides(NamedTuple):
    """In elements."""

    image: int = 0
    channel: int = 0
    row: int = 0
    column: int = 0

    def reach(self, *shape: int) -> int:
        return sum((size - 1) * abs(stride) for size, stride in zip(shape, self, strict=True))


class Axis(NamedTuple):
    size: int
    pooled: int
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def whole(self) -> bool:
        """There is one window, and it is exactly the input."""
        return (self.pooled, self.kernel, self.padding, self.dilation) == (1, self.size, 0, 1)

    def lines_under(self, windows: int) -> int:
        """How many rows or columns this many neighbouring windows read."""
        steps = range(0, self.span, self.dilation)
        return len({window * self.stride + step for window in range(windows) for step in steps})

    def windows_over(self, cells: int) -> int:
        """How many windows the backward kernel tries for a run of this many cells."""
        return (self.span - 1) // self.stride + (cells - 1) // self.stride + 1

    def c_type(self, bits: int) -> str:
        return f"Axis<i{bits}, {self.kernel}, {self.stride}, {self.dilation}>"


class Layout(NamedTuple):
    images: int
    channels: int
    down: Axis
    across: Axis
    count_padding: bool
    pitch: int
    input: Strides
    extra: Strides

    @property
    def small_steps(self) -> bool:
        axes = self.down, self.across
        return all(max(axis.stride, axis.dilation) <= MAX_COMPILED_STEP for axis in axes)

    @property
    def channels_last(self) -> bool:
        closer = 0 < abs(self.input.channel) < abs(self.input.column)
        return closer and self.channels >= MIN_INTERLEAVED_CHANNELS

    def bits(self, input_plane: Pair) -> int:
        """The width of an index. Kernels also compute indices a strip or a team past the edges."""
        down, across, planes = self.down, self.across, (self.images, self.channels)
        height, width = (max(axis.size, axis.pooled) + axis.padding for axis in (down, across))
        overhang = down.span + down.stride + BACKWARD_ROWS * MAX_COMPILED_STEP
        largest = max(
            math.prod(planes) * height * width * (2 if self.channels_last else 1),
            (down.size + overhang) * across.size + across.span + across.stride,
            CELLS_PER_MEMBER * MAX_TEAM * max(down.dilation, across.dilation),
            self.input.reach(*planes, *input_plane),
            self.extra.reach(*planes, down.pooled, across.pooled),
        )
        return 32 if largest < 2**30 else 64

    def packed(self, strips: int, columns: int, group: int, bits: int) -> tuple[int, object]:
        """The number of strips in all, and the kernels' `Layout`."""
        group = min(group, columns) if self.channels_last else columns
        digits = group, -(-columns // group), strips, self.channels
        items = self.images * math.prod(digits)
        fields = [items, self.channels_last, *(f for size in digits for f in divisor(size, bits))]
        for axis in self.down, self.across:
            fields += axis.size, axis.pooled, axis.padding, axis.padding * self.count_padding
            fields += axis.span, *divisor(axis.stride, bits), *divisor(axis.dilation, bits)
        return items, struct([*fields, self.pitch, *self.input, *self.extra], bits)


def _strides(operand: Operand | None) -> Strides:
    if operand is None:
        return Strides()
    return Strides(*(stride // operand.dtype.itemsize for stride in operand.strides))


def _layout(
    shape: Shape, pooled: Shape, window: Window, input: Operand, extra: Operand | None
) -> Layout:
    images, channels, height, width = shape
    down, across = map(Axis, shape[2:], pooled[2:], *window[:4])
    layout = Layout(
        images, channels, down, across, window.count_padding, width, *map(_strides, (input, extra))
    )
    if height == 1 and down.whole and not layout.channels_last:
        # One-dimensional pooling would leave all but one row of each strip idle, so the channels
        # stand in for rows. A pitch of 0 keeps them out of the indices.
        first, second = (Strides(s.image, 0, s.channel, s.column) for s in layout[-2:])
        down = Axis(channels, channels, 1, 1)
        return layout._replace(channels=1, down=down, pitch=0, input=first, extra=second)
    return layout


@functools.lru_cache(maxsize=1024)
def forward(
    op: Op,
    indices: bool,
    shape: Shape,
    pooled: Shape,
    window: Window,
    x: Operand,
    uniform: Operand | None,
    multiprocessors: int,
) -> Plan:
    """The launch that pools an input of `shape` to `pooled`, which is not empty."""
    layout = _layout(shape, pooled, window, x, uniform)
    down, across = layout.down, layout.across
    bits = layout.bits((down.size, across.size))
    types = f"{op.value}, {str(indices).lower()}, {c_type(x.dtype)}, i{bits}"
    cells, group = down.kernel * across.kernel, INDEXED_GROUP if indices else FORWARD_GROUP
    whole_plane = down.whole and across.whole
    shared = cells >= MIN_SHARED_CELLS and (whole_plane or across.stride >= MIN_SHARED_STRIDE)

    if layout.small_steps and cells <= MAX_COMPILED_CELLS and not shared:
        most_cells = MAX_HELD_CELLS if down.span > down.stride else LOADS_IN_FLIGHT
        rows = FORWARD_ROWS
        while rows > 1 and down.lines_under(rows) * across.kernel > most_cells:
            rows //= 2
        items, packed = layout.packed(-(-down.pooled // rows), across.pooled, group, bits)
        axes = f"{down.c_type(bits)}, {across.c_type(bits)}"
        kernel = Kernel("pooling_forward.cu", f"pool_strips<{types}, {axes}, {rows}>")
        return Plan(kernel, -(-items // THREADS), THREADS, (packed,))

    if whole_plane and layout.input.row == across.size * layout.input.column:
        # As one long row, a plane is dealt out evenly whatever its width.
        layout = layout._replace(down=Axis(1, 1, 1, 1), across=Axis(cells, 1, cells, cells))
    items, packed = layout.packed(down.pooled, across.pooled, group, bits)
    size, wide = (0, 0) if op is Op.STOCHASTIC else _team(layout, items, multiprocessors)
    threads = 1 << size if 1 << size > 32 else THREADS
    kernel = Kernel("pooling_forward.cu", f"pool_teams<{types}>")
    return Plan(kernel, -(-(items << size) // threads), threads, (packed, struct([size, wide], 32)))


def _log2(number: int) -> int:
    return max(number, 1).bit_length() - 1


def _team(layout: Layout, windows: int, multiprocessors: int) -> Pair:
    """How many threads share a window, in all and across, as powers of two.

    They are as few as will coalesce the loads and fill the GPU, since merging is not free.
    """
    down, across = layout.down, layout.across
    most_across = _log2(across.kernel // CELLS_PER_MEMBER)
    apart = across.stride >= MIN_SHARED_STRIDE or across.pooled == 1
    to_coalesce = min(most_across, 5) if apart and not layout.channels_last else 0
    to_fill = _log2(min(2048 * multiprocessors // windows, MAX_TEAM))
    size = min(max(to_coalesce, to_fill), most_across + _log2(down.kernel))
    return size, min(size, most_across)


@functools.lru_cache(maxsize=1024)
def backward(
    shape: Shape, pooled: Shape, window: Window, grad: Operand, indices: Operand | None
) -> Plan:
    """The launch that spreads a gradient of shape `pooled` over `shape`, which is not empty."""
    layout = _layout(shape, pooled, window, grad, indices)
    down, across = layout.down, layout.across
    if down.whole and across.whole and down.size * across.size >= MIN_SHARED_CELLS:
        # A lone window's stride means nothing, but with a short one every cell would look for
        # overlapping windows.
        down, across = (axis._replace(stride=axis.kernel) for axis in (down, across))
        layout = layout._replace(down=down, across=across)
    bits = layout.bits((down.pooled, across.pooled))
    rows = BACKWARD_ROWS // down.stride * down.stride
    windows = down.windows_over(rows) * across.windows_over(1)
    if layout.small_steps and windows <= MAX_COMPILED_WINDOWS:
        axes = f"{down.c_type(bits)}, {across.c_type(bits)}"
        lead = down.padding % down.stride  # So that strips start where windows do.
    else:
        # Even here it pays to compile in that there is no dilation, which is usual.
        axis = f"Axis<i{bits}, 0, 0, {int(window.dilation == (1, 1))}>"
        axes, rows, lead = f"{axis}, {axis}", BACKWARD_ROWS, 0
    strips = -(-(lead + down.size) // rows)
    items, packed = layout.packed(
        strips, across.size, min(BACKWARD_GROUP * across.stride, 32), bits
    )
    types = f"{str(indices is not None).lower()}, {c_type(grad.dtype)}, i{bits}"
    kernel = Kernel("pooling_backward.cu", f"gather_gradients<{types}, {axes}, {rows}>")
    return Plan(kernel, -(-items // THREADS), THREADS, (packed,))
