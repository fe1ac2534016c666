"""topk, var, nonzero and resize_ along the sharded dimension."""

import numpy as np
import pytest

import teletensor as tt
from tests.ops.cases.order import stable_order
from tests.support.arrays import assert_same

UNEVEN = (2, 0, 4, 1)


@pytest.fixture
def array():
    """Few distinct values, so that ties fall across shards."""
    return np.random.default_rng(0).integers(-2, 3, (7, 7, 7)).astype(np.float32)


def test_smallest_per_row_with_one_column_on_each_worker(group):
    x = tt.tensor([[1, 4, 2, 5, 3], [7, 1, 8, 0, 2]], device=group(5).sharded(1))
    assert x.topk(3, largest=False).indices.tolist() == [[0, 2, 4], [3, 1, 4]]


@pytest.mark.parametrize("dim", range(3))
def test_topk_has_global_indices_under_the_tie_rule(group, array, dim):
    array[array == 2] = np.nan
    x = tt.tensor(array, device=group(4).sharded(dim, UNEVEN))
    for k, largest in [(0, True), (1, False), (3, True), (6, False), (7, True)]:
        indices = stable_order(array, dim, largest).take(range(k), dim)
        assert_same(x.topk(k, dim, largest).indices, indices)
        assert_same(x.topk(k, dim, largest).values, np.take_along_axis(array, indices, dim))


@pytest.mark.parametrize("dim", range(3))
def test_the_first_extreme_wins_across_shards(group, array, dim):
    array[0, 0] = 0
    x = tt.tensor(array, device=group(4).sharded(dim, UNEVEN))
    assert (x.argmax().item(), x.argmin().item()) == (array.argmax(), array.argmin())
    assert_same(x.argmax(dim), array.argmax(dim))


def test_std_skips_an_empty_shard(group):
    x = tt.tensor([1.0, 2.0, 3.0], device=group(4).sharded(0, (0, 1, 1, 1)))
    assert x.std(correction=0).item() == pytest.approx(0.8164966)


def test_var_is_as_exact_as_on_one_worker(group):
    sharded = group(3).sharded()
    assert tt.tensor([2281.5, 2281.25], device=sharded).var().item() == 0.03125
    assert tt.full((1000, 2), 0.1, dtype=tt.float64, device=sharded).std(0).tolist() == [0, 0]
    halves = tt.tensor([-300, 300, 0, 0], dtype=tt.float16, device=sharded)
    assert_same(halves.var(correction=0), np.float16(45000))
    data = np.random.default_rng(0).normal(1e4, 1, (3001, 5)).astype(np.float32)
    exact = data.astype(np.float64).var(0, ddof=1)
    np.testing.assert_allclose(tt.tensor(data, device=sharded).var(0), exact, rtol=1e-6)


@pytest.mark.parametrize("dim", range(3))
def test_nonzero_is_row_major_stays_sharded_and_waits_once(group, five, array, dim):
    x = tt.tensor(array, device=group(4).sharded(dim, UNEVEN))
    before = five.stats().round_trips
    rows = x.nonzero()
    assert five.stats().round_trips == before + 1
    assert [shard.device for shard in rows.shards] == five.devices[:4]
    assert_same(rows, np.argwhere(array))


def test_resize_adds_rows_to_the_last_shard_and_to_rebalances(group):
    sharded = group(3).sharded()
    x = tt.arange(12, device=sharded).reshape(6, 2)
    x.resize_(9, 2)[6:] = -1
    assert [len(shard) for shard in x.shards] == [2, 2, 5]
    balanced = x.to(sharded)
    assert [len(shard) for shard in balanced.shards] == [3, 3, 3]
    assert balanced.to(sharded) is balanced
    assert x.to(x.device) is x
    assert balanced.view(-1).tolist() == [*range(12), *[-1] * 6]
    assert [len(shard) for shard in x.resize_(3, 2).shards] == [2, 1, 0]
    assert x.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_resize_never_shows_or_writes_another_row(group):
    x = tt.arange(1, 7, device=group(3).sharded())
    old = x[:]
    assert x.resize_(1).resize_(3).resize_(7).tolist() == [1, 2, 3, 4, 5, 6, 0]
    x[2] = 99
    assert old.tolist() == [1, 2, 99, 4, 5, 6]
    assert x.resize_(2)[:].resize_(4).tolist() == [1, 2, 0, 0]
    swapped = tt.from_shards(tt.arange(4, device=x.shards[0].device).split(2)[::-1])
    assert swapped.resize_(5).tolist() == [2, 3, 0, 1, 0]


def test_other_resizes_are_refused(group):
    by_rows, by_columns = (tt.ones(4, 4, device=group(2).sharded(dim)) for dim in (0, 1))
    for x, size in [(by_rows, (4, 5)), (by_rows, (16,)), (by_columns, (5, 4))]:
        with pytest.raises(ValueError, match=r"resize_: .*only the leading dimension"):
            x.resize_(size)
        assert x.resize_(4, 4).sum().item() == 16


def test_a_tensor_three_times_one_workers_memory(backend):
    limit, columns = 16 << 20, 1024
    rows = 3 * limit // 4 // columns
    with tt.local(4, backend=backend, memory_limit=limit) as cluster:
        for dim in (0, 1):
            x = tt.zeros(rows, columns, device=cluster.sharded(dim))
            marks = [(5, 1000), (rows // 2, 3), (rows - 1, 512)]
            for value, place in enumerate(marks, 1):
                x[place] = value
            assert x.nonzero().tolist() == [list(place) for place in marks]
            assert x.topk(1, dim=0).indices[0, 512].item() == rows - 1
            assert x.topk(1, dim=1).indices[5].item() == 1000
            assert x.var(correction=0).item() == pytest.approx(14 / x.size - (6 / x.size) ** 2)
            del x
        assert cluster.stats().bytes_sent + cluster.stats().bytes_received < 1 << 20
