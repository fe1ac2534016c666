"""The kernel of searchsorted against NumPy."""

import numpy as np
import pytest

from teletensor_protocol.ops.order import searchsorted
from tests.cuda.support import run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_one_sequence_or_one_for_each_row(gpu, dtype, side):
    odd = [np.nan, -0.0, np.inf, 1e-45, -1e-45] if "float" in dtype else []
    choices = np.array([*range(-20, 20), *odd], dtype)
    sequences, values = np.sort(rng.choice(choices, (77, 3)), 0).T, rng.choice(choices, (3, 300))
    wanted = [np.searchsorted(*pair, side) for pair in zip(sequences, values, strict=True)]
    right = side == "right"
    np.testing.assert_array_equal(run(gpu, searchsorted, sequences, values, right=right), wanted)
    got = run(gpu, searchsorted, sequences[0], values.T, right=right)
    np.testing.assert_array_equal(got, np.searchsorted(sequences[0], values.T, side))
