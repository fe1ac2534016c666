"""Nearest neighbours."""

from __future__ import annotations

import math
from typing import NamedTuple

from teletensor._base.args import as_int, public
from teletensor._core.dispatch import Value, call
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import tensor
from teletensor_protocol.ops import neighbours
from teletensor_protocol.ops.neighbours import Metric

__all__ = ["knn"]


class Neighbours(NamedTuple):
    """Best first, with the int64 indices of their rows in the corpus."""

    scores: Tensor
    indices: Tensor


@public
def knn(
    queries: Value, corpus: Tensor, k: int, *, metric: Metric = "ip", mask: Value | None = None
) -> Neighbours:
    """The `k` rows of `corpus` that are nearest to each query, found exactly.

    Each score is computed in float64 and rounded to the inputs' dtype, or float32 if that is wider.
    They rank as in `topk`: NaN is the greatest, and among equal scores the lowest index wins.

    Args:
        queries: Floats of shape (..., width). The results have shape (..., k), and are sharded
            like the queries.
        corpus: Floats of shape (rows, width). Their dtype need not be that of the queries.
        metric: "ip" for the largest inner products, "cosine" for the largest cosines (0 with a
            zero vector), or "l2" for the smallest squared distances.
        mask: A bool for each row of the corpus: whether it may be found. With fewer than `k` rows
            allowed, the rest have index -1 and the score -inf, or inf for "l2".
    """
    first = corpus._data.parts[0].device
    if not isinstance(queries, Tensor):
        queries = tensor(queries, device=first)
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a string, not {type(metric).__name__}")
    if queries.ndim == 0:
        raise ValueError("the queries need at least one dimension")
    *batch, width = queries.shape
    attrs = {"k": as_int(k, "k"), "metric": metric}
    inputs = [queries.reshape(math.prod(batch), width), corpus, *([] if mask is None else [mask])]
    return Neighbours(*(x.reshape(*batch, k) for x in call(neighbours.knn, inputs, attrs)))
