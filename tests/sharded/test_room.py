"""The ways that ops take when workers are short of memory give the answers of the usual ways."""

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor._sharded import cuts, room
from teletensor.nn import functional
from tests.sharded.test_across import compare, no_gathering, uneven, values  # noqa: F401
from tests.support.arrays import assert_same

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_of_room(monkeypatch):
    monkeypatch.setattr(room, "turns", lambda *_: 2)
    monkeypatch.setattr(cuts, "UNSHARDED_ELEMENTS", 199)


@pytest.mark.parametrize(
    ("shape", "dtype", "kind", "descending"),
    [
        ((400,), np.float16, "special", True),
        pytest.param((3000,), np.float64, "special", False, marks=slow),
        pytest.param((3000,), np.bool_, "ties", True, marks=slow),
        pytest.param((500, 3), np.int64, "spread", False, marks=slow),
    ],
)
def test_argsort(compare, shape, dtype, kind, descending):  # noqa: F811
    found = compare(lambda x: x.argsort(0, descending), values(shape, dtype, kind))
    assert {len(shard) for shard in found.shards} == {shape[0] // 4}


@pytest.mark.parametrize("shape", [(300,), pytest.param((300, 5), marks=slow)])
def test_picking(compare, group, shape):  # noqa: F811
    x, index = values(shape), np.random.default_rng(1).integers(-300, 300, shape)
    compare(lambda x, index: [x.take_along_dim(index, 0), x[index]], x, index)
    index[-1] = 300
    with pytest.raises(IndexError):
        uneven(group(4), x, 0)[uneven(group(4), index, 0)]


@pytest.mark.parametrize("counts", [np.arange(300) % 3, np.r_[np.zeros(200, int), 999, [1] * 99]])
def test_repeats_are_cut_evenly(compare, counts):  # noqa: F811
    found = compare(lambda x, n: xp.repeat(x, n, axis=0), values((300, 2)), counts)
    assert np.ptp([len(shard) for shard in found.shards]) <= 1


def test_a_negative_count_of_repeats_is_refused(group):
    x = uneven(group(4), np.r_[np.ones(300, int), -1], 0)
    with pytest.raises(ValueError, match="-1"):
        x.repeat_interleave(x)


def test_a_few_long_rows_stay_on_all_workers(compare):  # noqa: F811
    def rearrange(x):
        return [x.flatten(), x.reshape(2, -1), x.mT.reshape(1, 3, -1, 2), x[x > 0]]

    for result in compare(rearrange, values((3, 402)), dim=1):
        assert len({shard.device for shard in result.shards if shard.size}) == 4


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.complex128, marks=slow)])
def test_products_of_a_few_long_rows_are_cut_inside(compare, dtype):  # noqa: F811
    def products(x):
        return [x @ x.mH, x.cov(), x[None, :4] @ x.T, x[1] @ x.T, x @ x.flip(0).T.contiguous()]

    found = compare(products, values((5, 300), dtype), ulps=64, scale=100)
    assert found[0].sharded_dim is None


@slow
@pytest.mark.parametrize(("dtype", "kind"), [(np.int8, "ties"), (np.float16, "special")])
def test_sets_of_a_matrix(compare, dtype, kind):  # noqa: F811
    def sets(x):
        return [*x.unique(True, True, True), *x[:0].unique(True, True, True), *xp.unique_all(x)]

    compare(sets, values((3, 200), dtype, kind), dim=1)


@pytest.mark.parametrize(
    ("dim", "size"),
    [(1, (3, 2)), *(pytest.param(*each, marks=slow) for each in [(1, (70, 3)), (2, (2, 300))])],
)
def test_adaptive_pooling(compare, dim, size):  # noqa: F811
    shape = (2, 210, 4) if dim == 1 else (2, 5, 211)
    x = values(shape, kind="special")
    compare(lambda x: functional.adaptive_max_pool2d(x, size, True), x, dim=dim)
    x = values(shape)
    compare(lambda x: functional.adaptive_max_pool2d(x, size), x, dim=dim)
    compare(lambda x: functional.adaptive_avg_pool2d(x, size), x, dim=dim, ulps=8, scale=1)


def test_the_last_nan_is_the_maximum_of_a_window_of_any_length(device):
    x = tt.tensor([[np.nan, 1, np.nan, 2, 2]], device=device)
    assert_same(functional.adaptive_max_pool1d(x, 2, True)[1], np.array([[2, 2]]))
