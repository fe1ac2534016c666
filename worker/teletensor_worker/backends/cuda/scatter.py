"""Launches `scatter.cu`. Every index is checked before anything is written.

- Of several writes that replace one element the last must win. A hash table finds it, once for each
  index and not for each element, and only the winners write.
- Sums are atomic. Where many meet in few elements they are spread over *replicas* of the target,
  which also lets halves be summed in float32.
- Halves that are added to a large target are summed in float32 beside each place's last write.
  Products of halves are always formed there.
- Where writes meet only along the fastest axis, `scatter_lines.py` may do without all that.
- So may `scatter_lists.py` for sums of whole slices. It takes those whose elements are too narrow
  for an atomic sum, and those whose source is transposed.

Scratch memory is bounded by taking the writes in pieces, in order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks, shape_of
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, contiguous_strides
from teletensor_protocol.ops.indexing import Combine
from teletensor_worker.backends.cuda import scatter_lines, scatter_lists, space
from teletensor_worker.backends.cuda.indices import (
    THREADS,
    Access,
    Index,
    Write,
    sum_dtype,
    wrapping,
)
from teletensor_worker.backends.cuda.kernel import (
    ADDRESS,
    VECTOR_BYTES,
    WATCH,
    Kernel,
    Late,
    c_type,
    word_type,
)
from teletensor_worker.backends.cuda.space import Axis, ceil_div

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu, Launch

MAX_CLAIMS = 1 << 19  # In one piece. Each takes up to 28 bytes.
MAX_SUMS = 12 << 20  # Floats in the scratch of one piece, or of one replica.
ONE_BLOCK_CLAIMS = 2 * THREADS
CROWD = 64  # With more writes to the average element, atomic sums queue up.
REPLICATED_ELEMENTS = 1 << 20  # Spread over so many, they no longer do.
MAX_REPLICAS = 64

_CLAIM, _RESOLVE = 1, 2
_NUMBER = Late("16s")
_COMBINERS = {"multiply": "Multiply", "amin": "Least", "amax": "Greatest"}


def prepare_check(gpu: Gpu, access: Access) -> Callable[[Sequence[int]], None]:
    """Returns a function of the indices' addresses, which raises the op's flag if one is bad."""
    named = access.named()
    (types, data, *rest), (depth, count) = named.arguments(), named.grid(8)
    kernel = Kernel("scatter.cu", f"check<{depth}, {types}>")
    launch = gpu.prepare(kernel, count, THREADS, data, WATCH, *rest)
    return lambda indices: launch(*indices, gpu.watch)


def prepare_lone_check(
    gpu: Gpu, index: Layout, size: int, from_end: bool
) -> Callable[[Sequence[int]], None]:
    """`prepare_check` for one tensor of indices, which may be empty, into a dimension of `size`."""
    if 0 in index.shape:
        return lambda indices: None
    nowhere = [0] * len(index.shape)
    axes = space.axes_of(index.shape, nowhere, nowhere, index.strides)
    return prepare_check(gpu, Access(axes, [Index(index.dtype, size, 0)], from_end, (0, 0)))


def prepare_write(
    gpu: Gpu, target: Layout, access: Access, combine: Combine, limit: int = MAX_SUMS
) -> Write:
    """It skips a write whose index is bad. If there is only one index it also reports that."""
    dtype, size = target.dtype, math.prod(target.shape)
    meeting = [axis for axis in access.axes if axis.size > 1 and not axis.strides[0]]
    is_sum = combine == "add" and dtype not in dtypes.COMPLEX
    lists = scatter_lists.plan(access, dtype, 4 * limit) if is_sum else None
    if lists and lists.is_transposed:
        return scatter_lists.Sums(gpu, lists)
    if meeting and (write := scatter_lines.prepare(gpu, access, dtype, combine)):
        return write
    if lists and dtype.itemsize < 4:
        return scatter_lists.Sums(gpu, lists)
    if combine == "replace":
        if any(axis.strides[1] for axis in meeting):
            return _in_pieces(gpu, access, dtype, min(limit, MAX_CLAIMS), combine)
        return _replace(gpu, access, dtype)
    if combine == "multiply" and dtype in dtypes.HALF:
        return _in_pieces(gpu, access, dtype, limit, combine)
    if combine != "add":
        element = wrapping(dtype) if combine == "multiply" else c_type(dtype)
        return _launch(gpu, access, f"{_COMBINERS[combine]}, {element}, {element}, 1", 8)
    if dtype in dtypes.COMPLEX:
        part = c_type(dtypes.real_part(dtype))
        return _launch(gpu, access, f"Add, {part}, {part}, 2", dtype.itemsize)
    if not meeting:
        return _launch(gpu, access, f"AddAlone, {wrapping(dtype)}, {wrapping(dtype)}, 1", 8)
    is_half = dtype in dtypes.HALF
    is_crowded = CROWD * size <= access.items and 2 * size <= REPLICATED_ELEMENTS
    if size <= min(limit, 4 * access.items + REPLICATED_ELEMENTS) if is_half else is_crowded:
        return _add_to_replicas(gpu, access, target)
    if is_half:
        return _in_pieces(gpu, access, dtype, limit, combine)
    return _add(gpu, access, dtype, dtype)


def checks_first(write: Write, access: Access) -> bool:
    """Whether it finds any bad index by itself before it writes."""
    return access.is_lone or isinstance(write, scatter_lists.Sums)


def _launch(
    gpu: Gpu,
    access: Access,
    combiner: str,
    item_bytes: int,
    replicas: int = 1,
    replica_size: int = 0,
) -> Write:
    (types, data, *rest), (depth, count) = access.arguments(), access.grid(item_bytes)
    launch = gpu.prepare(
        Kernel("scatter.cu", f"scatter<{combiner}, {depth}, {types}>"),
        *(count, THREADS),
        *(ADDRESS, ADDRESS, _NUMBER, data, WATCH, *rest),
        *(np.bool_(not access.is_resolved), np.uint32(replicas), np.int64(replica_size)),
    )
    return lambda target, source, number, indices: launch(
        target, source, number, *indices, gpu.watch
    )


def _replace(gpu: Gpu, access: Access, dtype: DType) -> Write:
    run, access = access.in_runs(VECTOR_BYTES // dtype.itemsize)
    word = word_type(run * dtype.itemsize)
    return _launch(gpu, access, f"Replace, {word}, {word}, 1", run * dtype.itemsize)


def _add(gpu: Gpu, access: Access, sums: DType, source: DType, *replication: int) -> Write:
    """From Hopper on, four floats can be added in one instruction."""
    run, in_runs = access.in_runs(4 if sums == dtypes.float32 and gpu.capability >= 90 else 1)
    run, access = (run, in_runs) if run == 4 else (1, access)
    combiner = f"Add, {wrapping(sums)}, {wrapping(source)}, {run}"
    return _launch(gpu, access, combiner, run * source.itemsize, *replication)


def _add_to_replicas(gpu: Gpu, access: Access, target: Layout) -> Write:
    dtype, size = target.dtype, math.prod(target.shape)
    wide = sum_dtype(dtype)
    wanted = min(access.items // (CROWD * size), REPLICATED_ELEMENTS // size, MAX_REPLICAS)
    replicas = space.power_of_two(wanted + 1) // 2 or 1
    pitches = contiguous_strides(target.shape)
    add = _add(gpu, access.restrided(target, pitches), wide, dtype, replicas, size)
    both = space.pack(space.axes_of(target.shape, target.strides, pitches), 2)
    collect = gpu.prepare(
        Kernel("scatter.cu", f"add_replicas<{wrapping(dtype)}, {c_type(wide)}, {both.type}>"),
        *(ceil_div(size, THREADS), THREADS, ADDRESS, ADDRESS, WATCH),
        *(both.argument, np.uint32(replicas)),
    )

    def write(target: int, source: int, number: bytes, indices: Sequence[int]) -> None:
        sums = gpu.zeros(replicas * size, wide)
        add(gpu.address(sums), source, number, indices)
        collect(target, gpu.address(sums), gpu.watch)

    return write


def _is_claimed(axis: Axis) -> bool:
    """Along any other axis, all writes share their indices and go to different places."""
    return not axis.strides[0] or any(axis.strides[2:])


def _in_pieces(gpu: Gpu, access: Access, dtype: DType, limit: int, combine: Combine) -> Write:
    claimed = [axis for axis in access.axes if _is_claimed(axis)]
    axes = [*claimed, *(axis for axis in access.axes if not _is_claimed(axis))]
    each = math.prod(axis.size for axis in axes[len(claimed) :])
    limit = min(limit, MAX_CLAIMS * each) if combine != "replace" else limit * each
    widths = [dtype.itemsize, dtype.itemsize, *(index.dtype.itemsize for index in access.indices)]

    @functools.cache
    def prepare(shape: tuple[int, ...], *leads: int) -> Write:
        piece = access._replace(axes=space.cut(axes, shape), leads=leads)
        return _piece(gpu, piece, len(claimed), dtype, combine)

    pieces = []
    for block in blocks([axis.size for axis in axes], limit):
        starts = space.corner(block, axes, len(widths))
        leads = [(access.leads[at] + starts[at]) % VECTOR_BYTES for at in (0, 1)]
        moves = [start * width for start, width in zip(starts, widths, strict=True)]
        pieces.append((prepare(shape_of(block), *leads), moves))

    def write(target: int, source: int, number: bytes, indices: Sequence[int]) -> None:
        for piece, (to_target, to_source, *moves) in pieces:
            moved = [address + move for address, move in zip(indices, moves, strict=True)]
            piece(target + to_target, source + to_source, number, moved)

    return write


def _piece(gpu: Gpu, access: Access, rank: int, dtype: DType, combine: Combine) -> Write:
    """The first `rank` axes are claimed. Products go the way of sums."""
    sums = combine != "replace"
    claimed, others = access.axes[:rank], access.axes[rank:]
    steps = [(size, strides[0]) for size, strides in claimed]
    steps += [(index.size, index.stride) for index in access.indices]
    unit = math.gcd(*(stride for size, stride in steps if size > 1)) or 1
    reaches = [(size - 1) * stride // unit for size, stride in steps if size]
    lowest, span = sum(min(each, 0) for each in reaches), sum(map(abs, reaches)) + 1
    claims = access._replace(
        axes=[Axis(size, (first // unit, 0, *rest)) for size, (first, _, *rest) in claimed],
        indices=[index._replace(stride=index.stride // unit) for index in access.indices],
    )
    count, entries = claims.items, space.power_of_two(2 * claims.items)
    find_last = _prepare_find_last(gpu, claims, lowest, entries)

    # From here on the indices are what that found. The sums lie as a contiguous source would.
    shape = tuple(axis.size for axis in access.axes)
    items = [*contiguous_strides(shape[:rank]), *[0] * len(others)]
    targets = [*[0] * rank, *(axis.strides[0] for axis in others)]
    sources, pitches = [axis.strides[1] for axis in access.axes], contiguous_strides(shape)
    leads = access.leads[0] + lowest * unit, 0 if sums else access.leads[1]
    places = Access(
        space.axes_of(shape, targets, pitches if sums else sources, items),
        *([Index(dtypes.int64, span, unit)], False, leads, True),
    )
    if sums:
        lasts = Access(
            space.axes_of(shape, [*[0] * rank, *pitches[rank:]], sources, items),
            *([Index(dtypes.int32, count, pitches[rank - 1])], False, (0, access.leads[1]), True),
        )
        if combine == "add":
            add, last = _add(gpu, lasts, dtypes.float32, dtype), "AddAlone"
        else:
            add = _launch(gpu, lasts, f"GatherProduct, float, {c_type(dtype)}, 1", 8)
            last = "ApplyProduct"
        run, in_runs = places.in_runs(4)
        finish = _launch(gpu, in_runs, f"{last}, {c_type(dtype)}, float, {run}", 4 * run)
    else:
        finish = _replace(gpu, places, dtype)

    sum_words = 2 * ceil_div(access.items, 4) if sums else 0

    def write(target: int, source: int, number: bytes, indices: Sequence[int]) -> None:
        scratch = gpu.zeros(sum_words + entries + count + ceil_div(count, 2), np.uint64)
        totals = gpu.address(scratch)
        table = totals + 8 * sum_words
        of_places, of_lasts = table + 8 * entries, table + 8 * (entries + count)
        for launch in find_last:
            launch(table, of_places, of_lasts, *indices, gpu.watch)
        if sums:
            add(totals, source, number, [of_lasts])
        start = target + lowest * unit * dtype.itemsize
        finish(start, totals if sums else source, number, [of_places])

    return write


def _prepare_find_last(gpu: Gpu, claims: Access, lowest: int, entries: int) -> list[Launch]:
    (types, data, *rest), alone = claims.arguments(), claims.items <= ONE_BLOCK_CLAIMS
    return [
        gpu.prepare(
            Kernel("scatter.cu", f"find_last<{types}>"),
            *(1 if alone else ceil_div(claims.items, THREADS), THREADS),
            *(ADDRESS, ADDRESS, ADDRESS, data, WATCH, *rest, np.int64(lowest)),
            *(np.uint32(entries.bit_length() - 1), np.uint32(phases)),
        )
        for phases in ([_CLAIM | _RESOLVE] if alone else [_CLAIM, _RESOLVE])
    ]


def variants() -> Iterator[Kernel]:
    """One of each kind. The rest differ in rank and in their indices' types."""
    usual, wide = "Space<i32, 2, 3>, Indices<i64>", "Space<i64, 3, 4>, Indices<u64, i8>"
    combiners = [f"Replace, {word_type(n)}, {word_type(n)}, 1" for n in (1, 16)]
    combiners += ["Add, float, bf16, 4", "Add, double, double, 2", "Add, u64, u8, 1"]
    combiners += ["Add, bool, bool, 1", "AddAlone, f16, float, 4", "Multiply, double, double, 1"]
    combiners += ["Least, bf16, bf16, 1", "Greatest, i16, i16, 1", "GatherProduct, float, f16, 1"]
    combiners += [
        "ApplyProduct, bf16, float, 4",
        "Multiply, c64, c64, 1",
        "Multiply, c128, c128, 1",
    ]
    entries = [f"scatter<{combiner}, 4, {usual}>" for combiner in combiners]
    entries += [f"check<4, {wide}>", f"find_last<{usual}>", f"find_last<{wide}>"]
    entries += [f"add_replicas<{types}, Space<i32, 1, 2>>" for types in ("f16, float", "bool, u64")]
    return (Kernel("scatter.cu", entry) for entry in entries)
