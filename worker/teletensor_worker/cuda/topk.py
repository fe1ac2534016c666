"""topk on the GPU: launches the kernels that `topk_plan.py` chooses."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from teletensor_worker.cuda import topk_plan as plans
from teletensor_worker.cuda.kernel import Kernel
from teletensor_worker.cuda.topk_plan import THREADS, ceil_div

if TYPE_CHECKING:
    from teletensor_worker.cuda.gpu import Gpu

_ORDER = np.dtype([(name, np.uint64) for name in ("sign", "zero", "ceiling", "flip", "worst")])


class _Kernels(NamedTuple):
    """The kernels for one width of element and one of index, and those two as dtypes."""

    bits: np.dtype[Any]
    index_dtype: np.dtype[Any]
    prune_rows: Kernel
    prune_columns: Kernel
    select_in_block: Kernel
    select_in_grid: Kernel
    tournament: Kernel
    sort_in_block: Kernel
    count_digits: Kernel
    sum_counts: Kernel
    scatter_digits: Kernel
    scatter_last_digits: Kernel


@functools.cache
def _kernels(itemsize: int, index_bytes: int) -> _Kernels:
    index = f"u{8 * index_bytes}"
    types = f"u{8 * itemsize}, {index}"
    vector, runs = plans.prune_vector(itemsize), plans.select_runs(itemsize)
    return _Kernels(
        np.dtype(f"u{itemsize}"),
        np.dtype(f"u{index_bytes}"),
        Kernel("topk_prune.cu", f"prune_rows<{types}, {vector}, {plans.PRUNE_LOADS}>"),
        Kernel("topk_prune.cu", f"prune_columns<{types}>"),
        Kernel("topk_select.cu", f"select_in_block<{types}, {runs}>"),
        Kernel("topk_select.cu", f"select_in_grid<{types}, {runs}>"),
        Kernel("topk_tournament.cu", f"tournament<{types}>"),
        Kernel("topk_sort.cu", f"sort_in_block<{types}>"),
        Kernel("topk_sort.cu", f"count_digits<{types}>"),
        Kernel("topk_sort.cu", f"sum_counts<{index}>"),
        Kernel("topk_sort.cu", f"scatter_digits<{types}, {index}>"),
        Kernel("topk_sort.cu", f"scatter_digits<{types}, u64>"),
    )


def variants() -> Iterator[Kernel]:
    """Every kernel that `topk` can launch."""
    families = (_kernels(itemsize, index) for itemsize in (1, 2, 4, 8) for index in (4, 8))
    yield from dict.fromkeys(k for family in families for k in family if isinstance(k, Kernel))


@functools.cache
def _order(dtype: np.dtype[Any], largest: bool) -> npt.NDArray[Any]:
    """The `Order` of topk.cuh."""
    ones = (1 << 8 * dtype.itemsize) - 1
    top = ones // 2 + 1
    reverse = ones if largest else 0
    if dtype.kind in "biu":
        flip = reverse ^ (top if dtype.kind == "i" else 0)
        return np.array([(0, 0, ones, flip, ones ^ flip)], _ORDER)
    infinity = int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}"))
    worst = top | infinity if largest else ones  # minus infinity, or a NaN
    return np.array([(top, infinity, 2 * infinity + 1, reverse, worst)], _ORDER)


def topk(gpu: Gpu, x: Any, values: Any, indices: Any, *, k: int, dim: int, largest: bool) -> None:
    """Writes the k best along `dim`, best first. NaN is the greatest; the lowest index wins ties.

    `values` and `indices` (int64) are contiguous, and shaped as `x` is but with k at `dim`.
    """
    if values.size == 0:
        return
    itemsize = x.dtype.itemsize
    aligned = gpu.address(x) % (plans.RUN * itemsize) == 0
    device = plans.Device(gpu.multiprocessors, gpu.max_shared_bytes)
    plan = plans.plan_topk(x.shape, x.strides, itemsize, aligned, k, dim, device)
    kernels, order = _kernels(itemsize, plan.index_bytes), _order(x.dtype, largest)

    source = (x, plan.source.argument, order, None)
    if plan.selection:
        winners = gpu.empty(plan.slices * k, kernels.bits)
        origins = _select(gpu, kernels, plan.selection, x, order, winners)
        source = (winners, plan.winners.argument, order, origins)
    target = (values, indices, plan.target.argument)

    match plan.sort:
        case plans.Tournament(team_shift):
            threads = plans.TOURNAMENT_THREADS
            blocks = ceil_div(plan.slices << team_shift, threads)
            gpu.launch(kernels.tournament, blocks, threads, *source, np.uint32(team_shift), *target)
        case plans.BlockSort(threads, shared):
            kernel = kernels.sort_in_block
            gpu.launch(kernel, plan.slices, threads, *source, *target, shared_bytes=shared)
        case plans.GridSort() as sort:
            _sort_in_grid(gpu, kernels, sort, plan.winners, source, target)


def _select(
    gpu: Gpu, kernels: _Kernels, plan: plans.Selection, data: Any, order: Any, values: Any
) -> Any:
    """Returns the indices of each slice's winners, ascending, and fills `values` unless None."""
    chunks = None
    if plan.pruning:
        best = _prune(gpu, kernels, plan.source, plan.pruning, data, order)
        chunks = _select(gpu, kernels, plan.pruning.chunks, best, _order(kernels.bits, False), None)

    slices, threads = plan.source.slices, plan.threads
    indices = gpu.empty(slices * plan.k, kernels.index_dtype)
    source = (data, plan.source.argument, order, chunks, plan.argument)
    shared = 32 * threads
    if plan.parts.number == 1:
        kernel = kernels.select_in_block
        gpu.launch(kernel, slices, threads, *source, values, indices, shared_bytes=shared)
        return indices

    digits, blocks = (
        ceil_div(8 * kernels.bits.itemsize, plan.digit_bits),
        slices * plan.parts.number,
    )
    histograms = gpu.zeros(slices * digits << plan.digit_bits, kernels.index_dtype)
    tallies = gpu.empty(2 * blocks, kernels.index_dtype)
    for step in range(digits + 2):
        arguments = (*source, np.uint32(step), histograms, tallies, values, indices)
        gpu.launch(kernels.select_in_grid, blocks, threads, *arguments, shared_bytes=shared)
    return indices


