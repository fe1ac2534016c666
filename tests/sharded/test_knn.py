import numpy as np
import pytest

import teletensor as tt
from teletensor._sharded import cuts
from tests.support.arrays import assert_same
from tests.support.neighbours import METRICS, assert_found, brute_force, hard_cases

CASES = hard_cases(60, 5, 7)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", ["repeated rows", "not finite"])
def test_uneven_and_empty_shards_give_the_same_answer(group, name, metric):
    workers = group(5)
    queries, corpus = (x.astype(np.float32) for x in CASES[name])
    spread = tt.tensor(corpus, device=workers.sharded(0, [2, 0, 27, 1, 30]))
    few = np.isin(np.arange(60), [3, 30, 58, 59])
    for mask in (None, few, ~few):
        found = tt.knn(queries, spread, 9, metric=metric, mask=mask)
        assert_found(found, queries, corpus, 9, metric, mask)
        assert found.indices.device == spread.device


@pytest.mark.parametrize("limit", [0, cuts.COPIED_BYTES])
@pytest.mark.parametrize("rows", [4, 60])
@pytest.mark.parametrize("corpus_sharded", [False, True])
def test_results_are_sharded_like_the_queries(group, corpus_sharded, rows, limit, monkeypatch):
    monkeypatch.setattr(cuts, "COPIED_BYTES", limit)
    workers = group(3)
    queries, corpus, mask = CASES["plain"][0], CASES["plain"][1][:rows], np.arange(rows) % 3 > 0
    found = tt.knn(
        tt.tensor(queries, device=workers.sharded(0, [5, 0, 2])),
        tt.tensor(corpus, device=workers.sharded() if corpus_sharded else workers.devices[1]),
        3,
        metric="l2",
        mask=mask,
    )
    assert_found(found, queries, corpus, 3, "l2", mask)
    for result in found:
        assert [shard.device for shard in result.shards] == workers.devices
        assert [len(shard) for shard in result.shards] == [5, 0, 2]


def test_a_corpus_sharded_by_rows_stays_where_it_is(five, group, monkeypatch):
    monkeypatch.setattr(cuts, "COPIED_BYTES", 1 << 20)
    corpus = tt.randn(100_000, 16, device=group(5).sharded())
    before = five.stats().bytes_received
    assert tt.knn(corpus[77_777], corpus, 1, metric="l2").indices.tolist() == [77_777]
    assert five.stats().bytes_received - before < 20_000
    by_columns = corpus.to(group(5).sharded(1))
    assert tt.knn(corpus[7], by_columns, 1, metric="l2").indices.tolist() == [7]


@pytest.mark.parametrize("metric", METRICS)
def test_ids_and_masks_for_each_query_wherever_they_lie(group, metric):
    workers = group(3)
    queries, corpus = (x.astype(np.float32) for x in CASES["not finite"])
    cut, ids = workers.sharded(0, [25, 0, 35]), np.arange(60, dtype=np.int32)[::-1] - 30
    masks = np.random.default_rng(0).random((7, 60)) < np.linspace(0, 0.4, 7)[:, None]
    spread, far = tt.tensor(corpus, device=cut), workers.devices[1]
    for mask in (None, masks):
        scores, rows = brute_force(queries, corpus, 9, metric, mask)
        for own_queries, own_mask, own_ids in [
            (queries, mask, ids),
            (queries, mask if mask is None else tt.tensor(mask, device=far), tt.tensor(ids)),
            (tt.tensor(queries, device=workers.sharded()), mask, tt.tensor(ids, device=cut)),
        ]:
            found = tt.knn(own_queries, spread, 9, metric=metric, mask=own_mask, ids=own_ids)
            assert_same(found.scores, scores, ulps=1)
            assert found.indices.tolist() == np.where(rows < 0, -1, ids[rows]).tolist()
