"""Attention with the whole matrix of scores, in double precision."""

import numpy as np

from tests.support.arrays import wide


def weights(query, key, mask=None, causal=False, scale=None):
    """The softmax of the scores, and their logsumexp. A query that sees no key has zeros."""
    query, key = wide(query), wide(key).repeat(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = scores if mask is None else scores + wide(mask)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    totals = np.logaddexp.reduce(scores, -1)
    return np.exp(scores - np.where(totals == -np.inf, 0, totals)[..., None]), totals


def both_passes(query, key, value, grad, survival=1, **scoring):
    """The result, the logsumexp, and the gradients of query, key and value."""
    softmax, totals = weights(query, key, **scoring)
    group = query.shape[1] // key.shape[1]
    query, grad = wide(query), wide(grad)
    key, value = wide(key).repeat(group, 1), wide(value).repeat(group, 1)
    to_softmax = grad @ value.mT * survival
    to_scores = softmax * (to_softmax - (to_softmax * softmax).sum(-1, keepdims=True))
    to_scores *= scoring.get("scale") or query.shape[-1] ** -0.5
    shared = [to_scores.mT @ query, (softmax * survival).mT @ grad]
    shared = [x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in shared]
    return softmax * survival @ value, totals, to_scores @ key, *shared
