import teletensor as tt
from teletensor_protocol import dtypes
from teletensor_protocol.ops.neighbours import POINTS
from tests.ops.harness import Case, others, sample
from tests.support.neighbours import METRICS, brute_force


def samples(make):
    for metric in METRICS:
        yield sample(make(4, 8), make(37, 8), 3, metric=metric)
    yield sample(make(3), make(6, 3), 6)
    yield sample(make(2, 3, 1), make(5, 1), 1, metric="l2")
    yield sample(make(2, 3), make(6, 3), 0)
    yield sample(make(0, 3), make(6, 3), 2)


def bad(make):
    queries, corpus = make(2, 3), make(6, 3)
    yield ValueError, sample(queries, corpus, 7)
    yield ValueError, sample(queries, corpus, -1)
    yield ValueError, sample(queries, make(6, 4), 1)
    yield ValueError, sample(make(2, 0), make(6, 0), 1)
    yield ValueError, sample(queries, make(3), 1)
    yield ValueError, sample(make(), corpus, 1)
    yield ValueError, sample(queries, corpus, 1, metric="l1")
    yield ValueError, sample(queries, corpus, 1, mask=tt.ones(5, dtype=tt.bool))
    yield TypeError, sample(queries, corpus, 1, mask=tt.ones(6))
    yield TypeError, sample(queries, corpus, 1.0)
    yield ValueError, sample(queries, corpus, 1, mask=tt.ones(3, 6, dtype=tt.bool))
    yield ValueError, sample(queries, corpus, 1, ids=tt.arange(5))
    yield TypeError, sample(queries, corpus, 1, ids=tt.ones(6))


def in_pytorch(torch, queries, corpus, k, metric="ip"):
    q, c = queries.double()[..., None, :], corpus.double()
    if metric == "cosine":
        scores = torch.cosine_similarity(q, c, -1)
    else:
        scores = ((q - c) ** 2 if metric == "l2" else q * c).sum(-1)
    return scores.to(corpus.dtype).topk(k, largest=metric != "l2")


CASES = [
    Case(
        "knn",
        "knn",
        (dtypes.float32, dtypes.float64),  # Half types give float32; see worker/test_search.py.
        samples,
        brute_force,
        ulps=2,
        scale=20,
        refuses=others(POINTS),
        bad=bad,
        pytorch=in_pytorch,
    )
]
