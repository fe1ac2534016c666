import numpy as np
import pytest

import teletensor as tt

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize(
    ("plane", "geometry", "pooled"),
    [((6, 5), (3, 2, 0), (3, 2)), ((6, 5), (3, 2, 1), (4, 3)), ((6, 7), (1, 2, 0), (3, 4))],
)
def test_ceil_mode_drops_a_window_wholly_outside(plane, geometry, pooled):
    for pool in (tt.max_pool2d, tt.avg_pool2d):
        assert pool(tt.ones(1, *plane), *geometry, ceil_mode=True).numpy().shape == (1, *pooled)


def test_padding_counts_in_an_average_but_overhang_does_not():
    corner, edge = 8 / 9, 4 / 3
    expected = [[[corner, edge, corner], [edge, 2, edge], [corner, edge, corner]]]
    np.testing.assert_allclose(tt.avg_pool2d(tt.full((1, 3, 3), 2.0), 3, 1, 1), expected, 1e-6)
    row = tt.arange(7.0).view(1, 1, 7)
    assert tt.avg_pool2d(row, (1, 2), (1, 3), ceil_mode=True).tolist() == [[[0.5, 3.5, 6]]]


@pytest.mark.parametrize(
    ("window", "index"), [([-np.inf] * 4, 0), ([1, 5, 5, 2.0], 1), ([np.nan, 9, np.nan, 1], 2)]
)
def test_the_first_maximum_or_the_last_nan_wins(window, index):
    value, found = tt.max_pool2d(tt.tensor(window).view(1, 2, 2), 2, return_indices=True)
    np.testing.assert_equal((value.item(), found.item()), (window[index], index))


def test_stochastic_picks_by_the_running_sum():
    x = tt.tensor([[[1.0, 2.0], [3.0, 4.0]]])
    for u, picked in [(0.25, 2), (0.65, 4)]:
        for dtype in (tt.float16, tt.float64):
            uniform = tt.full((1, 1, 1), u, dtype=dtype)
            assert tt.stochastic_pool2d(x, 2, uniform=uniform).item() == picked
    assert tt.stochastic_pool2d(x, 2, training=False).item() == 3
    assert tt.stochastic_pool2d(-x, 2, training=False).item() == 0
    assert tt.stochastic_pool2d(x * 0, 2, return_indices=True)[1].item() == 0


def test_stochastic_draws_follow_the_weights_and_the_generator():
    x = tt.tensor([[1.0, 2.0], [3.0, 4.0]]).expand(20_000, 2, 2)
    first, second = (
        tt.stochastic_pool2d(x, 2, generator=tt.Generator().manual_seed(3)).numpy()
        for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)
    shares = np.bincount(first.ravel().astype(int)) / len(x)
    np.testing.assert_allclose(shares, [0, 0.1, 0.2, 0.3, 0.4], atol=0.015)
