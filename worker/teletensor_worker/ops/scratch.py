"""How much an op that works in steps should take on at once."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

from teletensor_protocol.blocks import Block, blocks, runs
from teletensor_protocol.layout import Shape
from teletensor_protocol.limits import format_size
from teletensor_protocol.ops.rules import resized
from teletensor_worker.backends.base import Backend
from teletensor_worker.errors import NoRoomError
from teletensor_worker.runtime.memory import Budget

# What an op may plan to take beyond the limit. The promise is 64 MiB, and its plans are rough.
ALLOWANCE = 48 << 20

_BYTES_FOR_EACH = 64  # Enough for eight temporaries of 64 bits.


class Room:
    """The scratch memory that the running op may take. A process has one worker, and so one."""

    def __init__(self) -> None:
        self.budget = Budget("the worker", 0)
        self.is_strict = False
        self._share: ContextVar[int | None] = ContextVar("share", default=None)

    def get(self) -> int:
        """In bytes."""
        return self._share.get() or self.unused() + ALLOWANCE

    def unused(self) -> int:
        return max(self.budget.limit - self.budget.used - self.budget.cached, 0)

    def claim(self, nbytes: int) -> None:
        """For scratch memory that cannot be made smaller."""
        if self.budget.cached and nbytes > self.get():
            self.budget.make_way(nbytes)
        if self.is_strict and nbytes > self.get():
            raise NoRoomError(
                f"out of memory: this cannot work in tiles and needs about {format_size(nbytes)} "
                f"of scratch memory, and --strict-memory leaves {format_size(self.get())}, since "
                f"the worker uses {self.budget.used} of the {self.budget.limit} bytes allowed"
            )

    @contextlib.contextmanager
    def shrunk_to(self, nbytes: int) -> Iterator[None]:
        """For the parts of an op that keeps the rest for itself."""
        token = self._share.set(nbytes)
        try:
            yield
        finally:
            self._share.reset(token)


room = Room()


def fitting(bytes_for_each: int = _BYTES_FOR_EACH) -> int:
    """How many elements there is room to work on at once."""
    return room.get() // bytes_for_each


def block_size(backend: Backend) -> int:
    """In elements: few enough for a CPU's cache, or enough to fill a GPU."""
    return min(1 << (23 if backend.gpu is not None else 18), fitting())


def along(shape: Shape, dim: int, limit: int, unit: int = 1) -> Iterator[list[Block]]:
    """Covers a shape that is not empty with tiles of at most `limit` elements.

    Each list has the tiles of one bundle of lines, in their order along `dim`. Where they can,
    they span a multiple of `unit` there.
    """
    length, neighbours = shape[dim], min(math.prod(shape[dim + 1 :]), limit // unit)
    lines = max(limit // length, neighbours)
    step = length if lines * length <= limit else limit // lines // unit * unit
    for block in blocks(resized(shape, dim, 1), lines):
        yield [(*block[:dim], run, *block[dim + 1 :]) for run in runs(length, step)]