def _prune(
    gpu: Gpu, kernels: _Kernels, layout: plans.Layout, plan: plans.Pruning, data: Any, order: Any
) -> Any:
    """Returns the best key of every chunk."""
    chunks = plan.chunks.source.length
    best = gpu.empty(layout.slices * chunks, kernels.bits)
    arguments = (data, layout.argument, order, np.uint32(plan.chunk_shift), np.uint64(chunks))
    if layout.side_by_side:
        gpu.launch(kernels.prune_columns, ceil_div(best.size, THREADS), THREADS, *arguments, best)
    else:
        span = 32 * plans.PRUNE_LOADS * plans.prune_vector(kernels.bits.itemsize)
        spans = ceil_div(chunks << plan.chunk_shift, span)
        blocks = ceil_div(32 * spans * layout.slices, THREADS)
        gpu.launch(kernels.prune_rows, blocks, THREADS, *arguments, np.uint64(spans), best)
    return best


def _sort_in_grid(
    gpu: Gpu,
    kernels: _Kernels,
    plan: plans.GridSort,
    rows: plans.Layout,
    source: tuple[Any, ...],
    target: tuple[Any, ...],
) -> None:
    """Sorts by one byte of the keys after another, through scratch arrays laid out as `rows`."""
    blocks, size = rows.slices * plan.parts.number, rows.slices * rows.length
    parts, part_length = np.uint64(plan.parts.number), np.uint64(plan.parts.length)
    counts = gpu.empty(blocks * plans.SORT_DIGITS, kernels.index_dtype)
    team_shift = min(plan.parts.number - 1, 31).bit_length()
    summing = (counts, np.uint64(rows.slices * plans.SORT_DIGITS), parts, np.uint32(team_shift))
    for byte in range(kernels.bits.itemsize):
        data, layout, order, _ = source
        digits = (np.uint32(8 * byte), parts, part_length, counts)
        gpu.launch(kernels.count_digits, blocks, plans.SORT_DIGITS, data, layout, order, *digits)
        gpu.launch(kernels.sum_counts, rows.slices << team_shift, plans.SORT_DIGITS, *summing)
        kernel, to = kernels.scatter_last_digits, target
        if byte < kernels.bits.itemsize - 1:
            kernel = kernels.scatter_digits
            to = (
                gpu.empty(size, kernels.bits),
                gpu.empty(size, kernels.index_dtype),
                rows.argument,
            )
        gpu.launch(
            kernel, blocks, plan.threads, *source, *digits, *to, shared_bytes=plan.shared_bytes
        )
        source = (to[0], rows.argument, order, to[1])
