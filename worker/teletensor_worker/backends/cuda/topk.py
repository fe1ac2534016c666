"""topk on the GPU: launches the kernels that `topk_plan.py` chooses."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cuda import topk_plan as plans
from teletensor_worker.backends.cuda.kernel import Kernel, c_type
from teletensor_worker.backends.cuda.topk_plan import THREADS, ceil_div

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_PROGRESS_WORDS = 16  # Room for the `Progress` of topk_sweep.cu.


class _Kernels(NamedTuple):
    """The kernels for one width of element and one of index, and those two as dtypes."""

    bits: DType
    origins: DType
    prune_rows: Kernel
    prune_columns: Kernel
    copy_to_rows: Kernel
    select_in_block: Kernel
    count_in_grid: Kernel
    tally_in_grid: Kernel
    write_in_grid: Kernel
    tournament: Kernel
    sort_by_counting: Kernel
    sort_tiles: Kernel
    sort_tiles_to_scratch: Kernel
    merge_tiles: Kernel
    count_digits: Kernel
    spread_rows: Kernel
    shortlist: Kernel


@functools.cache
def _kernels(itemsize: int, index_bytes: int) -> _Kernels:
    index = f"u{8 * index_bytes}"
    types = f"u{8 * itemsize}, {index}"
    vector, runs = plans.prune_vector(itemsize), plans.select_runs(itemsize)
    return _Kernels(
        np.dtype(f"u{itemsize}"),
        np.dtype(f"u{index_bytes}"),
        Kernel("topk_prune.cu", f"prune_rows<{types}, {vector}>"),
        Kernel("topk_prune.cu", f"prune_columns<{types}>"),
        Kernel("topk_select.cu", f"copy_to_rows<{types}>"),
        Kernel("topk_select.cu", f"select_in_block<{types}, {runs}>"),
        Kernel("topk_select.cu", f"select_in_grid<{types}, {runs}, COUNT>"),
        Kernel("topk_select.cu", f"select_in_grid<{types}, {runs}, TALLY>"),
        Kernel("topk_select.cu", f"select_in_grid<{types}, {runs}, WRITE>"),
        Kernel("topk_tournament.cu", f"tournament<{types}>"),
        Kernel("topk_count.cu", f"sort_by_counting<{types}>"),
        Kernel("topk_sort.cu", f"sort_tiles<{types}, u64>"),
        Kernel("topk_sort.cu", f"sort_tiles<{types}, {index}>"),
        Kernel("topk_sort.cu", f"merge_tiles<{types}>"),
        Kernel("topk_sweep.cu", f"count_digits<{types}>"),
        Kernel("topk_sweep.cu", f"spread_rows<{types}>"),
        Kernel("topk_shortlist.cu", f"shortlist<u{8 * itemsize}>"),
    )


def _sweep(kernels: _Kernels, threads: int) -> Kernel:
    types = f"{c_type(kernels.bits)}, {c_type(kernels.origins)}"
    items = plans.sweep_items(kernels.bits.itemsize)
    return Kernel("topk_sweep.cu", f"sweep<{types}, {threads}, {items}>")


def variants() -> Iterator[Kernel]:
    """Every kernel, for every width of element and of index."""
    families = [_kernels(itemsize, index) for itemsize in (1, 2, 4, 8) for index in (4, 8)]
    yield from (_sweep(family, plans.SWEEP_THREADS) for family in families)
    yield from dict.fromkeys(k for family in families for k in family if isinstance(k, Kernel))


class _Pairs(NamedTuple):
    """Elements and the indices that go with them. No indices: each goes with its own."""

    values: Array
    indices: Array | None
    layout: plans.Layout


@functools.cache
def order_of(dtype: DType, largest: bool) -> npt.NDArray[np.void]:
    """The `Order` of topk.cuh."""
    ones = (1 << 8 * dtype.itemsize) - 1
    top = ones // 2 + 1
    reverse = ones if largest else 0
    if dtype.kind in "biu":
        flip = reverse ^ (top if dtype.kind == "i" else 0)
        return plans.pack("5Q", 0, 0, ones, flip, ones ^ flip)
    infinity = int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}"))
    worst = top | infinity if largest else ones  # minus infinity, or a NaN
    return plans.pack("5Q", top, infinity, 2 * infinity + 1, reverse, worst)


def topk(
    gpu: Gpu, x: Array, values: Array, indices: Array, *, k: int, dim: int, largest: bool
) -> None:
    """Writes the k best along `dim`, best first. NaN is the greatest; the lowest index wins ties.

    `values` and `indices` (int64) are contiguous, and shaped as `x` is but with k at `dim`.
    """
    if values.size == 0:
        return
    itemsize = x.dtype.itemsize
    aligned = gpu.address(x) % (plans.RUN * itemsize) == 0
    device = plans.Device(gpu.multiprocessors, gpu.max_shared_bytes)
    plan = plans.plan_topk(x.shape, x.strides, itemsize, aligned, k, dim, device)
    call = _Call(gpu, _kernels(itemsize, plan.index_bytes), order_of(x.dtype, largest))

    pairs, result = _Pairs(x, None, plan.source), _Pairs(values, indices, plan.target)
    if plan.selection:
        pairs = call.scratch(plan.winners)
        if isinstance(plan.selection, plans.Batches):
            call.select_in_batches(plan.selection, x, plan.source, pairs)
        else:
            assert pairs.indices is not None
            call.select(plan.selection, x, pairs.values, pairs.indices)
    match plan.sort:
        case plans.Tournament():
            call.tournament(plan.sort, pairs, result)
        case plans.Shortlist():
            call.shortlist(plan.sort, pairs, result)
        case plans.Counting(blocks):
            gpu.launch(call.kernels.sort_by_counting, blocks, THREADS, *call.sorting(pairs, result))
        case plans.TileSort():
            call.sort_tiles(plan.sort, pairs, plan.winners, result)
        case plans.GridSort():
            call.sort_in_grid(plan.sort, pairs, plan.winners, result)


class _Call(NamedTuple):
    """The steps of one topk."""

    gpu: Gpu
    kernels: _Kernels
    order: npt.NDArray[np.void]

    def scratch(self, rows: plans.Layout) -> _Pairs:
        size, empty = rows.slices * rows.length, self.gpu.empty
        return _Pairs(empty(size, self.kernels.bits), empty(size, self.kernels.origins), rows)

    def select(
        self, plan: plans.Selection, data: Array, values: Array | None, indices: Array
    ) -> None:
        """Writes each slice's winners in the order of their indices. `values` may be None."""
        gpu, kernels, order = self
        slices, chunks = plan.source.slices, None
        if plan.pruning:
            best = self.prune(plan.pruning, data, plan.source)
            chunks = gpu.empty(slices * plan.k, kernels.origins)
            on_keys = _Call(gpu, kernels, order_of(kernels.bits, False))
            on_keys.select(plan.pruning.chunks, best, None, chunks)

        source = (data, plan.source.argument, order, chunks, plan.argument)
        blocks = slices * plan.parts.number
        launch = functools.partial(gpu.launch, shared_bytes=plan.shared_bytes)
        if plan.parts.number == 1:
            launch(kernels.select_in_block, blocks, plan.threads, *source, values, indices)
            return
        digits = ceil_div(8 * kernels.bits.itemsize, plan.digit_bits)
        histograms = gpu.zeros(slices * digits << plan.digit_bits, kernels.origins)
        written = (histograms, gpu.empty(2 * blocks, kernels.origins), values, indices)
        stages = [*[kernels.count_in_grid] * digits, kernels.tally_in_grid, kernels.write_in_grid]
        for step, kernel in enumerate(stages):
            launch(kernel, blocks, plan.threads, *source, np.uint32(step), *written)

    def prune(self, plan: plans.Pruning, data: Array, layout: plans.Layout) -> Array:
        """Returns the best key of every chunk."""
        gpu, kernels, order = self
        chunks = plan.chunks.source.length
        best = gpu.empty(layout.slices * chunks, kernels.bits)
        source = (data, layout.argument, order, np.uint32(plan.chunk_shift), np.uint64(chunks))
        if layout.side_by_side:
            gpu.launch(kernels.prune_columns, ceil_div(best.size, THREADS), THREADS, *source, best)
        else:
            spans = ceil_div(chunks * best.itemsize << plan.chunk_shift, plans.PRUNE_SPAN_BYTES)
            blocks = ceil_div(32 * spans * layout.slices, THREADS)
            gpu.launch(kernels.prune_rows, blocks, THREADS, *source, np.uint64(spans), best)
        return best

    def select_in_batches(
        self, plan: plans.Batches, data: Array, layout: plans.Layout, winners: _Pairs
    ) -> None:
        gpu, kernels, _ = self
        rows = gpu.empty(plan.pitch * max(s.source.slices for s in plan.selections), kernels.bits)
        sectors, first = plan.pitch * rows.itemsize // plans.SECTOR_BYTES, 0
        for selection in plan.selections:
            slices, done = selection.source.slices, first * selection.k
            blocks = ceil_div(slices * sectors, THREADS)
            batch = (np.uint64(first), np.uint64(slices), np.uint64(sectors), rows)
            gpu.launch(kernels.copy_to_rows, blocks, THREADS, data, layout.argument, *batch)
            assert winners.indices is not None
            self.select(selection, rows, winners.values[done:], winners.indices[done:])
            first += slices

    def tournament(self, plan: plans.Tournament, pairs: _Pairs, result: _Pairs) -> None:
        threads = plans.TOURNAMENT_THREADS
        blocks = ceil_div(pairs.layout.slices << plan.team_shift, threads)
        arguments = self.sorting(pairs, result, np.uint32(plan.team_shift))
        self.gpu.launch(self.kernels.tournament, blocks, threads, *arguments)

    def sort_tiles(
        self, plan: plans.TileSort, pairs: _Pairs, rows: plans.Layout, result: _Pairs
    ) -> None:
        gpu, kernels, _ = self
        kernel, tiles = kernels.sort_tiles, result
        if plan.tiles > 1:
            kernel, tiles = kernels.sort_tiles_to_scratch, self.scratch(rows)
        blocks, shared = rows.slices * plan.tiles, plan.shared_bytes
        arguments = self.sorting(pairs, tiles, np.uint64(plan.tiles))
        gpu.launch(kernel, blocks, plan.threads, *arguments, shared_bytes=shared)
        if plan.tiles > 1:
            blocks = ceil_div(rows.slices * rows.length, THREADS)
            arguments = self.sorting(tiles, result, np.uint32(plan.threads * plans.SORT_ITEMS))
            gpu.launch(kernels.merge_tiles, blocks, THREADS, *arguments)

    def sort_in_grid(
        self, plan: plans.GridSort, pairs: _Pairs, rows: plans.Layout, result: _Pairs
    ) -> None:
        gpu, kernels, order = self
        width, digits = kernels.bits.itemsize, plans.SORT_DIGITS
        tiles, per_word = rows.slices * plan.tiles, 8 // kernels.origins.itemsize
        total_words = rows.slices * width * digits // per_word
        progress = gpu.zeros(_PROGRESS_WORDS + total_words + tiles * digits, np.uint64)
        totals = progress[_PROGRESS_WORDS:]
        counted = (pairs.values, pairs.layout.argument, order, *map(np.uint64, plan.parts))
        blocks = rows.slices * plan.parts.number
        gpu.launch(kernels.count_digits, blocks, digits, *counted, progress, totals)
        spare = self.scratch(rows)
        stays_in_rows = result.layout != rows
        reads = (pairs.values, pairs.layout.argument, order, pairs.indices)
        shared = (np.uint32(plan.tiles), progress, totals, totals[total_words:], *spare[:2])
        for byte in range(width):
            gpu.launch(
                *(_sweep(kernels, plan.threads), plan.blocks, plan.threads),
                *(*reads, np.uint32(byte), *shared, np.bool_(stays_in_rows), *result[:2]),
                shared_bytes=plan.shared_bytes,
            )
        if stays_in_rows:
            blocks = ceil_div(rows.slices * ceil_div(rows.length, plans.RUN), THREADS)
            moved = (*spare[:2], *result[:2], result.layout.argument)
            gpu.launch(kernels.spread_rows, blocks, THREADS, *moved)

    def shortlist(self, plan: plans.Shortlist, pairs: _Pairs, result: _Pairs) -> None:
        best = self.prune(plan.pruning, pairs.values, pairs.layout) if plan.pruning else None
        settings = (plan.chunks, np.uint32(plan.team_shift))
        arguments = self.sorting(pairs._replace(indices=best), result, *settings)
        launch = functools.partial(self.gpu.launch, shared_bytes=plan.shared_bytes)
        launch(self.kernels.shortlist, pairs.layout.slices, plan.threads, *arguments)

    def sorting(self, source: _Pairs, target: _Pairs, *settings: object) -> tuple[object, ...]:
        """The arguments of a kernel that sorts."""
        reads = (source.values, source.layout.argument, self.order, source.indices)
        return (*reads, *settings, target.values, target.indices, target.layout.argument)
