"""Nearest neighbours."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

from teletensor._base import host
from teletensor._base.args import as_int, public
from teletensor._core import dense
from teletensor._core.dispatch import Value, call, wrap
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import tensor
from teletensor._sharded import across_neighbours, cuts
from teletensor._sharded.backing import Sharded
from teletensor_protocol import dtypes
from teletensor_protocol.ops import Attrs, neighbours
from teletensor_protocol.ops.neighbours import Metric
from teletensor_protocol.ops.rules import require

__all__ = ["knn"]


class Neighbours(NamedTuple):
    """Best first, with the int64 indices of their rows in the corpus, or those rows' ids."""

    scores: Tensor
    indices: Tensor


@public
def knn(
    queries: Value,
    corpus: Tensor,
    k: int,
    *,
    metric: Metric = "ip",
    mask: Value | None = None,
    ids: Value | None = None,
) -> Neighbours:
    """The `k` rows of `corpus` that are nearest to each query, found exactly.

    Each score is computed in float64 and rounded to the inputs' dtype, or float32 if that is wider.
    If both inputs are int8 it stays in float64, which holds it exactly. They rank as in `topk`: NaN
    is the greatest, and among equal scores the lowest index wins.

    Args:
        queries: Floats or int8 of shape (..., width). The results have shape (..., k), and are
            sharded like the queries.
        corpus: Floats or int8 of shape (rows, width). Its dtype need not be that of the queries.
        metric: "ip" for the largest inner products, "cosine" for the largest cosines (0 with a
            zero vector), or "l2" for the smallest squared distances.
        mask: A bool for each row of the corpus: whether it may be found. Of shape (..., rows), it
            gives each query its own. With fewer than `k` rows allowed, the rest have index -1 and
            the score -inf, or inf for "l2".
        ids: An integer for each row of the corpus, to be returned as int64 in place of its index.
            Padding is still -1.
    """
    if not isinstance(corpus, Tensor):
        raise TypeError(f"the corpus must be a Tensor, not {type(corpus).__name__}")
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a string, not {type(metric).__name__}")
    if not isinstance(queries, Tensor):
        queries = tensor(queries, device=corpus._data.parts[0].device)
    if queries.ndim == 0:
        raise ValueError("the queries need at least one dimension")
    *batch, width = queries.shape
    attrs = {"k": as_int(k, "k"), "metric": metric}
    inputs = [queries.reshape(math.prod(batch), width), corpus]
    if mask is not None:
        mask = _beside(corpus, mask)
        is_batched = mask.ndim > 1 and list(mask.shape[:-1]) == batch
        inputs.append(mask.reshape(math.prod(batch), mask.shape[-1]) if is_batched else mask)
    found = _search(inputs, None if ids is None else _beside(corpus, ids), attrs)
    return Neighbours(*(x.reshape(*batch, k) for x in found))


def _search(inputs: list[Tensor], ids: Tensor | None, attrs: Attrs) -> list[Tensor]:
    if ids is None:
        return call(neighbours.knn, inputs, attrs)
    queries, corpus, *mask = inputs
    require(ids.dtype, dtypes.INTEGER, "the ids")
    if ids.shape != corpus.shape[:1]:
        raise ValueError(f"the ids must have shape {corpus.shape[:1]}, not {ids.shape}")
    plain_corpus, plain_ids = wrap(corpus._data.plain), wrap(ids._data.plain)
    if across_neighbours.takes_ids(queries, plain_corpus, plain_ids):
        return across_neighbours.search_with_ids([queries, plain_corpus, *mask], plain_ids, attrs)
    scores, rows = call(neighbours.knn, inputs, attrs)
    return [scores, across_neighbours.look_up(ids, rows, masked=bool(mask))]


def _beside(corpus: Tensor, values: Value) -> Tensor:
    """Uploads what runs along the corpus's rows in its last dimension, to where those rows are."""
    if isinstance(values, Tensor):
        return values
    array, dtype = host.as_array(values, None)
    if corpus.sharded_dim != 0 or array.shape[-1:] != corpus.shape[:1]:
        return tensor(array, dtype=dtype, device=corpus._data.parts[0].device)
    cut = cuts.cut_of(corpus)
    parts = dense.upload([(span.device, array[..., span.start : span.stop]) for span in cut], dtype)
    workers = cast(Sharded, corpus._data.plain).workers
    return wrap(Sharded.of(workers, cuts.Pieces(array.ndim - 1, [*map(wrap, parts)])))
