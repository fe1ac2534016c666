"""Products through cuBLAS against NumPy."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from tests.cuda.product_cases import cases
from tests.cuda.support import Placed, poisoned

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

from teletensor_worker.backends.cuda.product import prepare_product  # noqa: E402

rng = np.random.default_rng(0)


def small_integers(dtype):
    """Sums of their products are exact in every dtype."""

    def make(*shape):
        values = rng.integers(-1, 2, shape)
        return np.array(values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)

    return make


def multiply(gpu, a, b, *addends, dtype=None, **settings):
    shape = np.matmul(np.empty(a.shape, bool), np.empty(b.shape, bool)).shape
    out = poisoned(gpu, shape, dtype or a.dtype)
    placed = [out, *(Placed(gpu, x) for x in (a, b, *addends))]
    layouts = [x.layout for x in placed]
    prepare_product(gpu, *layouts[:3], layouts[3:], **settings)(*(x.address for x in placed))
    return out.get()


def wide(x):
    return x.astype("c16" if x.dtype.kind == "c" else "f8")


@pytest.mark.parametrize("dtype", dtypes.INEXACT, ids=str)
@pytest.mark.parametrize("name", cases(lambda *shape: np.empty(shape)))
def test_every_layout(gpu, name, dtype):
    a, b, *addends = cases(small_integers(dtype))[name]
    wanted = 2 * (wide(a) @ wide(b)) + sum(map(wide, addends))
    np.testing.assert_array_equal(wide(multiply(gpu, a, b, *addends, alpha=2)), wanted)
    if dtype in (*dtypes.HALF, dtypes.float32):
        settings = {"alpha": 2, "activation": "relu", "budget": 4096 + 2 * wanted.size}
        got = multiply(gpu, a, b, *addends, **settings)
        np.testing.assert_array_equal(wide(got), np.maximum(wanted, 0))


def test_large_halves_of_odd_sizes(gpu):
    make = small_integers(dtypes.float16)
    a, b, bias = make(2053, 2051).T, make(2053, 2055), make(2055)
    wanted = np.maximum(a.astype("f4") @ b.astype("f4") + bias, 0)
    np.testing.assert_array_equal(multiply(gpu, a, b, bias, activation="relu"), wanted)
    np.testing.assert_array_equal(multiply(gpu, a.copy(), b, bias, activation="relu"), wanted)


def test_gelu(gpu):
    a, b, bias = (rng.standard_normal(shape, "f4") for shape in [(64, 8), (8, 32), (32,)])
    x = wide(a) @ b + bias
    wanted = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    got = multiply(gpu, a, b, bias, activation="gelu_tanh")
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [*dtypes.HALF, dtypes.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 64, 1024])
def test_an_activation_passes_nan_on(gpu, activation, dtype, rows):
    a, b = np.ones((rows, 64), dtype), np.ones((64, 256), dtype)
    a[0, 0] = np.nan
    assert np.isnan(multiply(gpu, a, b, activation=activation)[0]).all()


def test_float32_keeps_all_its_bits_unless_tf32_is_asked_for(gpu):
    a, b = np.full((512, 512), 1 + 2**-20, "f4"), np.eye(512, dtype="f4")
    np.testing.assert_array_equal(multiply(gpu, a, b), a)
    np.testing.assert_allclose(multiply(gpu, a, b, tf32=True), a, rtol=1e-3)


@pytest.mark.parametrize("dtype", dtypes.HALF, ids=str)
def test_halves_are_summed_in_float32(gpu, dtype):
    a, b = np.ones((8, 1 << 18), dtype), np.ones((1 << 18, 8), dtype)
    b[1 << 17 :], b[-1] = -1, 0
    assert (multiply(gpu, a, b) == 1).all()
    assert (multiply(gpu, a, abs(b), dtype=dtypes.float32) == 2**18 - 1).all()


def test_mixed_dtypes_and_a_very_long_batch(gpu):
    a, b = (
        small_integers(dtypes.float16)(100_000, 2, 3),
        small_integers(dtypes.float32)(100_000, 3, 2),
    )
    np.testing.assert_array_equal(multiply(gpu, a, b, dtype=b.dtype), a @ b)


def test_a_graph_replays_a_product(gpu):
    make = small_integers(dtypes.bfloat16)
    hosts = make(64, 32), make(32, 48), make(48)
    placed = [poisoned(gpu, (64, 48), dtypes.bfloat16), *(Placed(gpu, x) for x in hosts)]
    product = prepare_product(gpu, *(x.layout for x in placed[:3]), [placed[3].layout])
    gpu.capture(lambda: product(*(x.address for x in placed)))()
    a, b, bias = map(wide, hosts)
    np.testing.assert_array_equal(wide(placed[0].get()), a @ b + bias)
