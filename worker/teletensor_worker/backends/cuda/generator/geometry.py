"""Chooses which thread computes what. The constants were tuned on an H100.

    vector   `width` neighbours along the fastest dimension, which load or store as one
    tile     `depth` vectors, all of which a thread loads before it uses any
    lanes    the threads of a block that share a group
    across   how many neighbouring threads take neighbouring groups, between one lane and the next
    parts    the blocks that share a group; if there are several, a second kernel merges them

Loops come here collapsed, so dimension 0 is the fastest.
"""

import math
from typing import NamedTuple

from teletensor_worker.backends.cuda.kernel import VECTOR_BYTES
from teletensor_worker.backends.expression import LOAD, REDUCE, Access, Expr, Loop, varying, walk
from teletensor_worker.backends.spaces import Dim, reshaped

THREADS = 256
MAX_THREADS = 1024
WARP = 32

_BYTES_IN_FLIGHT = 64  # For each thread. With fewer, the memory waits for requests.
_MAX_ELEMENTS = 32  # In a tile, over all its operands, so that they stay in registers.
_MIN_ELEMENTS = 4
_MAX_DEPTH = 8
_LIGHT_WORK = 24  # Instructions for a vector, which one load's wait can hide.
_MAX_COLUMNS = 4  # Each of a vector's groups has accumulators of its own.
_MAX_UNROLLED = 1500  # A tile's instructions, which bound the time that compiling takes.
_BUSY_THREADS = 1024  # On each multiprocessor.
_BLOCKS_IN_PARTS = 6  # Likewise. It is a whole number of waves, whether two, three or six fit.
_TILES_WORTH_A_MERGE = 8  # A thread with fewer is done before a second kernel would be.
_MIN_STORED_BYTES = 32  # By a row's lanes at once. Memory takes less as slowly as a whole sector.
_MIN_RAGGED_ROW = 192
_LONGEST_ROW = 1 << 15
_LONGEST_COLUMN = 64
_SMALL = 1 << 16

_SQUARE_SIDE = 64
_SQUARE_BYTES = 44 * 1024


class Square(NamedTuple):
    """A block's patch of two dimensions. Transposed operands cross it in shared memory."""

    axis: int  # The one along which those operands lie. The other is 0.
    along: int  # Its side along dimension 0.
    down: int  # Its side along `axis`.
    width: int  # Of the vectors in which it is filled.
    loads: tuple[Expr, ...]


