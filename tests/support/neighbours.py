"""Nearest neighbours by their definition, and data that is hard to search."""

import numpy as np

from teletensor_protocol import dtypes
from tests.support.arrays import assert_same, wide

METRICS = ("ip", "cosine", "l2")


def score_dtype(queries, corpus):
    dtype = dtypes.widen_half(dtypes.promote(queries.dtype, corpus.dtype))
    return dtypes.float64 if dtype == dtypes.int8 else dtype


def as_double(x):
    return wide(x).astype(np.float64)


def as_corpus(x, dtype):
    """For int8, the largest value becomes 127."""
    if dtype == dtypes.int8:
        x = np.nan_to_num(x, posinf=0, neginf=0)
        x = np.round(x * 127 / np.abs(x).max())
    return x.astype(dtype)


def brute_force(queries, corpus, k, metric="ip", mask=None, dtype=None):
    dtype = dtype or score_dtype(queries, corpus)
    if np.ndim(mask) > 1:
        pairs = zip(queries, mask, strict=True)
        each = [brute_force(query, corpus, k, metric, own, dtype) for query, own in pairs]
        return tuple(np.stack(results) for results in zip(*each, strict=True))
    rows = np.arange(len(corpus)) if mask is None else np.flatnonzero(mask)
    q, c = as_double(queries)[..., None, :], np.ascontiguousarray(as_double(corpus)[rows])
    with np.errstate(all="ignore"):
        scores = ((q - c) ** 2 if metric == "l2" else q * c).sum(-1)
        if metric == "cosine":
            a, b = (np.maximum(np.linalg.norm(x, axis=-1), 1e-12) for x in (q, c))
            scores /= a * b
        scores = scores.astype(dtype)
    keys = np.isnan(scores), np.where(np.isnan(scores), 0, scores)
    order = np.lexsort(keys[::-1] if metric == "l2" else (-keys[1], ~keys[0]))[..., :k]
    padding = [(0, 0)] * (order.ndim - 1) + [(0, k - order.shape[-1])]
    worst = np.inf if metric == "l2" else -np.inf
    return (
        np.pad(np.take_along_axis(scores, order, -1), padding, constant_values=worst),
        np.pad(rows[order], padding, constant_values=-1),
    )


def assert_found(found, queries, corpus, k, metric="ip", mask=None):
    scores, indices = brute_force(queries, corpus, k, metric, mask)
    assert_same(found[1], indices)
    assert_same(found[0], scores, ulps=64 if scores.dtype == np.float64 else 1)


def hard_cases(rows, width, count):
    """Queries and a corpus in float64, by name."""
    rng = np.random.default_rng(0)
    queries, corpus = rng.normal(size=(count, width)), rng.normal(size=(rows, width))
    broken, odd = corpus.copy(), queries.copy()
    broken[[3, rows // 2, -2], 0] = np.nan, np.inf, -np.inf
    broken[[5, -1]] = 0
    odd[0], odd[1, 0], odd[2, 0] = 0, np.nan, np.inf
    return {
        "plain": (queries, corpus),
        "repeated rows": (queries, corpus[rng.integers(0, 7, rows)]),
        "near the queries": (corpus[:count], corpus[np.arange(rows) % count] + corpus * 1e-3),
        "far from the origin": (queries + 1000, corpus + 1000),
        "products overflow float16": (queries * 1e6, np.sign(corpus) * (6e4 - corpus**2 * 1e3)),
        "subnormal in float16": (queries * 1e-6, corpus * 1e-7),
        "of many sizes": (queries, corpus * 10 ** rng.uniform(-4, 4, (rows, 1))),
        "not finite": (odd, broken),
    }
