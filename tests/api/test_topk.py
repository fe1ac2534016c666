import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import assert_same

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_nan_ranks_above_infinity_whatever_its_sign(dtype, nan):
    x = tt.tensor(np.array([-1, nan, np.inf, 1]).astype(dtype))
    values, indices = x.topk(1)
    assert np.isnan(values.item())
    assert indices.tolist() == [1]
    assert [part.tolist() for part in x.topk(1, largest=False)] == [[-1], [0]]


def test_the_lowest_index_wins_and_comes_first():
    assert tt.tensor([3, 2, 3, 2, 1, 1]).topk(3).indices.tolist() == [0, 2, 1]
    assert tt.ones(5000).topk(4, largest=False).indices.tolist() == [0, 1, 2, 3]


def test_zeros_tie_and_keep_their_signs_and_subnormals_are_ordered():
    values, indices = tt.tensor([-0.0, 1e-45, 0.0, -1e-45, -0.0]).topk(4)
    assert indices.tolist() == [1, 0, 2, 4]
    assert np.signbit(values.numpy()).tolist() == [False, True, False, True]


def test_smallest_per_row():
    x = tt.tensor([[1, 4, 2, 5, 3], [7, 1, 8, 0, 2]])
    assert x.topk(3, largest=False).indices.tolist() == [[0, 2, 4], [3, 1, 4]]


def test_out_is_resized_and_may_be_the_input():
    x, indices = tt.tensor([[1.0, 4.0, 2.0], [7.0, 1.0, 8.0]]), tt.empty(0, dtype=tt.int64)
    result = tt.topk(x, 2, out=(x, indices))
    assert result.values is x
    assert result.indices is indices
    assert_same(x, np.float32([[4, 2], [8, 7]]))
    assert indices.tolist() == [[1, 2], [2, 0]]


def test_a_refused_out_changes_nothing():
    values = tt.zeros(1)
    with pytest.raises(TypeError, match="int64"):
        tt.topk(tt.ones(5), 3, out=(values, tt.zeros(1)))
    assert values.tolist() == [0]
