"""Ops that are written on arrays give the same from their prepared launches."""

import numpy as np
import pytest

from teletensor_protocol.ops import order, reduction
from tests.cuda.support import run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)


@pytest.mark.parametrize(("shape", "k", "dim"), [((3, 9001), 20, 1), ((70_001, 2), 30_000, 0)])
def test_topk(gpu, shape, k, dim):
    x = rng.standard_normal(shape, "f4")[1:]
    _, indices = run(gpu, order.topk, x, k=k, dim=dim, largest=False)
    np.testing.assert_array_equal(indices, x.argsort(dim, stable=True).take(range(k), dim))


def test_reductions(gpu):
    x, attrs = rng.standard_normal((2, 90_002), "f4")[:, 1:], {"dims": (1,), "keepdim": False}
    var, mean = run(gpu, reduction.var_mean, x, dtype=x.dtype, correction=0, root=False, **attrs)
    np.testing.assert_allclose([var, mean], [x.var(1, "f8"), x.mean(1, "f8")], 1e-6, 1e-7)
    np.testing.assert_array_equal(run(gpu, reduction.max_, x, **attrs), [x.max(1), x.argmax(1)])
    np.testing.assert_array_equal(run(gpu, reduction.amin, x, **attrs), x.min(1))
