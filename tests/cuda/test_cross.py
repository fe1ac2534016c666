"""The kernel of cross products, whose three stores go to one tensor, against NumPy."""

import numpy as np
import pytest

from teletensor_protocol.ops.linalg import cross
from tests.cuda.support import run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64", "complex64"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((70_001, 3), 1), ((3, 70_001), 0), ((3, 1 << 17), 0), ((300, 3, 258), 1)]
)
def test_along_any_dimension_and_through_views(gpu, dtype, shape, dim):
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for _ in range(2))
    first = b[tuple(slice(None if at == dim else 1) for at in range(b.ndim))]
    for other in (b, b.T.copy().T, b[::-1], first):
        wanted = np.cross(a, other, axis=dim)
        np.testing.assert_array_equal(run(gpu, cross, a, other, dim=dim), wanted)
