"""Runs a function of several ops on a band of whole lines at a time.

Each op by itself would move short lines anew, and keep several wide numbers for every one of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor._sharded import cuts, moving
from teletensor._sharded.backing import Sharded
from teletensor._sharded.joining import joined_like
from teletensor._sharded.runs import is_worth_counting

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor

_BYTES_FOR_EACH_RANK = 48  # Its place, its element, and what is made of them, in 64 bits.
_SPARE_SHARES = 1.5  # What a turn may take, beside the input and the results.


def select(function: Callable[[Tensor], list[Tensor]], lines: Tensor, ranks: int) -> list[Tensor]:
    """`function` picks so many `ranks` from each line, and keeps all dimensions but the last."""
    data, dim, count = lines._data.plain, lines.sharded_dim, math.prod(lines.shape[:-1])
    if not isinstance(data, Sharded) or dim is None or lines.size <= cuts.UNSHARDED_ELEMENTS:
        return function(lines)
    cut, temporaries = data.cut, count * ranks * _BYTES_FOR_EACH_RANK
    if moves := dim == lines.ndim - 1:
        workers = cuts.reachable(data.workers)
        is_few = max(lines.shape[:-1], default=1) < len(workers)
        if is_few or len(cuts.filled(lines)) < 2 or is_worth_counting(lines, count * ranks):
            return function(lines)
        dim = max(range(dim), key=lines.shape.__getitem__)
        cut, temporaries = cuts.even_cut(workers, lines.shape[dim]), temporaries + lines.nbytes
    kept = lines.nbytes + count * ranks * lines.dtype.itemsize // 2  # Two ranks may give one.
    turns = math.ceil(temporaries / (_SPARE_SHARES * kept))
    if turns <= 1 and not moves:
        return function(lines)
    found: list[list[list[Tensor]]] = [[] for _ in cut]
    for spans in zip(*(span.split(turns) for span in cut), strict=True):
        bands = cuts.recut(lines, dim, spans)
        for own in found:
            own.append(function(bands.pop(0)))
    shards = [[moving.cat(parts, dim) for parts in zip(*own, strict=True)] for own in found]
    return [joined_like(lines, each, dim) for each in zip(*shards, strict=True)]
