import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import teletensor as tt
from tests.support.arrays import assert_same
from tests.support.properties import seeded

pytestmark = pytest.mark.usefixtures("cluster")


def test_the_same_shape_keeps_the_strides():
    x = tt.arange(6).view(3, 2).T
    assert x.resize_(2, 3) is x
    assert x.stride() == x.resize_(2, 3, strides=(-1, 2)).stride() == (1, 2)
    assert x.resize_(2, 3, strides=(3, 1)).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_missing_strides_are_filled_from_the_back():
    assert tt.zeros(1).resize_(2, 3, strides=(-1, 2)).stride() == (6, 2)
    assert tt.zeros(1).resize_(2, 0, 3).stride() == (3, 3, 1)


def test_old_bytes_stay_new_bytes_are_zero_and_views_follow():
    tt.full((1000,), 7)  # Leaves a dirty block for the allocator to hand out again.
    x = tt.arange(4)
    view = x[1:]
    x.resize_(1000)
    assert_same(x, np.r_[np.arange(4), np.zeros(996, np.int64)])
    x[1] = 9
    assert view.tolist() == [9, 2, 3]


def test_the_offset_is_kept_and_the_storage_never_shrinks():
    x = tt.arange(6)[2:]
    assert x.resize_(1).tolist() == [2]
    assert x.resize_(2, 3).tolist() == [[2, 3, 4], [5, 0, 0]]
    assert x.storage_offset() == 2


def test_zeros_in_a_size_are_kept_and_need_no_storage(device):
    x = tt.empty(0)
    before = device.memory().allocated
    assert x.resize_(1, 0, 3).numpy().shape == (1, 0, 3)
    assert device.memory().allocated == before
    assert x.resize_(()).item() == 0


def test_growing_row_by_row_seldom_waits(cluster):
    x = tt.empty(0, 8)
    before = cluster.stats().round_trips
    for row in range(2000):
        x.resize_(row + 1, 8)[row] = row
    assert cluster.stats().round_trips - before <= 12
    assert_same(x[:, 7], np.arange(2000, dtype=np.float32))


@pytest.mark.parametrize(
    ("size", "strides", "error"),
    [
        ((2, -1), None, ValueError),
        ((2**31, 2**31), None, ValueError),
        ((3,), (2**62,), ValueError),
        ((2, 3), (1,), ValueError),
        ((2.5,), None, TypeError),
        ((2**50,), None, tt.OutOfMemoryError),
    ],
)
def test_a_resize_that_fails_raises_at_the_call_and_changes_nothing(device, size, strides, error):
    x = tt.tensor([1.0, 2.0])
    before = device.memory()
    with pytest.raises(error, match="resize"):
        x.resize_(size, strides=strides)
    assert (x.tolist(), x.stride(), device.memory()) == ([1, 2], (1,), before)


def test_resize_as():
    assert tt.ones(2).resize_as_(tt.zeros(2, 2, dtype=tt.int8)).tolist() == [[1, 1], [0, 0]]


RESIZES = st.lists(st.tuples(st.integers(0, 4), st.integers(-1, 6)), max_size=3)


@seeded
@given(offset=st.integers(0, 5), resizes=st.lists(RESIZES, max_size=5))
def test_any_run_of_resizes_follows_a_model_of_the_storage(offset, resizes):
    storage = np.zeros(1000, np.int64)
    storage[:6] = range(1, 7)
    x = tt.arange(1, 7)[offset:]
    for dims in resizes:
        shape, asked = tuple(size for size, _ in dims), [stride for _, stride in dims]
        strides = x.stride()
        if shape != x.shape or any(0 <= a != b for a, b in zip(asked, strides, strict=True)):
            strides, following = [], 1
            for size, stride in reversed(dims):
                strides.insert(0, following if stride < 0 else stride)
                following = max(size, 1) * strides[0]
        x.resize_(shape, strides=asked)
        assert x.stride() == tuple(strides)
        steps = [8 * stride for stride in strides]
        assert_same(x, np.ndarray(shape, np.int64, storage, 8 * offset, steps))
