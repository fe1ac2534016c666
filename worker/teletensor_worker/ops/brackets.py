"""One pass that keeps the few elements of each line that lie between two values."""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import blocks, runs
from teletensor_protocol.ops import selection as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.convert import store
from teletensor_worker.ops.registry import implements

_LINES = 16  # That are read together, since they may share their cache lines.
_CACHED = 1 << 18  # Elements of those.
_LONGEST = 1 << 16  # Elements of one.


@implements(rows.bracket)
def bracket(
    backend: Backend, outputs: list[Array], x: Array, low: Array, high: Array, *, capacity: int
) -> None:
    if not low.size:
        return
    for bundle in blocks(x.shape[:-1], _LINES):
        _sift(backend, *(each[bundle] for each in (*outputs, x, low, high)))


def _sift(
    backend: Backend, inside: Array, below: Array, counts: Array, x: Array, low: Array, high: Array
) -> None:
    xp, dtype, capacity = backend.xp, dtypes.widen_half(x.dtype), inside.shape[-1]
    lows, highs = (backend.download(each).astype(dtype) for each in (low, high))
    lines = list(np.ndindex(x.shape[:-1]))
    # Neighbouring ranks often have one bracket, which is then filled once.
    firsts = {}
    for line in lines:
        ends = list(zip(lows[line].tolist(), highs[line].tolist(), strict=True))
        firsts[line] = [ends.index(each) for each in ends]
    under, found = np.zeros(low.shape, np.int64), np.zeros(low.shape, np.int64)
    step = min(_CACHED // len(lines), _LONGEST)
    for run in runs(x.shape[-1], step):
        segment = xp.ascontiguousarray(x[..., run], dtype)
        for line in lines:
            for at in ((*line, number) for number in set(firsts[line])):
                values = segment[line]
                is_less = values < lows[at]
                kept = values[xp.flatnonzero((values <= highs[at]) > is_less)]
                room = inside[at][found[at] : found[at] + len(kept)]
                room[...] = kept[: len(room)]
                under[at] += int(xp.count_nonzero(is_less))
                found[at] += len(kept)
    for line in lines:
        for number, first in enumerate(firsts[line]):
            at, same = (*line, number), (*line, first)
            under[at], found[at] = under[same], found[same]
            if number != first:
                inside[at] = inside[same]
                continue
            count = min(found[at], capacity)
            store(
                backend, inside[at][:count], xp.sort(inside[at][:count].astype(dtype, copy=False))
            )
            store(backend, inside[at][count:], high[at[:-1]][number : number + 1])
    store(backend, below, xp.asarray(under))
    store(backend, counts, xp.asarray(found))
