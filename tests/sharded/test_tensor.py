"""Placements, shards, views and mixing."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import teletensor as tt
from tests.api.test_views import draw_shape_of
from tests.support.arrays import assert_same
from tests.support.properties import seeded
from tests.support.workers import TOKEN


def lengths(x):
    return [shard.shape[x.sharded_dim] for shard in x.shards]


def test_shards_are_writable_aliases_and_join_again_without_copying(group, five):
    x = tt.arange(7, device=five.sharded())
    assert lengths(x) == [2, 2, 1, 1, 1]
    assert [shard.device for shard in x.shards] == five.devices
    joined = tt.from_shards(x.shards[::-1])
    x.shards[0].fill_(-1)
    joined += 10
    assert x.tolist() == [9, 9, 12, 13, 14, 15, 16]
    assert joined.tolist() == [16, 15, 14, 12, 13, 9, 9]
    assert joined.device == x.device == five.sharded(1)


def test_bad_placements_and_parts(group, five):
    with pytest.raises(ValueError, match="one count for each of 5 workers"):
        five.sharded(0, (1, 2))
    with pytest.raises(ValueError, match=r"zeros: sizes \(1, 2\) do not add up"):
        tt.zeros(4, device=group(2).sharded(0, (1, 2)))
    with pytest.raises(IndexError, match="no dim 1"):
        tt.zeros(4, device=five.sharded(1))
    part = tt.zeros(2, 3, device=five.devices[0])
    for parts, error in [
        ([part, part.T], ValueError),
        ([part, part.long()], TypeError),
        ([], TypeError),
    ]:
        with pytest.raises(error, match="from_shards"):
            tt.from_shards(parts)


def test_any_shape_can_be_created_on_a_tensors_device(group):
    x = tt.ones(3, 10, device=group(3).sharded(1, (1, 0, 9)))
    assert lengths(tt.zeros_like(x)) == [1, 0, 9]
    for shape in [(), (0,), (1,), (10,), (2, 3, 4)]:
        made = tt.ones(shape, device=x.device)
        assert made.device == x.device == x.sum().device
        assert_same(made, np.ones(shape, np.float32))


def test_shards_do_not_share_a_random_stream(group):
    first, second = tt.rand(20, device=group(2).sharded()).shards
    assert not np.array_equal(first.numpy(), second.numpy())


@pytest.mark.slow
@seeded
@given(shape=npst.array_shapes(max_dims=3, max_side=6), data=st.data())
def test_any_chain_of_views_reads_and_writes_what_numpy_would(group, shape, data):
    base_array = array = np.arange(math.prod(shape)).reshape(shape)
    dim = data.draw(st.integers(0, len(shape) - 1))
    bounds = sorted(data.draw(st.lists(st.integers(0, shape[dim]), min_size=2, max_size=2)))
    base = x = tt.tensor(array, device=group(3).sharded(dim, np.diff([0, *bounds, shape[dim]])))
    for _ in range(3):
        dims = data.draw(st.permutations(range(array.ndim)))
        x, array = x.permute(dims), array.transpose(dims)
        key = np.index_exp[data.draw(npst.basic_indices(array.shape, allow_newaxis=True))]
        x, array = x[key], array[key if ... in key else (*key, ...)]
        assert_same(x, array)
        if array.size:
            new = draw_shape_of(data.draw, array.size)
            assert_same(x.reshape(new), array.reshape(new))
    x += 1000
    array += 1000
    assert_same(base, base_array)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_diagonal_is_a_view(group, dim):
    x = tt.zeros(5, 6, device=group(3).sharded(dim))
    x.diagonal(1).fill_(1)
    assert_same(x, np.eye(5, 6, 1, np.float32))


def test_operands_that_are_cut_differently_or_not_at_all(group, five):
    array, three = np.arange(30.0).reshape(5, 6), group(3)
    x = tt.tensor(array, device=three.sharded(0, (4, 0, 1)))
    plain = tt.tensor(array, device=three.devices[1])
    for other in (tt.tensor(array, device=three.sharded(1)), plain, array):
        assert_same(x * other, array * array)
        assert (other * x).device == x.device
    plain += x
    assert (plain.device, plain.sum().item()) == (three.devices[1], 2 * array.sum())
    assert_same(x.to(three.devices[2]), array)
    with pytest.raises(ValueError, match="another cluster"):
        x + tt.ones(1, device=five.devices[4])


def test_an_input_that_overlaps_its_output_is_as_if_copied_first(group, five):
    array = np.arange(36).reshape(6, 6)
    x = tt.tensor(array, device=group(3).sharded())
    x += x.T
    x[1:] = x[:-1]
    assert_same(x, (array + array.T)[[0, 0, 1, 2, 3, 4]])
    y = tt.from_shards([tt.full((1,), n, device=five.devices[0]) for n in range(3)])
    y[1:] = y[:-1]
    assert y.tolist() == [0, 0, 1]


def test_rows_are_picked_and_placed_wherever_they_are(group):
    array = np.arange(16).reshape(8, 2)
    x = tt.tensor(array, device=group(3).sharded())
    assert_same(x[x[:, 0] % 4 == 0], array[array[:, 0] % 4 == 0])
    assert_same(x[[7, -8, 3, 7], [0, 1, 1, 0]], array[[7, -8, 3, 7], [0, 1, 1, 0]])
    x[[6, 0, 6]] = array[[6, 0, 6]] = [[-1, -2], [-3, -4], [-5, -6]]
    assert_same(x, array)
    with pytest.raises(IndexError, match="index 8"):
        x[tt.tensor([0, 8], device=x.device)] = 99
    assert_same(x, array)


def test_k_means_needs_no_loop_over_shards(group):
    points = np.random.default_rng(0).normal(size=(500, 3))
    x = tt.tensor(points, device=group(3).sharded())
    centres, expected = x[:4].clone(), points[:4]
    for _ in range(3):
        labels = tt.cdist(x, centres).argmin(1)
        sums = tt.zeros_like(centres).index_add_(0, labels, x)
        centres = sums / labels.bincount(minlength=4)[:, None]
        nearest = np.linalg.norm(points[:, None] - expected, axis=2).argmin(1)
        expected = np.stack([points[nearest == label].mean(0) for label in range(4)])
    assert lengths(labels) == lengths(x)
    np.testing.assert_allclose(centres, expected)


def test_a_failure_on_every_shard_is_raised_once(group, five):
    x = tt.ones(6, 2, device=five.sharded())
    x.index_fill_(1, tt.tensor([2], device=five.devices[0]), 0)
    with pytest.raises(IndexError):
        x.numpy()
    assert x.sum().item() == 12


def test_a_lost_worker_spoils_only_the_tensors_with_a_shard_on_it(workers):
    started = [workers.start() for _ in range(2)]
    with tt.connect(*(worker.address for worker in started), token=TOKEN, timeout=0.5) as cluster:
        x = tt.arange(6, device=cluster.sharded())
        cluster.synchronize()
        started[1].kill()
        with pytest.raises(tt.WorkerLostError, match=started[1].address):
            x.sum().item()
        assert (x[:3] * 2).tolist() == [0, 2, 4]
        assert (x[:3] * np.array([2])).tolist() == [0, 2, 4]
        assert x[:2][[1, 0, 1]].tolist() == [1, 0, 1]
        assert x[:2].expand(2, 2).reshape(-1).nonzero().tolist() == [[1], [3]]


def test_an_empty_out_takes_any_shape(group):
    x = tt.ones(4, 3, device=group(2).sharded())
    out = x.new_empty(0)
    assert tt.add(x, 1, out=out) is out
    assert lengths(out) == [2, 2]
    assert_same(out, np.full((4, 3), 2, np.float32))
    with pytest.raises(ValueError, match="only the leading dimension"):
        x[:0].resize_(2, 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_gathered_tensor_stays_spoiled_if_any_shard_was(group, five, dim):
    for bad in range(2):
        parts = [tt.ones(2, 2, device=device) for device in five.devices[:2]]
        parts[bad] = parts[bad][parts[bad].long()[0] + 1]
        gathered = tt.from_shards(parts, dim).to(five.devices[0])
        for _ in range(2):
            with pytest.raises(IndexError):
                gathered.numpy()


def test_shares_of_a_product_are_not_rounded_to_half_precision(group):
    sharded = group(2).sharded()
    for dtype, a, b, product in [
        (tt.float16, [300, 300, 300, 300], [300, 300, -300, -300], 0),
        (tt.bfloat16, [256, 1, -256, 0], [1, 1, 1, 1], 1),
    ]:
        assert (tt.tensor(a, dtype, sharded) @ tt.tensor(b, dtype, sharded)).item() == product
    long = tt.full((1,), 2**-6, dtype=tt.float16, device=sharded.devices[0]).expand(5 << 20)
    assert (tt.from_shards([long, long]) @ tt.from_shards([long, long])).item() == 2560


def test_a_small_operand_reaches_every_worker_in_two_transfers_each(group, five):
    x, row = tt.ones(5, 5, device=five.sharded()), np.arange(5, dtype=np.float32)
    tickets = five.devices[0]._exchange._numbers
    first = next(tickets) + 1
    assert_same(x * row, np.tile(row, (5, 1)))
    assert next(tickets) - first == 2 * 4
