"""Nearest neighbours, where the corpus or the queries are sharded.

Queries travel to the corpus, and k candidates from each shard travel back. Only for sharded queries
does a small corpus travel instead. Copies come before searches, or they would queue behind them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from teletensor._core.dispatch import call
from teletensor._sharded import cuts, gathering, moving
from teletensor._sharded.cuts import Pieces, Span
from teletensor._sharded.job import Job, across
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Attrs, neighbours

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor


@across(neighbours.knn)
def _knn(job: Job) -> list[Pieces]:
    queries, corpus, *mask = job.inputs
    if corpus.sharded_dim == 1:
        gathering.home_with_room([corpus], 0, [cuts.home_of(corpus)])
    spread = corpus.sharded_dim == 0 and len(cuts.filled(corpus)) > 1
    if queries.sharded_dim == 0 and _worth_copying(corpus, queries, spread):
        cut = cuts.cut_of(queries)
        copies = [[moving.on(x, span.device) for x in (corpus, *mask)] for span in cut]
        pairs = zip(queries.shards, copies, strict=True)
        found = [call(job.op, [shard, *copy], job.attrs) for shard, copy in pairs]
        return [Pieces(0, each) for each in zip(*found, strict=True)]

    home = cuts.home_of(corpus)
    cut = tuple(s for s, _ in cuts.filled(corpus)) if spread else (Span(home, 0, len(corpus)),)
    shards = list(zip(cut, *(cuts.recut(x, 0, cut) for x in (corpus, *mask)), strict=True))
    if queries.sharded_dim != 0:
        return cuts.whole(*_search(queries, shards, job.attrs, home))
    if queries.nbytes <= cuts.COPIED_BYTES:  # Then all of them share one pass over the corpus.
        results = _search(moving.on(queries, home), shards, job.attrs, home)
        return [Pieces(0, cuts.recut(x, 0, cuts.cut_of(queries))) for x in results]
    found = [_search(own, shards, job.attrs, cuts.device_of(own)) for own in queries.shards]
    return [Pieces(0, each) for each in zip(*found, strict=True)]


def _worth_copying(corpus: Tensor, queries: Tensor, spread: bool) -> bool:
    return corpus.nbytes <= cuts.COPIED_BYTES and (not spread or corpus.nbytes <= queries.nbytes)


def _search(
    queries: Tensor, shards: list[tuple[Span, *tuple[Tensor, ...]]], attrs: Attrs, home: Device
) -> list[Tensor]:
    """Each of `shards` is a span, its rows of the corpus, and its part of any mask."""
    k, largest, masked = attrs["k"], attrs["metric"] != "l2", len(shards[0]) > 2
    copies = [moving.on(queries, span.device) for span, *_ in shards]
    found = []
    for copy, (span, *own) in zip(copies, shards, strict=True):
        own_k = k if masked else min(k, span.length)
        best, rows = call(neighbours.knn, [copy, *own], {**attrs, "k": own_k})
        found.append(
            (best, rows.where(rows < 0, rows + span.start) if masked else rows + span.start)
        )
    scores, indices = (
        moving.cat([moving.on(x, home) for x in xs], 1) for xs in zip(*found, strict=True)
    )
    if len(shards) == 1:
        return [scores, indices]
    # Laid end to end, ties are in the order of their indices. Blanks must lose even to a NaN.
    if masked:
        blank, order = (indices < 0).to(dtypes.uint8).sort(1)
        scores, indices = scores.gather(1, order), indices.gather(1, order)
        scores = scores if largest else scores.masked_fill(blank > 0, math.nan)
    scores, won = scores.topk(k, 1, largest)
    indices = indices.gather(1, won)
    return [
        scores.masked_fill(indices < 0, math.inf) if masked and not largest else scores,
        indices,
    ]
