"""More elements than 32 bits can count, through the public API."""

import pytest

import teletensor as tt

pytestmark = pytest.mark.gpu

LENGTH = 2**31 + 1001
PLACES = [5, 2**31 - 1, 2**31 + 7, LENGTH - 1]


@pytest.fixture(scope="module")
def x():
    """Zeros, with 1, 2, 3 and 4 at PLACES."""
    with tt.local(1, backend="cupy"):
        x = tt.zeros(LENGTH, dtype=tt.int8)
        x[tt.tensor(PLACES)] = tt.tensor([1, 2, 3, 4], dtype=tt.int8)
        yield x


def test_indices_and_masks(x):
    assert x[tt.tensor(PLACES)].tolist() == x[x > 0].tolist() == [1, 2, 3, 4]
    assert x.index_add(0, tt.tensor([PLACES[2]] * 2), x[[5, 5]])[PLACES[2]].item() == 5


def test_a_scan(x):
    totals = x.cumsum(0, dtype=tt.int8)
    assert totals[tt.tensor([4, *PLACES])].tolist() == [0, 1, 3, 6, 10]


def test_counts(x):
    assert tt.bincount(x).tolist() == [LENGTH - 4, 1, 1, 1, 1]


def test_ranks(x):
    assert [each.item() for each in x.kthvalue(LENGTH - 1)] == [3, PLACES[2]]
    assert [each.item() for each in x.kthvalue(LENGTH - 4)] == [0, LENGTH - 2]


def test_a_cat(x):
    joined = tt.cat([x[5:6], x, x[-1:]])
    assert joined[tt.tensor([0, *(at + 1 for at in PLACES), -1])].tolist() == [1, 1, 2, 3, 4, 4]
