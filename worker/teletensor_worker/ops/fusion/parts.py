"""Values that are made in parts: by `cat`, or by a write to a slice.

A write to a slice is best done in place. But one that reads its base elsewhere, as a stencil does,
must not be, and a base that is only a fill need not exist. Then the rest of the value is written in
the same kernel, which saves a pass over all of it.
"""

from collections.abc import Container, Sequence

from teletensor_protocol.layout import contiguous_strides
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends import spaces
from teletensor_worker.backends.expression import Access, Expr, Loop, Store
from teletensor_worker.backends.spaces import Dim
from teletensor_worker.ops.fusion.tasks import Loops, loads, merged_names

_MAX_GAPS = 5
_MAX_SPREAD_NODES = 240


def spread(reader: Loops, maker: Loops) -> Loops | None:
    """An elementwise reader of all of a value, as one loop for each of the value's parts."""
    loop, (slot,) = reader.only, maker.writes
    if loop is None or loop.reduced:
        return None
    nodes = ex.walk(loop.roots)
    (load, access), *others = [(node, at) for node, at in loads(nodes) if at.slot == slot]
    dims = sorted(map(Dim, loop.shape, range(len(loop.shape))), key=lambda dim: dim.stride(access))
    loop = spaces.reshaped(loop, dims)
    dense = Access(slot, 0, contiguous_strides(loop.shape[::-1])[::-1])
    pieces = [piece.roots[0] for piece in maker.loops]
    if (
        others
        or spaces.moved(access, dims) != dense
        or loop.size != sum(piece.size for piece in maker.loops)
        or loop.roots[0].dtype.itemsize > load.dtype.itemsize
        or any(piece.dtype != load.dtype for piece in pieces)
        or len(pieces) * len(nodes) + len(ex.walk(pieces)) > _MAX_SPREAD_NODES
    ):
        return None
    loops = []
    for piece in maker.loops:
        path = spaces.follow(piece.shape, piece.stores[0].access, loop.shape)
        if path is None:
            return None
        ((window, value),) = spaces.reshaped(piece, path.own).stores
        part = spaces.reshaped(loop, path.theirs, path.origin)
        (root,) = ex.rewrite(part.roots, lambda node, _: node, {load.at(window): value})
        loops.append(spaces.collapsed(Loop(part.shape, (Store(part.stores[0].access, root),))))
    return Loops(tuple(loops), merged_names(maker.names, reader.names))


def runs_in_place(task: Loops) -> bool:
    return all(reads_only_at(loop, task.base, loop.stores[0]) for loop in task.loops)


def reads_only_at(loop: Loop, slot: int | None, store: Store) -> bool:
    """Whether each thread reads from the slot only the bytes that it would write there."""
    return all(
        (access[1:], node.dtype.itemsize) == (store.access[1:], store.value.dtype.itemsize)
        for node, access in loads(ex.walk(loop.roots))
        if access.slot == slot
    )


def as_whole(task: Loops, sizes: Sequence[int], inlined: Container[int]) -> Loops | None:
    """The same task with no base, if that is the better way. Its loop must be collapsed."""
    assert task.base is not None
    if len(task.loops) > 1 or (runs_in_place(task) and task.base not in inlined):
        return None
    (loop,) = task.loops
    ((window, value),) = loop.stores
    count, odd_bytes = divmod(sizes[task.base], value.dtype.itemsize)
    gaps = None if odd_bytes else _gaps(loop, window, count)
    if gaps is None or len(gaps) > _MAX_GAPS:
        return None
    copies = [
        Loop(shape, (Store(gap, Expr(ex.LOAD, value.dtype, access=gap._replace(slot=task.base))),))
        for shape, gap in gaps
    ]
    return Loops((loop, *copies), task.names)


def _gaps(loop: Loop, window: Access, count: int) -> list[tuple[tuple[int, ...], Access]] | None:
    """What a window leaves out of `count` elements: before it, between its runs, and after it."""
    slot, offset, strides, _ = window
    gaps: list[tuple[tuple[int, ...], Access]] = [((offset,), Access(slot, 0, (1,)))]
    reach = 1
    for axis, (size, stride) in enumerate(zip(loop.shape, strides, strict=True)):
        if size > 1 and stride < reach:
            return None
        shape = (stride - reach, size - 1, *loop.shape[axis + 1 :])
        gaps.append((shape, Access(slot, offset + reach, (1, *strides[axis:]))))
        reach += (size - 1) * stride
    gaps.append(((count - offset - reach,), Access(slot, offset + reach, (1,))))
    return [(shape, gap) for shape, gap in gaps if min(shape) > 0]
