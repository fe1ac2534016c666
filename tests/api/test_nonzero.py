import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import assert_same

pytestmark = pytest.mark.usefixtures("cluster")


def test_rows_are_int64_coordinates_in_row_major_order():
    assert_same(tt.tensor([[1, 0], [1, 1]]).nonzero(), np.array([[0, 0], [1, 0], [1, 1]]))


@pytest.mark.parametrize("shape", [(2, 2), (0, 2)])
def test_no_rows(shape):
    assert_same(tt.zeros(shape).nonzero(), np.empty((0, 2), np.int64))


@pytest.mark.parametrize("dtype", [tt.float32, tt.complex64])
def test_nan_and_subnormals_count_but_negative_zero_does_not(dtype):
    x = tt.tensor(np.array([0, -0.0, np.nan, 1e-45], dtype))
    assert x.nonzero().tolist() == [[2], [3]]
    assert_same(x.count_nonzero(), np.int64(2))


def test_indices_past_the_precision_of_float32():
    x = tt.zeros(8_388_609)
    x[-2:] = 1
    assert x.nonzero().tolist() == [[8388607], [8388608]]


@pytest.mark.parametrize("value", [np.int64(2**53 + 1), np.uint64(2**63)])
def test_large_integers_come_back_unchanged_with_their_dtype(value):
    for x in (tt.tensor(value), tt.full((1,), int(value), dtype=value.dtype)):
        assert type(x.scalar()) is type(value)
        assert x.scalar() == value
        assert x.item() == int(x) == int(value)


def test_as_tuple():
    rows, columns = tt.tensor([[1, 0], [1, 1]]).nonzero(as_tuple=True)
    assert (rows.tolist(), columns.tolist()) == ([0, 1, 1], [0, 0, 1])
    assert [part.tolist() for part in tt.tensor(3).nonzero(as_tuple=True)] == [[0]]


def test_it_waits_once_and_only_for_the_count(cluster):
    x = tt.ones(100_000)
    before = cluster.stats()
    assert x.nonzero().shape == (100_000, 1)
    assert cluster.stats().round_trips == before.round_trips + 1
    assert cluster.stats().bytes_received < before.bytes_received + 1000


def test_out_is_resized():
    out = tt.full((1,), 9)
    assert tt.nonzero(tt.tensor([[0, 5], [6, 0]]), out=out) is out
    assert out.tolist() == [[0, 1], [1, 0]]
    with pytest.raises(TypeError, match="out must have dtype int64"):
        tt.nonzero(out, out=tt.zeros(0))


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    row = tt.zeros(2**16, dtype=tt.bool)
    x = row.expand(2**15 + 1, -1)
    assert_same((~row).expand(x.shape).count_nonzero(), np.int64(2**31 + 2**16))
    row[-1] = True
    assert x.nonzero()[-1].tolist() == [2**15, 2**16 - 1]
