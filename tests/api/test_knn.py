import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import LAYOUTS, assert_same, place
from tests.support.neighbours import METRICS, assert_found

nan, inf = np.nan, np.inf


@pytest.mark.parametrize("metric", METRICS)
def test_float32_queries_keep_their_precision_against_a_float16_corpus(cluster, metric):
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(3, 16)).astype(np.float32)
    corpus = rng.normal(size=(100_001, 16)).astype(np.float16)
    found = tt.knn(queries, tt.tensor(corpus), 4, metric=metric)
    assert_found(found, queries, corpus, 4, metric)


def test_rows_that_differ_only_below_float16_in_the_query_are_told_apart(cluster):
    corpus = tt.tensor([[1, 0]] * 500 + [[0, 1]], dtype=tt.float16)
    scores, indices = tt.knn([1, 1 + 2**-20], corpus, 2)
    assert (scores.tolist(), indices.tolist()) == ([1 + 2**-20, 1], [500, 0])


def test_l2_does_not_cancel_for_near_points(cluster):
    corpus = tt.tensor([[4096.0, 4096 + step / 1024] for step in range(100, -1, -1)])
    scores, indices = tt.knn(corpus[-1], corpus, 3, metric="l2")
    assert (scores.tolist(), indices.tolist()) == ([0, 2**-20, 2**-18], [100, 99, 98])


@pytest.mark.parametrize(
    ("metric", "scores", "indices"),
    [
        ("ip", [nan, 2, -inf, -inf, -inf], [3, 2, 4, -1, -1]),
        ("cosine", [nan, nan, 1, -inf, -inf], [3, 4, 2, -1, -1]),
        ("l2", [1, inf, nan, inf, inf], [2, 4, 3, -1, -1]),
    ],
)
def test_masked_rows_never_appear_and_blanks_come_last(cluster, metric, scores, indices):
    corpus = tt.tensor([[nan], [1], [2], [nan], [-inf]])
    found = tt.knn([1.0], corpus, 5, metric=metric, mask=[False, False, True, True, True])
    assert_same(found.scores, np.float32(scores))
    assert found.indices.tolist() == indices


def test_with_a_mask_k_may_exceed_the_corpus(cluster):
    scores, indices = tt.knn(tt.ones(1, 3), tt.ones(0, 3), 2, mask=np.zeros(0, bool))
    assert (scores.tolist(), indices.tolist()) == ([[-inf, -inf]], [[-1, -1]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_a_half_corpus_and_a_mask(cluster, layout):
    rng = np.random.default_rng(0)
    queries, mask = rng.normal(size=(9, 24)), rng.random(300) < 0.5
    corpus = rng.normal(size=(300, 24)).astype(np.float16)
    there = place(corpus, layout)
    for key in (np.s_[:, :], np.s_[:, 1:17], np.s_[:, 8:]):
        found = tt.knn(queries[key], there[key], 3, mask=place(mask, layout))
        assert_found(found, queries[key], corpus[key], 3, mask=mask)


def test_it_does_not_wait(cluster):
    corpus = tt.randn(100, 8)
    before = cluster.stats().round_trips
    tt.knn(corpus[:5], corpus, 3, mask=corpus[:, 0] > 0)
    assert cluster.stats().round_trips == before


@pytest.mark.parametrize("short", [0, 1])
def test_a_half_corpus_just_long_enough_for_full_groups(cluster, short):
    """At k=1, groups reach 128 rows here, and a GPU turns to its fused kernel."""
    rng = np.random.default_rng(0)
    corpus = rng.standard_normal((9 * 2048 * 128 - short, 8), np.float32).astype(np.float16)
    queries = corpus[-1:].astype(np.float32)
    scores, indices = tt.knn(tt.tensor(queries), tt.tensor(corpus), 1, metric="l2")
    assert (scores.item(), indices.item()) == (0, len(corpus) - 1)


def test_ids_take_the_place_of_rows_and_padding_stays(cluster):
    corpus, ids = tt.tensor([[1.0], [3], [2]]), np.uint8([70, 255, 90])
    assert tt.knn([1.0], corpus, 2, ids=ids).indices.tolist() == [255, 90]
    found = tt.knn([[1.0]], corpus, 4, ids=tt.tensor(ids), mask=[True, False, True]).indices
    assert (found.dtype, found.tolist()) == (tt.int64, [[90, 70, -1, -1]])
    nothing = tt.knn([1.0], corpus[:0], 1, ids=ids[:0], mask=np.zeros(0, bool))
    assert nothing.indices.tolist() == [-1]


@pytest.mark.parametrize("metric", METRICS)
def test_each_query_may_have_a_mask_of_its_own(cluster, metric):
    rng = np.random.default_rng(0)
    queries, corpus = rng.normal(size=(2, 3, 8)), rng.normal(size=(500, 8)).astype(np.float16)
    masks = rng.random((2, 3, 500)) < np.linspace(0, 0.03, 6).reshape(2, 3, 1)
    found = tt.knn(queries, tt.tensor(corpus), 5, metric=metric, mask=masks)
    assert_found(found, queries, corpus, 5, metric, masks)


def test_int8_scores_are_exact_where_float32_would_tie(cluster):
    corpus, queries = np.full((300, 2048), -128, np.int8), np.full((1, 2048), 127, np.int8)
    corpus[:, 0], corpus[200, 0] = 126, 127
    scores, indices = tt.knn(queries, tt.tensor(corpus), 2, metric="l2")
    assert (scores.tolist(), indices.tolist()) == ([[2047 * 255**2, 2047 * 255**2 + 1]], [[200, 0]])
    assert tt.knn(np.float32(queries), tt.tensor(corpus), 1).scores.dtype == tt.float32
