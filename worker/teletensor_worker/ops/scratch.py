"""How much an op that works in steps should take on at once."""

import math
from collections.abc import Iterator
from contextvars import ContextVar

from teletensor_protocol.blocks import Block, blocks
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import resized
from teletensor_worker.backends.base import Backend

ALLOWANCE = 64 << 20  # What an op may take for itself when the worker's limit is used up.

# The bytes of scratch memory that the running op may take.
room = ContextVar("room", default=ALLOWANCE)

_BYTES_FOR_EACH = 64  # Enough for eight temporaries of 64 bits.


def block_size(backend: Backend) -> int:
    """In elements: few enough for a CPU's cache, or enough to fill a GPU."""
    return min(1 << (23 if backend.name == "cupy" else 18), room.get() // _BYTES_FOR_EACH)


def along(shape: Shape, dim: int, limit: int) -> Iterator[list[Block]]:
    """Covers a shape that is not empty with tiles of at most `limit` elements.

    Each list has the tiles of one bundle of lines, in their order along `dim`.
    """
    length, neighbours = shape[dim], min(math.prod(shape[dim + 1 :]), limit)
    lines = max(limit // length, neighbours)
    step = max(limit // lines, 1)
    for block in blocks(resized(shape, dim, 1), lines):
        starts = range(0, length, step)
        yield [(*block[:dim], slice(at, at + step), *block[dim + 1 :]) for at in starts]
