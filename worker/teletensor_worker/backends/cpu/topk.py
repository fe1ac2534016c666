"""The k largest or smallest elements along a dim, best first.

Cut a row into chunks. Its k best elements lie in the k chunks whose own best are best, and if ties
between chunks go to the earlier one, so do ties between elements. So when k is small, one fast
pass finds each chunk's extreme and only k chunks are looked at again. The cost of that does not
depend on the order of the data.
"""

import math
from collections.abc import Sequence

import numpy as np

from teletensor_protocol.blocks import blocks, runs
from teletensor_worker.backends.base import Array
from teletensor_worker.backends.cpu.elements import HALVES
from teletensor_worker.backends.cpu.ranking import best_mask, keys_of, stable_order
from teletensor_worker.backends.cpu.tiling import memory_order

BLOCK = 1 << 16
# Chunks shorter than this save nothing.
MIN_CHUNK = 6
# Inputs smaller than this are not worth the extra calls of chunking.
MIN_CHUNKED_SIZE = 1 << 14
# Rows this short, and inputs this small, are sorted whole: selecting first would cost more.
MAX_SORTED_LENGTH = 32
MAX_SORTED_SIZE = 2048


def topk(x: Array, values: Array, indices: Array, *, k: int, dim: int, largest: bool) -> None:
    """Every NaN ranks above +inf, and among equal values the lowest index comes first."""
    if values.size == 0:
        return
    axes = (*memory_order(x.strides, (axis for axis in range(x.ndim) if axis != dim)), dim)
    x, values, indices = x.transpose(axes), values.transpose(axes), indices.transpose(axes)
    n = x.shape[-1]
    chunk = _chunk_length(x, k)
    rows_per_block = BLOCK // (n if chunk == 1 else n // chunk + k * chunk)
    if chunk > 1 and not _rows_are_innermost(x):
        rows_per_block *= 4  # neighbouring rows are then what makes a run of memory

    for block in blocks(x.shape[:-1], rows_per_block):
        rows = x[block]
        if k == 1 and chunk == 1:
            best = keys_of(rows, largest).argmin(axis=-1, keepdims=True)
        elif k == n or n <= MAX_SORTED_LENGTH or x.size <= MAX_SORTED_SIZE:
            best = stable_order(keys_of(rows, largest))[..., :k]
        else:
            if chunk == 1:
                best = _select(rows, k, largest)
            else:
                best = _select_by_chunks(rows, k, largest, chunk)
            best = _gather(best, stable_order(keys_of(_gather(rows, best), largest)))
        indices[block] = best
        values[block] = _gather(rows, best)


def _chunk_length(x: Array, k: int) -> int:
    """Balance the n / chunk extremes against the k * chunk candidates. 1 means no chunks."""
    if x.size < MIN_CHUNKED_SIZE:
        return 1
    ratio = x.shape[-1] // k
    # Along the innermost axis, NumPy pays for one call of its inner loop per chunk.
    stretch = 4 if _rows_are_innermost(x) else 1
    chunk = min(stretch * math.isqrt(ratio), ratio // 8)
    return chunk if chunk >= stretch * MIN_CHUNK else 1


def _rows_are_innermost(x: Array) -> bool:
    step = abs(x.strides[-1])
    return all(abs(s) >= step or n == 1 for s, n in zip(x.strides, x.shape, strict=True))


def _select(rows: Array, k: int, largest: bool) -> Array:
    """The positions of the k best elements of each row, in ascending order."""
    step = max(BLOCK, 2 * k)
    best = _positions(best_mask(keys_of(rows[..., :step], largest), k), k)
    # A long row comes in pieces, each of which competes with the best so far.
    for start in range(step, rows.shape[-1], step):
        rivals = np.concatenate([_gather(rows, best), rows[..., start : start + step]], axis=-1)
        won = _positions(best_mask(keys_of(rivals, largest), k), k)
        best = np.where(won < k, _gather(best, np.minimum(won, k - 1)), won + (start - k))
    return best


def _select_by_chunks(rows: Array, k: int, largest: bool, chunk: int) -> Array:
    """What `_select` gives, for rows of at least k chunks."""
    *lead, n = rows.shape
    whole = n - n % chunk
    chunks = rows[..., :whole].reshape(*lead, -1, chunk)
    chosen = _select(_chunk_keys(chunks, largest), k, largest=False)
    candidates = _gather(chunks, chosen).reshape(*lead, -1)
    if whole < n:
        # The remainder is always a candidate, as if it were one more chosen chunk.
        candidates = np.concatenate([candidates, rows[..., whole:]], axis=-1)
        chosen = np.concatenate([chosen, np.full((*lead, 1), n // chunk)], axis=-1)
    slot, offset = np.divmod(_select(candidates, k, largest), chunk)
    best: Array = _gather(chosen, slot) * chunk + offset
    return best


def _chunk_keys(chunks: Array, largest: bool) -> Array:
    """The key of the best element of each chunk."""
    if chunks.dtype not in HALVES:
        extremes = chunks.max(axis=-1) if largest else chunks.min(axis=-1)
        # Both propagate NaN, which is the best of the largest but the worst of the smallest.
        if largest or not np.isnan(extremes).any():
            return keys_of(extremes, largest)
    count = chunks.shape[-2]
    step = max(1, 2 * BLOCK * count // chunks.size)
    pieces = (chunks[..., run, :] for run in runs(count, step))
    return np.concatenate([keys_of(piece, largest).min(axis=-1) for piece in pieces], axis=-1)


def _positions(mask: Array, k: int) -> Array:
    """Where each row's k marks are."""
    *lead, n = mask.shape
    positions: Array = mask.ravel().nonzero()[0].reshape(*lead, k) - _row_starts(lead, n)
    return positions


def _gather(rows: Array, positions: Array) -> Array:
    """Index each row by its own positions. `rows` may have further axes, which come along."""
    lead = positions.shape[:-1]
    if not lead:
        return rows[positions]
    if rows.flags.c_contiguous:
        n, *rest = rows.shape[len(lead) :]
        return rows.reshape(-1, *rest).take(positions + _row_starts(lead, n), axis=0)
    gathered: Array = rows[(*np.indices((*lead, 1), sparse=True)[:-1], positions)]
    return gathered


def _row_starts(lead: Sequence[int], n: int) -> Array:
    return np.arange(0, math.prod(lead) * n, n).reshape(*lead, 1)
