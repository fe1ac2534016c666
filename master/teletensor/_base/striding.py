"""The arithmetic of views: from one layout to another, with no data in sight."""

from typing import TypeAlias

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout, Shape, check_shape, contiguous_strides

# A basic index with no Ellipsis: one in-range, non-negative int or one slice for every dimension,
# and None for each new one.
Key: TypeAlias = tuple[int | slice | None, ...]

ALL = slice(None)  # Any such slice is right in a key, and this one is quickest.


def index(layout: Layout, key: Key) -> Layout:
    dtype, offset, sizes, steps = layout
    shape, strides, dim = [], [], 0
    for item in key:
        if item is None:
            shape.append(1)
            strides.append(sizes[dim] * steps[dim] if dim < len(sizes) else 1)
            continue
        size, stride = sizes[dim], steps[dim]
        dim += 1
        if item is ALL:
            shape.append(size)
            strides.append(stride)
        elif isinstance(item, slice):
            picked = range(size)[item]
            offset += max(picked.start, 0) * stride
            shape.append(len(picked))
            # A step past the end picks one element at most, and must not overflow the stride.
            strides.append(stride * picked.step if abs(picked.step) <= size else stride)
        else:
            offset += item * stride
    if len(shape) > dim:  # No size can have grown, but the rank has.
        check_shape(tuple(shape), dtype)
    return tuple.__new__(Layout, (dtype, max(offset, 0), tuple(shape), tuple(strides)))


def permute(layout: Layout, dims: Shape) -> Layout:
    shape, strides = (tuple([old[dim] for dim in dims]) for old in (layout.shape, layout.strides))
    return Layout(layout.dtype, layout.offset, shape, strides)


def expand(layout: Layout, shape: Shape) -> Layout:
    added = len(shape) - len(layout.shape)
    old = zip(layout.shape, layout.strides, shape[added:], strict=True)
    strides = (0,) * added + tuple(stride if size == new else 0 for size, stride, new in old)
    return Layout(layout.dtype, layout.offset, shape, strides)


def diagonal(layout: Layout, offset: int, rows: int, columns: int) -> Layout:
    dtype, start, shape, strides = layout
    down, across = max(-offset, 0), max(offset, 0)
    length = max(min(shape[rows] - down, shape[columns] - across), 0)
    if length:
        start += down * strides[rows] + across * strides[columns]
    kept = [dim for dim in range(len(shape)) if dim not in (rows, columns)]
    _, _, kept_shape, kept_strides = permute(layout, tuple(kept))
    step = strides[rows] + strides[columns]
    return Layout(dtype, start, (*kept_shape, length), (*kept_strides, step))


def unfold(layout: Layout, dim: int, size: int, step: int) -> Layout:
    shape, strides = [*layout.shape, size], [*layout.strides, layout.strides[dim]]
    shape[dim] = (shape[dim] - size) // step + 1
    strides[dim] *= step
    return Layout(layout.dtype, layout.offset, tuple(shape), tuple(strides))


def part(layout: Layout, which: int) -> Layout:
    """The real (0) or the imaginary (1) halves of complex elements."""
    strides = tuple(2 * stride for stride in layout.strides)
    return Layout(dtypes.real_part(layout.dtype), 2 * layout.offset + which, layout.shape, strides)


def view(layout: Layout, shape: Shape) -> Layout | None:
    """Each run of dimensions whose strides line up can be cut anew; a cut across runs cannot."""
    if shape == layout.shape:
        return layout
    if layout.is_contiguous():
        return Layout(layout.dtype, layout.offset, shape, contiguous_strides(shape))
    runs: list[tuple[int, int]] = []  # (length, stride), outermost first
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    strides = []
    left, stride = runs.pop()
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return Layout(layout.dtype, layout.offset, shape, tuple(reversed(strides)))


def resize(layout: Layout, shape: Shape, strides: Shape | None) -> Layout:
    """Torch's raw resize: a missing or negative stride is filled in from the back."""
    check_shape(shape, layout.dtype)
    given = (-1,) * len(shape) if strides is None else strides
    if len(given) != len(shape):
        raise ValueError(f"strides {given} do not fit size {shape}")
    if shape == layout.shape and all(
        new < 0 or new == old for new, old in zip(given, layout.strides, strict=True)
    ):
        return layout
    filled = list(given)
    for dim in reversed(range(len(shape))):
        if filled[dim] < 0:
            filled[dim] = 1 if dim == len(shape) - 1 else max(shape[dim + 1], 1) * filled[dim + 1]
    return Layout(layout.dtype, layout.offset, shape, tuple(filled))
