"""Random rows have no reference values, so their samples are judged as distributions."""

import numpy as np
import pytest
from scipy import stats

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import assert_same, wide

DISTRIBUTIONS = {"rand": stats.uniform, "randn": stats.norm}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_follow_the_distribution(name, cluster):
    generator = tt.Generator().manual_seed(1)
    for dtype in dtypes.INEXACT:
        draws = getattr(tt, name)(200, 100, dtype=dtype, generator=generator)
        assert (draws.shape, draws.dtype) == ((200, 100), dtype)
        values = wide(draws.numpy()).ravel().view(np.float64)
        if name == "randn" and dtype in dtypes.COMPLEX:
            values *= np.sqrt(2)
        assert stats.kstest(values, DISTRIBUTIONS[name].cdf).statistic < 0.02
        assert name != "rand" or (values.min() >= 0 and values.max() < 1)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_seed_repeats_and_calls_differ(name, cluster):
    draw = getattr(tt, name)
    tt.manual_seed(7)
    first, second = draw(50).numpy(), draw(50).numpy()
    tt.manual_seed(7)
    assert_same(draw(50), first)
    assert not np.array_equal(first, second)
    assert [draw(shape).numpy().shape for shape in [(), (0, 3)]] == [(), (0, 3)]
    with pytest.raises(TypeError, match=f"^{name}: .*int32"):
        draw(3, dtype=tt.int32)
