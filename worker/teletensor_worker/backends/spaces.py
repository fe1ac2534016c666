"""Changes the coordinates of a loop without changing what it computes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from teletensor_protocol.layout import Shape
from teletensor_worker.backends.expression import LOAD, Access, Loop, Store, walk


class Dim(NamedTuple):
    """A new dimension, one step along which is `step` steps along the old `axis`."""

    size: int
    axis: int
    step: int = 1

    def stride(self, access: Access) -> int:
        return self.step and self.step * access.strides[self.axis]


def accesses(loop: Loop) -> list[Access]:
    """All of a loop's accesses, starting with the one that moves the most bytes."""
    nodes = [node for node in walk(loop.roots) if node.access]
    stored = [(store.access, store.value.dtype.itemsize) for store in loop.stores]
    read = [(node.access, node.dtype.itemsize * (node.op == LOAD)) for node in nodes if node.access]
    # Without a reduction, threads must follow the store: partial writes cost the most.
    if not loop.reduced:
        read = [(access, 0) for access, _ in read]
    weights = {a: (a.count(loop.shape), size) for a, size in [*stored, *read]}
    return sorted(weights, key=lambda a: (weights[a][1] > 0, weights[a]), reverse=True)


def _collapse(shape: Shape, reduced: frozenset[int], followed: Sequence[Access]) -> list[Dim]:
    """As few dimensions as the accesses allow, in the order of the first one's strides."""
    strides = list(dict.fromkeys(access.strides for access in followed))
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    axes.sort(key=lambda axis: [abs(each[axis]) or math.inf for each in strides])
    dims: list[Dim] = []
    for axis in axes:
        size, inner, _ = dims[-1] if dims else (0, axis, 1)
        lines_up = all(each[axis] == each[inner] * size for each in strides)
        if dims and lines_up and (axis in reduced) == (inner in reduced):
            dims[-1] = Dim(size * shape[axis], inner)
        else:
            dims.append(Dim(shape[axis], axis))
    return dims


def moved(access: Access, dims: Sequence[Dim], origin: Iterable[tuple[int, int]] = ()) -> Access:
    """The access in new dimensions, which start at the old (axis, coordinate) pairs of `origin`."""
    offset = access.offset + sum(access.strides[axis] * start for axis, start in origin)
    return Access(access.slot, offset, tuple([dim.stride(access) for dim in dims]), access.skew)


def reshaped(loop: Loop, dims: Sequence[Dim], origin: Sequence[tuple[int, int]] = ()) -> Loop:
    if not origin and [*dims] == [Dim(size, axis) for axis, size in enumerate(loop.shape)]:
        return loop
    loop = loop.rewritten(lambda node, access: node.at(moved(access, dims, origin)))
    return Loop(
        tuple(dim.size for dim in dims),
        tuple(Store(moved(access, dims, origin), value) for access, value in loop.stores),
        frozenset(at for at, dim in enumerate(dims) if dim.step and dim.axis in loop.reduced),
        loop.effects,
    )


def collapsed(loop: Loop) -> Loop:
    """The same loop over as few dimensions as possible, but at least one, fastest first."""
    return reshaped(loop, _collapse(loop.shape, loop.reduced, accesses(loop)) or [Dim(1, 0, 0)])


class Path(NamedTuple):
    # The reader's dimensions, split where they cross from one of the value's to the next.
    own: list[Dim]
    theirs: list[Dim]  # The same, as steps in the value's dimensions.
    origin: list[tuple[int, int]]


def follow(shape: Shape, access: Access, sizes: Shape) -> Path | None:
    """Where an access goes among the coordinates of a dense value. Sizes come fastest first."""
    units, starts, rest = [1], [], access.offset
    for size in sizes:
        rest, start = divmod(rest, size)
        starts.append(start)
        units.append(units[-1] * size)
    lowest, highest = starts.copy(), starts.copy()
    path = Path([], [], [(axis, start) for axis, start in enumerate(starts) if start])
    for own_axis, (count, stride) in enumerate(zip(shape, access.strides, strict=True)):
        own_step = 1
        while True:
            axis = max(at for at in range(len(sizes)) if units[at] <= max(abs(stride), 1))
            step, misfit = divmod(stride, units[axis])
            run = count if (count - 1) * abs(step) < sizes[axis] else sizes[axis] // abs(step)
            if misfit or count % max(run, 1) or (run < count and run * abs(step) != sizes[axis]):
                return None
            path.own.append(Dim(run, own_axis, own_step))
            path.theirs.append(Dim(run, axis, step))
            (highest if step > 0 else lowest)[axis] += (run - 1) * step
            if run == count:
                break
            count, stride, own_step = count // run, stride * run, own_step * run
    is_inside = min(lowest) >= 0 and all(map(int.__lt__, highest, sizes))
    return path if is_inside else None
