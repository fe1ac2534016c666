"""A GPU finds bad data after the host has gone on. The outcome must be as if it had waited."""

import numpy as np
import pytest

import teletensor as tt


def bad_rows(x):
    return x.index_select(0, tt.tensor([0, 1, 7]))


def raises_once(x, message="index 7 is out of range"):
    with pytest.raises(IndexError, match=message):
        x.numpy()


WRITES = {
    "elementwise": lambda x, value: x.add_(value),
    "copy": lambda x, value: x.copy_(value),
    "through an index": lambda x, value: x.index_copy_(0, tt.tensor([2, 0, 0]), value + 5),
    "added through an index": lambda x, value: x.index_add_(0, tt.tensor([2, 0, 0]), value + 5),
    "under a mask": lambda x, value: x.masked_scatter_(x > 0, value),
    "as out": lambda x, value: tt.cumsum(value, 0, out=x),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_from_a_failed_op_is_skipped_and_so_are_later_ones(cluster, write):
    x, other = tt.ones(3), tt.ones(3)
    write(x, bad_rows(other) * 2)
    x += 100
    other += 1
    result = x * 2
    raises_once(x)
    assert (x.tolist(), other.tolist()) == ([1, 1, 1], [2, 2, 2])
    raises_once(result)
    raises_once(result)


@pytest.mark.parametrize("dtype", [tt.bfloat16, tt.float32], ids=str)
@pytest.mark.parametrize("count", [1, 3, 300_000])
@pytest.mark.parametrize("method", ["index_copy_", "index_add_"])
def test_an_op_with_one_bad_index_writes_nothing(cluster, method, count, dtype):
    x, index = tt.zeros(5, 2, dtype=dtype), np.arange(count) % 5
    index[-1] = 7
    getattr(x, method)(0, tt.tensor(index), tt.ones(count, 2, dtype=dtype))
    raises_once(x)
    assert not x.any().item()


@pytest.mark.parametrize("method", ["index_add", "index_add_"])
def test_no_slice_is_added_if_one_index_is_bad(cluster, method):
    x, source = tt.zeros(5, 40, dtype=tt.float16), tt.ones(60, 40, dtype=tt.float16)
    raises_once(getattr(x, method)(0, tt.tensor([1] * 59 + [7]), source))
    raises_once(getattr(x, method)(0, tt.arange(3), bad_rows(source[:3])))
    assert not x.any().item()


def test_what_follows_from_a_failure_is_no_new_failure(cluster):
    ones = tt.ones(3)
    index = bad_rows(tt.arange(3)) + 50
    picked, size = ones[index], ones / (index - 50)
    with pytest.raises(IndexError, match="index 7"):
        size.nonzero()
    raises_once(picked)
    cluster.synchronize()


def test_each_failure_is_raised_once_and_in_order_however_many_ops_lie_between(cluster):
    x, index, total = tt.ones(3), tt.arange(3), tt.zeros(3)
    for step in range(150):
        if step % 70 == 5:
            x[index + step]
        total += x[index]
    for step in (5, 75, 145):
        with pytest.raises(IndexError, match=f"index ({step}|{step + 1}|{step + 2}) "):
            cluster.synchronize()
    cluster.synchronize()
    assert total.tolist() == [150] * 3


def test_a_failure_outlives_many_ops_that_succeed(cluster):
    x, index = tt.ones(3), tt.arange(3)
    x += bad_rows(x)
    for _ in range(100):
        x += tt.ones(3)[index]
    raises_once(x)
    assert x.tolist() == [1, 1, 1]


def test_a_source_that_is_too_short_for_its_mask_writes_nothing(cluster):
    x = tt.zeros(3).masked_scatter_(tt.ones(3) > 0, tt.ones(2))
    with pytest.raises(ValueError, match="picks 3 elements, and the source has 2"):
        x.numpy()
    assert x.tolist() == [0, 0, 0]


def test_a_histogram_of_data_with_no_finite_range(cluster):
    with pytest.raises(ValueError, match=r"from 1\.0 to inf is not finite"):
        tt.histc(tt.tensor([1.0, np.inf]), 4).numpy()


def test_one_clients_failure_stops_no_write_of_another(backend, workers):
    worker = workers.start(backend=backend)
    with worker.connect() as first, worker.connect() as second:
        x, y = (tt.ones(3, device=each.devices[0]) for each in (first, second))
        x += x[tt.tensor([0, 1, 7], device=x.device)]
        y += y[tt.tensor([0, 1, 2], device=y.device)]
        raises_once(x)
        assert y.tolist() == [2, 2, 2]
        second.synchronize()


NOTHING_MOVES = {
    "a read": lambda index: tt.ones(5, 0).index_select(0, index),
    "a write": lambda index: tt.ones(5, 0).index_add(0, index, tt.ones(2, 0)),
    "no rows": lambda index: tt.ones(0, 2).index_add(0, index, tt.ones(2, 2)),
}


@pytest.mark.parametrize("call", NOTHING_MOVES.values(), ids=NOTHING_MOVES)
def test_an_index_is_checked_though_nothing_moves(cluster, call):
    raises_once(call(tt.tensor([7, 7])))


def test_a_mask_needs_a_source_only_if_it_picks(cluster):
    x = tt.ones(3)
    x.masked_scatter_(x < 0, tt.ones(0))
    x.masked_scatter_(x > 0, tt.ones(0))
    with pytest.raises(ValueError, match="picks 3 elements, and the source has 0"):
        x.numpy()
    assert x.tolist() == [1, 1, 1]


def test_a_sparse_tensor_with_a_bad_index_is_not_added(cluster):
    x = tt.ones(3)
    x += tt.sparse_coo_tensor(tt.tensor([[0, 7]]), tt.ones(2), (3,))
    raises_once(x)
    assert x.tolist() == [1, 1, 1]
