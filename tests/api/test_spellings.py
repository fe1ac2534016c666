"""The other ways in which PyTorch lets a call be written."""

import numpy as np
import pytest

import teletensor as tt
from tests.support.arrays import assert_same

pytestmark = pytest.mark.usefixtures("cluster")

ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_sizes_may_be_given_by_name():
    x = tt.tensor(ARRAY)
    for make in (tt.zeros, tt.ones, tt.empty, tt.rand, tt.randn, x.new_zeros):
        assert make(size=(3, 2), dtype=tt.float64).shape == (3, 2)
    assert_same(x.reshape(shape=(3, 2)), ARRAY.reshape(3, 2))
    assert_same(tt.reshape(shape=(3, 2), input=x), ARRAY.reshape(3, 2))
    assert_same(x.permute(dims=(1, 0)), ARRAY.T)
    assert_same(x[0].expand(size=(2, 3)), ARRAY[[0, 0]])
    assert_same(x.repeat(repeats=(1, 2)), np.tile(ARRAY, (1, 2)))
    assert_same(x.resize_(size=(2,)), ARRAY[0, :2])
    with pytest.raises(TypeError, match="zeros: give each of size once"):
        tt.zeros(2, size=(3,))


def test_a_bool_in_place_of_dim_is_unbiased():
    x = tt.tensor([1.0, 3.0])
    assert (x.var(False).item(), x.var(True).item(), x.std(False).item()) == (1, 2, 1)
    assert [each.item() for each in tt.var_mean(x, False)] == [1, 2]


def test_in_looks_at_every_element():
    x = tt.tensor(ARRAY)
    assert 4 in x
    assert 7 not in x


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "amin", "amax", "any", "all"])
def test_reductions_take_out(name):
    expected = getattr(np, name)(ARRAY, 0)
    out = tt.empty(0, dtype=expected.dtype)
    assert getattr(tt, name)(tt.tensor(ARRAY), 0, out=out) is out
    assert_same(out, expected)


def test_joining_and_selecting_take_out_and_arrays():
    x, out = tt.tensor(ARRAY), tt.empty(0)
    assert tt.cat([-ARRAY, x], out=out) is out
    assert_same(out, np.concatenate([-ARRAY, ARRAY]))
    assert tt.stack([x, -ARRAY], 1, out=out) is out
    assert_same(out, np.stack([ARRAY, -ARRAY], 1))
    assert tt.index_select(x, 0, [1], out=out) is out
    assert_same(out, ARRAY[[1]])


def test_non_blocking_is_accepted():
    x = tt.zeros(2, 3).copy_(ARRAY, non_blocking=True)
    assert_same(x.to(tt.float64, non_blocking=True), ARRAY.astype(np.float64))


def test_a_list_of_integers_never_passes_through_floats():
    assert_same(tt.tensor([[2**63 + 1], [1]]), np.array([[2**63 + 1], [1]], np.uint64))
    assert tt.tensor([2.0**63, 1]).dtype == tt.float32
    with pytest.raises(ValueError, match="does not fit"):
        tt.tensor([2**63, -1])


def test_products_and_solvers_upload_arrays():
    matrix, vector = np.diag([2.0, 4.0]), np.array([2.0, 8.0])
    a, x = tt.tensor(matrix), tt.tensor(vector)
    assert x.dot(vector).item() == 68
    assert_same(tt.mv(matrix, x), matrix @ vector)
    assert_same(a.mm(matrix), matrix @ matrix)
    assert_same(x.outer(vector), np.outer(vector, vector))
    assert_same(x.addmv(matrix, vector), vector + matrix @ vector)
    assert tt.linalg.solve(a, vector).tolist() == pytest.approx([1, 2])
    assert tt.linalg.lstsq(a, vector).solution.tolist() == pytest.approx([1, 2])
    assert tt.cholesky_solve(x[:, None], matrix)[:, 0].tolist() == pytest.approx([0.5, 0.5])
