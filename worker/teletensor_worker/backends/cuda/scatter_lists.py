"""Launches `scatter_lists.cu`, for sums of whole slices, as in `index_add`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import contiguous_strides
from teletensor_worker.backends.cuda import folds, space
from teletensor_worker.backends.cuda.indices import THREADS, Access, sum_dtype, wrapping
from teletensor_worker.backends.cuda.kernel import ADDRESS, VECTOR_BYTES, WATCH, Kernel, c_type
from teletensor_worker.backends.cuda.space import Axis, ceil_div

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

LONGEST_LIST, STRETCH = 32, 64  # As in scatter_lists.cu.
SLOT_BYTES, LINK_BYTES = 12, 4
MIN_SLICE = 8  # Listing a smaller slice costs more than adding it.
SLOTS_PER_SLICE = 4  # With more, too many threads would find their lists empty.
DEPTH = 4  # The most runs that a thread sums, within one vector's bytes.
SPILLING_BLOCKS = 8  # For each multiprocessor. They usually find nothing to do.


def _kernel(name: str, dtype: DType, run: int, rest: str) -> Kernel:
    types = f"{wrapping(dtype)}, {c_type(sum_dtype(dtype))}"
    return Kernel("scatter_lists.cu", f"{name}<{types}, {run}, {rest}>")


class Plan(NamedTuple):
    """Its operands are the target, the source, a count of slots, and one of a slice's runs."""

    dtype: DType
    run: int
    free: Sequence[Axis]  # Those of a slice.
    fold: folds.Fold
    jump: int  # From one slice of the source to the next.
    listed: Access  # The indices alone.

    @property
    def width(self) -> int:
        return math.prod(axis.size for axis in self.free)

    @property
    def is_transposed(self) -> bool:
        """Whether the slots are neighbours in the target, but the slices not in the source."""
        return self.fold.is_read_fastest and not self.fold.is_written_fastest

    @property
    def scratch_bytes(self) -> tuple[int, int, int, int]:
        """For the crowded slots' sums, for their number, for the slots and for the links."""
        count, (index,) = self.listed.items, self.listed.indices
        sums = count // (LONGEST_LIST + 1) * self.width * self.run
        links = ceil_div(count, STRETCH) * STRETCH
        return sums * sum_dtype(self.dtype).itemsize, 4, SLOT_BYTES * index.size, LINK_BYTES * links


def plan(access: Access, dtype: DType, scratch_bytes: int) -> Plan | None:
    """None unless one vector of indices names slices, about as many as the target has."""
    run, access = access.in_runs(VECTOR_BYTES // dtype.itemsize)
    (index, *more), (free, named) = access.indices, access.parted()
    if more or len(named) != 1 or not free or not all(axis.strides[0] for axis in free):
        return None
    (count, (in_target, jump, in_index)), shape = named[0], tuple(axis.size for axis in free)
    if in_target or not jump or math.prod(shape) * run < MIN_SLICE:
        return None
    if not count / (LONGEST_LIST // 2) <= index.size <= count * SLOTS_PER_SLICE:
        return None
    pitches = zip(free, contiguous_strides(shape), strict=True)
    free = [Axis(size, (a, b, 0, pitch)) for (size, (a, b, _)), pitch in pitches]
    fold = folds.fold(free, [Axis(index.size, (index.stride, 0, 1, 0))], 0, jump)
    listed = access._replace(
        axes=[Axis(count, (0, 0, in_index))], indices=[index._replace(stride=1)]
    )
    found = Plan(dtype, run, free, fold, jump, listed)
    return found if sum(found.scratch_bytes) <= scratch_bytes else None


class Sums:
    """A `Write` that has checked every index before it writes."""

    def __init__(self, gpu: Gpu, found: Plan) -> None:
        dtype, run, free, fold, jump, listed = found
        self._gpu, count = gpu, listed.items
        *self._starts, self._nbytes = itertools.accumulate(found.scratch_bytes, initial=0)
        sizes = np.int64(found.width), np.int64(jump)

        types, data, *rest = listed.arguments()
        self._link = gpu.prepare(
            *(Kernel("scatter_lists.cu", f"link<{types}>"), ceil_div(count, THREADS), THREADS),
            *(*[ADDRESS] * 3, data, WATCH, *rest),
        )
        stretches = Axis(ceil_div(count, STRETCH), (0, STRETCH * jump, STRETCH, 0))
        spilled = space.pack([stretches, *free], 4)
        blocks = min(ceil_div(spilled.items, THREADS), SPILLING_BLOCKS * gpu.multiprocessors)
        self._spill = gpu.prepare(
            *(_kernel("spill", dtype, run, spilled.type), blocks, THREADS),
            *(*[ADDRESS] * 5, spilled.argument, *sizes),
        )
        depth = min(DEPTH, VECTOR_BYTES // (run * dtype.itemsize))
        types, blocks, values = fold.arguments(depth, count * abs(jump))
        self._add = gpu.prepare(
            *(_kernel("add_lists", dtype, run, types), blocks, THREADS),
            *(*[ADDRESS] * 5, WATCH, *values, *sizes),
        )

    def __call__(self, target: int, source: int, number: bytes, indices: Sequence[int]) -> None:
        gpu = self._gpu
        address = gpu.address(_scratch := gpu.zeros(self._nbytes, np.uint8))
        spills, crowded, slots, links = [address + start for start in self._starts]
        self._link(slots, links, crowded, *indices, gpu.watch)
        self._spill(spills, source, slots, links, crowded)
        self._add(target, source, slots, links, spills, gpu.watch)


def variants() -> Iterator[Kernel]:
    for types in ("Space<i32, 1, 3>, Indices<i64>", "Space<i64, 1, 3>, Indices<u8>"):
        yield Kernel("scatter_lists.cu", f"link<{types}>")
    for dtype, run, bits in [
        (dtypes.bfloat16, 8, 32),
        (dtypes.float64, 1, 64),
        (dtypes.bool_, 2, 32),
    ]:
        yield _kernel("spill", dtype, run, f"Space<i{bits}, 2, 4>")
        yield _kernel("add_lists", dtype, run, f"2, Space<i{bits}, 3, 5>")
