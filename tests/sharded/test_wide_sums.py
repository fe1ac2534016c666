"""Sums of doubles along the sharded dimension, which nothing wider can hold."""

import numpy as np
import pytest

import teletensor as tt

BIG = 2.0**1023

# Three elements go to each of two workers.
COLUMNS = [
    ([BIG, BIG, BIG, -BIG, -BIG, -BIG / 2], BIG / 2),
    ([BIG, BIG, 0, 0, -BIG, 0], BIG),
    ([BIG, BIG, 0, BIG, 0, 0], np.inf),
    ([BIG, BIG, 0, -np.inf, 0, 0], -np.inf),
    ([np.inf, 0, 0, -np.inf, 0, 0], np.nan),
    ([5e-324, 0, 0, 5e-324, 0, 0], 1e-323),
]


@pytest.mark.parametrize("wrap", [lambda f: f, tt.compile], ids=["plain", "compiled"])
def test_a_shards_sum_may_overflow_where_the_whole_does_not(group, wrap):
    columns, sums = map(np.array, zip(*COLUMNS, strict=True))
    x = tt.tensor(columns.T, device=group(2).sharded())
    np.testing.assert_array_equal(wrap(lambda x: x.sum(0))(x).numpy(), sums)


def test_each_part_of_a_complex_sum_is_kept_in_range_by_itself(group):
    (large, large_sum), (small, small_sum) = COLUMNS[0], ([1e-300] * 6, 6 * 1e-300)
    x = tt.tensor(np.array(large) + 1j * np.array(small), device=group(2).sharded())
    assert x.sum().item() == complex(large_sum, small_sum)
