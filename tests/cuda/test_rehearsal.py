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


@pytest.mark.parametrize("length", [1, 7, 48, 256])
@pytest.mark.parametrize("dtype", ["i1", "f4", "f8"])
def test_short_sorts(gpu, dtype, length):
    x = (3 * rng.standard_normal((length, 3, 41))).astype("i1").astype(dtype)
    values, indices = run(gpu, order.topk, x, k=length, dim=0, largest=False)
    np.testing.assert_array_equal(indices, x.argsort(0, stable=True))
    np.testing.assert_array_equal(values, np.sort(x, 0))


def test_reductions(gpu):
    x, attrs = rng.standard_normal((2, 90_002), "f4")[:, 1:], {"dims": (1,), "keepdim": False}
    var, mean = run(gpu, reduction.var_mean, x, dtype=x.dtype, correction=0, root=False, **attrs)
    np.testing.assert_allclose([var, mean], [x.var(1, "f8"), x.mean(1, "f8")], 1e-6, 1e-7)
    np.testing.assert_array_equal(run(gpu, reduction.max_, x, **attrs), [x.max(1), x.argmax(1)])
    np.testing.assert_array_equal(run(gpu, reduction.amin, x, **attrs), x.min(1))
