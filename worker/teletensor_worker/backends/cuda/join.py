"""Launches `join.cu`, which takes a table of parts. It compiles once for each word and rank."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_worker.backends.cuda import space
from teletensor_worker.backends.cuda.divisor import struct
from teletensor_worker.backends.cuda.kernel import (
    ADDRESS,
    VECTOR_BYTES,
    Kernel,
    Late,
    Launch,
    c_type,
    word_type,
)
from teletensor_worker.backends.cuda.space import Axis, Space

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

THREADS = 256  # As in join.cu.
_TABLE_BYTES = 4096 - 8  # Of what every driver lets a kernel take, the result's address has 8.
_ROW_BYTES = 8 + 8 + 4  # A part's address, start and end. Its space comes on top.


class _Copy(NamedTuple):
    kernel: Kernel
    items: Space
    run: int  # The elements in an item.
    tiles: int


class _Part(NamedTuple):
    slot: int
    start: int  # In the result, in elements.
    copy: _Copy


def _capacity(items: Space) -> int:
    return _TABLE_BYTES // (_ROW_BYTES + items.argument.nbytes)


def _copy(out: Layout, dtype: DType, shape: Shape, strides: Shape, alignment: int) -> _Copy:
    """Elements that lie side by side in both move in the widest words that alignment allows."""
    *slower, fastest = space.merged(space.axes_of(shape, out.strides, strides), 2)
    run = 1
    if dtype == out.dtype and fastest.strides == (1, 1):
        run = math.gcd(alignment, fastest.size, *(step for x in slower for step in x.strides))
    slower = [Axis(size, (to // run, source // run)) for size, (to, source) in slower]
    items = space.pack([*slower, fastest._replace(size=fastest.size // run)], 2)
    nbytes = run * out.dtype.itemsize
    types = [word_type(nbytes)] * 2 if dtype == out.dtype else [c_type(out.dtype), c_type(dtype)]
    depth = 4 if nbytes > 4 else 8
    entry = f"join<{_capacity(items)}, {depth}, {', '.join(types)}, {items.type}>"
    return _Copy(Kernel("join.cu", entry), items, run, space.ceil_div(items.items, depth * THREADS))


def _step(gpu: Gpu, parts: list[_Part]) -> tuple[Launch, Callable[[Sequence[int]], Sequence[int]]]:
    """Their launch, and what picks its addresses. Rows that are left over have no tiles."""
    last = parts[-1].copy
    spare = _capacity(last.items) - len(parts)
    starts = [part.start // part.copy.run for part in parts] + [0] * spare
    spaces = b"".join(part.copy.items.argument.tobytes() for part in parts + parts[-1:] * spare)
    ends = [*itertools.accumulate([part.copy.tiles for part in parts] + [0] * spare)]
    launch = gpu.prepare(
        *(last.kernel, ends[-1], THREADS, ADDRESS, Late(f"{len(parts)}Q{8 * spare}x")),
        *(struct(starts, 64), np.void(spaces), struct(ends, 32)),
    )
    return launch, operator.itemgetter(0, *(part.slot for part in parts))


def prepare(gpu: Gpu, out: Layout, layouts: Sequence[Layout], dim: int) -> Launch:
    """Returns a function of the addresses of `out` and of its parts, which follow along `dim`."""
    copy_of, widest = functools.cache(_copy), VECTOR_BYTES // out.dtype.itemsize
    alike: dict[Kernel, list[_Part]] = defaultdict(list)
    start = 0
    for slot, (dtype, offset, shape, strides) in enumerate(layouts, 1):
        if 0 not in shape:
            copy = copy_of(out, dtype, shape, strides, math.gcd(widest, out.offset, start, offset))
            alike[copy.kernel].append(_Part(slot, start, copy))
            start += shape[dim] * out.strides[dim]
    steps = []
    for parts in alike.values():
        most = _capacity(parts[0].copy.items)
        steps += [_step(gpu, parts[first : first + most]) for first in range(0, len(parts), most)]

    def run(*addresses: int) -> None:
        for launch, pick in steps:
            launch(*pick(addresses))

    return run


def variants() -> Iterator[Kernel]:
    """Each word, some conversions, and the largest row that a table can have."""
    for to, source, shape, alignment in [
        *(("u1", "u1", (16,), 1 << power) for power in range(5)),
        ("f2", "?", (3, 5), 1),
        ("c16", "f4", (3,) * 32, 1),
    ]:
        out = Layout.contiguous(np.dtype(to), shape)
        yield _copy(out, np.dtype(source), shape, out.strides[::-1], alignment).kernel