class Geometry(NamedTuple):
    loop: Loop
    width: int
    depth: int
    threads: int = THREADS
    lanes: int = 1
    across: int = 1
    parts: int = 1
    square: Square | None = None
    # If rows differ in alignment: the access that decides where each one's vectors start.
    lead: Access | None = None

    def count(self, axis: int) -> int:
        """The vectors, or else the elements, along a dimension."""
        if axis:
            return self.loop.shape[axis]
        return (self.loop.shape[0] - (self.width - 1 if self.lead else 0)) // self.width

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.loop.shape)) if axis not in self.loop.reduced]

    @property
    def groups(self) -> int:
        """In vectors, if those lie across groups. Without a reduction, each element is a group."""
        return math.prod(map(self.count, self.kept))

    @property
    def length(self) -> int:
        """Of a group, in vectors if those lie along it."""
        return math.prod(map(self.count, self.loop.reduced))

    @property
    def columns(self) -> int:
        """How many groups a thread has at once."""
        return 1 if 0 in self.loop.reduced else self.width

    @property
    def batches(self) -> int:
        """How many blocks it takes to cover every group once."""
        return ceil_div(self.groups, self.threads // self.lanes)

    @property
    def tiles(self) -> int:
        """How many each thread of a reduction takes."""
        return ceil_div(self.length, self.lanes * self.depth * self.parts)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def is_aligned(access: Access, width: int, axis: int = 0) -> bool:
    """Whether every vector along `axis` is one aligned run of memory."""
    others = (stride for at, stride in enumerate(access.strides) if at != axis)
    starts = (access.offset + access.skew, *others)
    return access.strides[axis] == 1 and not any(start % width for start in starts)


def is_congruent(access: Access, other: Access, width: int) -> bool:
    """Whether one is aligned wherever the other is."""
    gap = access.offset + access.skew - other.offset - other.skew
    pairs = zip(access.strides[1:], other.strides[1:], strict=True)
    return access.strides[0] == 1 and not any(x % width for x in (gap, *(a - b for a, b in pairs)))


def is_banded_by(loop: Loop, access: Access) -> bool:
    """Whether an elementwise loop reads the same run again and again, as it does a bias.

    Then a thread's vectors are a whole number of runs apart, so that it loads its part only once.
    """
    strides = access.strides
    return not loop.reduced and len(strides) > 1 and strides[0] != 0 and not any(strides[1:])


def passes(loop: Loop) -> int:
    """How often a reduction must go over each group."""
    return max(store.value.phase + loop.is_per_element(store) for store in loop.stores)


def suits_one_block(loop: Loop, multiprocessors: int) -> bool:
    """Whether a block can have whole groups to itself, and go over them again, at little loss."""
    length = math.prod(loop.shape[axis] for axis in loop.reduced)
    groups = loop.size // length
    if 0 in loop.reduced:
        return length <= _LONGEST_ROW or groups >= 2 * multiprocessors
    return length <= _LONGEST_COLUMN or loop.size <= _SMALL


class _Operands:
    """What a loop reads and writes for each element."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.nodes = walk(loop.roots)
        inner = loop.reduced or range(len(loop.shape))
        self.loads = [
            (node, node.access)
            for node in self.nodes
            if node.op == LOAD and node.access and any(node.access.strides[at] for at in inner)
        ]
        self.stores = [(value, access) for access, value in loop.stores if access.strides[0]]
        self.cost = 1 + sum(node.cost for node in varying(self.nodes, inner))
        moving = [(node, access) for node, access in self.loads if access.strides[0]]
        # Stores must be aligned, and a reduction's main input. Others can go one by one.
        self.strict = [access for _, access in self.stores]
        if loop.reduced and moving:
            self.strict.append(max((a for _, a in moving), key=lambda a: a.count(loop.shape)))
        # A broadcast operand comes from the cache, so its vector may take two loads.
        self.widest = min(
            (
                VECTOR_BYTES * (1 + (access.count(loop.shape) < loop.size)) // node.dtype.itemsize
                for node, access in moving + self.stores
            ),
            default=4,
        )
        while self.widest > 1 and self.widest * self.cost > _MAX_UNROLLED:
            self.widest //= 2  # So much arithmetic hides narrow loads.

    def width(self, size: int, most: int = VECTOR_BYTES) -> int:
        width = min(most, self.widest)
        while width > 1 and (size % width or not all(is_aligned(a, width) for a in self.strict)):
            width //= 2
        return width

    def depth(self, width: int, in_flight: int = _BYTES_IN_FLIGHT) -> int:
        """Enough to keep the memory busy."""
        shape = self.loop.shape
        streamed = [node for node, access in self.loads if access.count(shape) == self.loop.size]
        nbytes = width * sum(node.dtype.itemsize for node in streamed) or VECTOR_BYTES
        return min(ceil_div(in_flight, nbytes), _MAX_DEPTH, self.deepest(width))

    def deepest(self, width: int) -> int:
        """As many as registers, and the time to compile, allow."""
        accesses = [access for _, access in self.loads if not is_banded_by(self.loop, access)]
        held = sum(width if access.strides[0] else 1 for access in accesses)
        fits = 2 * _MAX_ELEMENTS // max(held, 2 * width)
        return max(1, min(fits, _MAX_UNROLLED // (width * self.cost)))


def elementwise(loop: Loop, multiprocessors: int) -> list[Geometry]:
    """One geometry, or two if a long run of elements ends in a partial vector."""
    operands, size = _Operands(loop), loop.shape[0]
    # While each element can have a thread, one kernel serves every size and alignment as well.
    is_small = loop.size <= _BUSY_THREADS * multiprocessors
    widest = 1 if is_small else operands.width(0)
    if len(loop.shape) == 1 and (tail := size % widest):
        body = reshaped(loop, [Dim(size - tail, 0)])
        rest = reshaped(loop, [Dim(tail, 0)], [(0, size - tail)])
        return [*elementwise(body, multiprocessors), Geometry(rest, 1, 1)]
    width = operands.width(size, widest)
    if square := _square(operands, width):
        return [
            Geometry(loop, width, square.along * square.down // (THREADS * width), square=square)
        ]
    is_large = loop.size // width >= 2 * _BUSY_THREADS * multiprocessors
    return [Geometry(loop, width, _elementwise_depth(operands, width) if is_large else 1)]


def _elementwise_depth(operands: _Operands, width: int) -> int:
    """Short-lived threads keep the card's accesses close together, which the memory likes."""
    loop = operands.loop
    if any(is_banded_by(loop, access) for _, access in operands.loads):
        return operands.depth(width)
    has_arithmetic = width * operands.cost > _LIGHT_WORK or (width > 1 and len(loop.shape) > 1)
    depth = operands.depth(width, VECTOR_BYTES * (1 + has_arithmetic))
    return max(depth, min(_MIN_ELEMENTS // width, operands.deepest(width)))


def _square(operands: _Operands, width: int) -> Square | None:
    shape = operands.loop.shape
    crossing = [
        (node, access, access.strides.index(1, 1))
        for node, access in operands.loads
        if abs(access.strides[0]) > 1 and 1 in access.strides
    ]
    if not crossing:
        return None
    axis = max(crossing, key=lambda each: each[1].count(shape))[2]
    staged = {node: access for node, access, along in crossing if along == axis}
    itemsizes = [node.dtype.itemsize for node in staged]
    area = _SQUARE_SIDE**2
    while area >= THREADS * width:
        down = min(power_of_two(shape[axis]), _SQUARE_SIDE)
        along = min(power_of_two(shape[0]), area // down)
        down = min(power_of_two(shape[axis]), area // along)
        fits = along * (down + 1) * sum(itemsizes) <= _SQUARE_BYTES
        if fits and along >= width and along * down >= THREADS * width:
            fill = min(VECTOR_BYTES // max(itemsizes), along * down // THREADS)
            while fill > 1 and (
                shape[axis] % fill or not all(is_aligned(a, fill, axis) for a in staged.values())
            ):
                fill //= 2
            return Square(axis, along, down, fill, tuple(staged))
        area //= 2
    return None  # The patches would be so small that the cache does as well.


def reduction(loop: Loop, multiprocessors: int) -> Geometry:
    operands = _Operands(loop)
    busy = _BUSY_THREADS * multiprocessors
    is_whole = passes(loop) > 1 or loop.shares > 0  # One block must have all of a group.
    geometry = (_by_rows if 0 in loop.reduced else _by_columns)(operands, busy, is_whole)
    if is_whole or geometry.tiles < _TILES_WORTH_A_MERGE:
        return geometry
    parts = min(_BLOCKS_IN_PARTS * multiprocessors // geometry.batches, geometry.tiles // 4)
    return geometry._replace(parts=max(parts, 1))


def _by_rows(operands: _Operands, busy: int, is_whole: bool) -> Geometry:
    loop, strict, lead = operands.loop, operands.strict, None
    width = operands.width(loop.shape[0])
    is_one_run = loop.reduced == {0} and loop.shape[0] >= _MIN_RAGGED_ROW and not loop.shares
    if (
        width < operands.widest <= VECTOR_BYTES
        and is_one_run
        and strict
        and all(is_congruent(a, strict[0], operands.widest) for a in strict)
    ):
        width, lead = operands.widest, strict[0]
    alone = Geometry(loop, width, operands.depth(width), lead=lead)
    length, depth = alone.length, alone.depth
    if is_whole:  # Rows that fit in registers are read once.
        depth = max(depth, min(operands.deepest(width), ceil_div(length, THREADS)))
    elif length > depth * WARP:  # A warp merges with no barrier.
        depth *= 2
    lanes = power_of_two(max(ceil_div(length, depth), 2 * width if lead else 1))
    stored = width * min((value.dtype.itemsize for value, _ in operands.stores), default=32)
    while lanes < length and (
        alone.groups * lanes < busy // 2
        # Lanes with fewer elements would lose more in merging than whole sectors gain.
        or (lanes * stored < _MIN_STORED_BYTES and lanes * _MIN_ELEMENTS < length * width)
    ):
        lanes *= 2
    lanes = min(lanes, MAX_THREADS if is_whole else THREADS)
    needed = ceil_div(length, lanes)
    if is_whole and needed <= depth:
        depth = needed
    else:  # With few registers two of the largest blocks fit, so one loads as the other merges.
        depth = min(needed, alone.depth if lanes < MAX_THREADS else operands.depth(width, 32))
    return alone._replace(depth=depth, lanes=lanes, threads=max(lanes, THREADS))


def _by_columns(operands: _Operands, busy: int, is_whole: bool) -> Geometry:
    width = operands.width(operands.loop.shape[0], _MAX_COLUMNS)
    accumulators = sum(node.op == REDUCE for node in operands.nodes)
    depth = max(operands.depth(width), _MAX_DEPTH // max(len(operands.loads), accumulators, 2))
    alone = Geometry(operands.loop, width, depth)
    across = min(power_of_two(alone.groups), WARP)
    lanes = min(power_of_two(ceil_div(alone.length, depth)), THREADS // across)
    if not is_whole:  # Lanes cost a merge, so there are only as many as keep the card busy.
        lanes = min(lanes, power_of_two(ceil_div(busy, alone.groups)))
    depth = min(depth, ceil_div(alone.length, lanes))
    return alone._replace(depth=depth, lanes=lanes, across=across)
