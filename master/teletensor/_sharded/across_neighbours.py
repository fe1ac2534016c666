"""Nearest neighbours, where the corpus or the queries are sharded.

Queries travel to the corpus, and k candidates from each shard travel back. Only for sharded queries
does a small corpus travel instead. Copies come before searches, or they would queue behind them.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple, cast

from teletensor._base import sites
from teletensor._core.dispatch import call, wrap
from teletensor._sharded import cuts, gathering, merging, moving
from teletensor._sharded.backing import Sharded
from teletensor._sharded.cuts import Pieces, Span
from teletensor._sharded.job import Job, across
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Attrs, Spec, neighbours

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor


class _Shard(NamedTuple):
    span: Span
    corpus: Tensor
    ids: Tensor | None


def look_up(ids: Tensor, rows: Tensor, *, masked: bool) -> Tensor:
    """The ids of rows that were found, and -1 for padding."""
    if len(ids) == 0:
        return rows
    found = ids[rows].to(dtypes.int64)
    return rows.where(rows < 0, found) if masked else found


def takes_ids(queries: Tensor, corpus: Tensor, ids: Tensor) -> bool:
    """Whether each shard can look up its own candidates, which saves asking them all again."""
    dims = queries.sharded_dim, corpus.sharded_dim, ids.sharded_dim
    return dims == (None, 0, 0) and len(corpus) > 0 and cuts.cut_of(corpus) == cuts.cut_of(ids)


def search_with_ids(inputs: list[Tensor], ids: Tensor, attrs: Attrs) -> list[Tensor]:
    """For arguments that `takes_ids` accepts."""
    queries, corpus, *mask = inputs
    neighbours.knn.infer([Spec.of(x._data.layout) for x in inputs], attrs)
    workers = cast(Sharded, corpus._data).workers
    for part in (part for x in inputs for part in x._data.parts):
        if part.device not in workers:
            raise ValueError(f"{part.device} is of another cluster; move its tensor with .to()")
    pairs = zip(cuts.filled(corpus), cuts.filled(ids), strict=True)
    shards = [_Shard(span, rows, own) for (span, rows), (_, own) in pairs]
    found = _search(queries, shards, mask, attrs, cuts.home_of(corpus))
    return [wrap(Sharded.of(workers, each)) for each in cuts.whole(*found)]


@across(neighbours.knn)
def _knn(job: Job) -> list[Pieces]:
    queries, corpus, *mask = job.inputs
    if corpus.sharded_dim == 1:
        gathering.home_with_room([corpus], 0, [cuts.home_of(corpus)])
    spread = corpus.sharded_dim == 0 and len(cuts.filled(corpus)) > 1
    if queries.sharded_dim == 0 and _worth_copying(corpus, queries, spread):
        cut = cuts.cut_of(queries)
        copies = [
            [moving.on(x, span.device) for x in (corpus, *_of_queries(mask, span))] for span in cut
        ]
        pairs = zip(queries.shards, copies, strict=True)
        found = [call(job.op, [shard, *copy], job.attrs) for shard, copy in pairs]
        return [Pieces(0, each) for each in zip(*found, strict=True)]

    home = cuts.home_of(corpus)
    cut = tuple(s for s, _ in cuts.filled(corpus)) if spread else (Span(home, 0, len(corpus)),)
    shards = [_Shard(*each, None) for each in zip(cut, cuts.recut(corpus, 0, cut), strict=True)]
    if queries.sharded_dim != 0:
        return cuts.whole(*_search(queries, shards, mask, job.attrs, home))
    if queries.nbytes <= cuts.COPIED_BYTES:  # Then all of them share one pass over the corpus.
        results = _search(moving.on(queries, home), shards, mask, job.attrs, home)
        return [Pieces(0, cuts.recut(x, 0, cuts.cut_of(queries))) for x in results]
    found = [
        _search(own, shards, _of_queries(mask, span), job.attrs, span.device)
        for span, own in zip(cuts.cut_of(queries), queries.shards, strict=True)
    ]
    return [Pieces(0, each) for each in zip(*found, strict=True)]


def _worth_copying(corpus: Tensor, queries: Tensor, spread: bool) -> bool:
    return corpus.nbytes <= cuts.COPIED_BYTES and (not spread or corpus.nbytes <= queries.nbytes)


def _of_queries(mask: list[Tensor], span: Span) -> list[Tensor]:
    return [x if x.ndim == 1 else x[span.start : span.stop] for x in mask]


def _search(
    queries: Tensor, shards: list[_Shard], mask: list[Tensor], attrs: Attrs, home: Device
) -> list[Tensor]:
    """`mask` has one tensor, or none."""
    k, largest, masked = attrs["k"], attrs["metric"] != "l2", bool(mask)
    cut = tuple(shard.span for shard in shards)
    masks = [cuts.recut(x, x.ndim - 1, cut) for x in mask]
    copies = moving.on_each(queries, [span.device for span in cut])
    lengths, site = tuple([stop - start for _, start, stop in cut]), sites.current(1)
    found = []
    for (span, corpus, ids), length, copy, *own in zip(
        shards, lengths, copies, *masks, strict=True
    ):
        own_attrs = attrs if masked or k <= length else {**attrs, "k": length}
        best, rows = call(neighbours.knn, [copy, corpus, *own], own_attrs, site=site)
        if ids is not None:
            found.append([best, look_up(ids, rows, masked=masked), *([rows < 0] if masked else [])])
        else:
            found.append([best, rows.where(rows < 0, rows + span.start) if masked else rows])
    with moving.Shipment() as shipment:
        scores, names, *blanks = (shipment.join(xs, 1, home) for xs in zip(*found, strict=True))
    if len(shards) == 1:
        return [scores, names]
    if not masked and shards[0].ids is None:
        return list(merging.best(scores, names, lengths, k, 1, largest))
    # Laid end to end, ties are in the order of their indices. Blanks must lose even to a NaN.
    if masked:
        blank, order = (blanks[0] if blanks else names < 0).to(dtypes.uint8).sort(1)
        scores, names = scores.gather(1, order), names.gather(1, order)
        scores = scores if largest else scores.masked_fill(blank > 0, math.nan)
    scores, won = scores.topk(k, 1, largest)
    if masked and not largest:
        scores = scores.masked_fill(blank.gather(1, won) > 0, math.inf)
    return [scores, names.gather(1, won)]
