"""Launches `scatter_lines.cu`, for the scatters that suit it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.indexing import Combine
from teletensor_worker.backends.cuda.indices import THREADS, Access, Write, sum_dtype, wrapping
from teletensor_worker.backends.cuda.kernel import ADDRESS, WATCH, Kernel, c_type, word_type
from teletensor_worker.backends.cuda.space import ceil_div, power_of_two

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

WARP = 32
SHORT_LINE = 512  # One warp is soon done with so many writes.
PLENTY_LINES = 1024  # So many warps keep a GPU busy.
WARP_SUMS_BYTES = 4096  # A line with more takes a whole block.
BLOCK_SUMS_BYTES = 60 << 10
DEPTH = 4  # As in scatter_lines.cu.
CACHED_BYTES = 32 << 20  # Lines that are written at once should stay in the cache until done.


def _kernel(dtype: DType, combine: Combine, team: int, types: str) -> Kernel:
    if combine == "replace":
        return Kernel("scatter_lines.cu", f"replace_in_lines<{word_type(dtype.itemsize)}, {types}>")
    sums = f"{wrapping(dtype)}, {c_type(sum_dtype(dtype))}"
    return Kernel("scatter_lines.cu", f"add_in_lines<{sums}, {team}, {types}>")


def prepare(gpu: Gpu, access: Access, dtype: DType, combine: Combine) -> Write | None:
    """None unless writes of differing values meet along the last axis, and only there."""
    *outer, (length, (in_target, in_source, *_)) = [x for x in access.axes if x.size > 1]
    lines, (index, *more) = access.items // length, access.indices
    if in_target or not in_source or not all(axis.strides[0] for axis in outer):
        return None
    if length > SHORT_LINE and lines < PLENTY_LINES:
        return None
    step, shared_bytes, team = [], 0, WARP
    if combine == "add" and dtype not in dtypes.COMPLEX and not more:
        step = [np.int64(index.stride)]
        line_bytes = index.size * sum_dtype(dtype).itemsize
        team = min(power_of_two(ceil_div(length, DEPTH)), WARP)
        team = team if line_bytes <= WARP_SUMS_BYTES else THREADS
        shared_bytes = THREADS // team * line_bytes
        if index.size > length or shared_bytes > BLOCK_SUMS_BYTES:
            return None
        access = access._replace(indices=[index._replace(stride=1)])
    elif combine != "replace":
        return None
    teams = THREADS // team
    cached = CACHED_BYTES // (teams * max(index.size, 1) * dtype.itemsize)
    most = max(cached, gpu.multiprocessors)
    types, data, *rest = access.arguments()
    launch = gpu.prepare(
        *(_kernel(dtype, combine, team, types), min(ceil_div(lines, teams), most), THREADS),
        *(ADDRESS, ADDRESS, data, WATCH, *rest, np.int64(lines), np.int64(length), *step),
        shared_bytes=shared_bytes,
    )
    return lambda target, source, _, indices: launch(target, source, *indices, gpu.watch)


def variants() -> Iterator[Kernel]:
    for types in ("Space<i32, 2, 3>, Indices<i64>", "Space<i64, 1, 3>, Indices<i32>"):
        yield _kernel(dtypes.complex128, "replace", WARP, types)
        yield from (_kernel(dtypes.bfloat16, "add", team, types) for team in (2, THREADS))
