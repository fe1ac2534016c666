"""Functions of complex numbers, from subnormals to infinities and on both sides of each cut."""

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes

pytestmark = pytest.mark.parametrize("dtype", dtypes.COMPLEX, ids=str)


def log1p(z):
    x, y = z.real, z.imag
    value = np.log(joined(1 + x, y))
    value.real = np.where(abs(z) < 0.5, np.log1p(2 * x + x * x + y * y) / 2, value.real)
    return value


def tanh(z):
    """With the zeros of the Array API standard."""
    value = np.tanh(z)
    value.imag = np.where(np.isinf(z.real), np.copysign(0, z.imag), value.imag)
    return value


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "log2", "log10", "round")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "log1p": log1p,
    "tanh": tanh,
}


def joined(real, imag):
    z = np.empty(real.shape, np.result_type(real, 1j))
    z.real, z.imag = real, imag
    return z


def plane(dtype):
    info = np.finfo(dtype)
    tiny, eps, top = float(info.tiny), float(info.eps), float(info.max)
    sizes = [0, tiny * eps, tiny / 7, tiny * 9, tiny**0.5 / 3, eps / 2, 3 * eps, 1e-3, 0.3, 0.6]
    sizes += [0.8, 1 - eps, 1, 1 + eps, np.pi / 2, 2, 12, 30, 1e5, 0.7 / eps, 3 / eps]
    sizes += [np.log(top) + 0.3, np.log(top) * 2.1, top**0.5 * 3, top / 3, top, np.inf]
    parts = np.array([*sizes, *np.negative(sizes), np.nan], info.dtype)
    return joined(*(each.ravel() for each in np.meshgrid(parts, parts)))


def assert_parts_agree(ours, exact, z, ulps=8):
    """Each part by itself. The standard leaves signs open beside a NaN."""
    info = np.finfo(z.dtype)
    with np.errstate(all="ignore"):
        wanted = exact.astype(z.dtype)
        is_open = np.isnan(wanted) | ~np.isfinite(z.imag) & ~np.isfinite(z.real)
        for got, want in [(ours.real, wanted.real), (ours.imag, wanted.imag)]:
            got = np.where(is_open & ((want == 0) | np.isinf(want)), np.copysign(got, want), got)
            is_right = np.isclose(got, want, ulps * info.eps, ulps * info.tiny * info.eps, True)
            is_right &= np.isnan(want) | (np.signbit(got) == np.signbit(want))
            assert is_right.all(), list(zip(z, ours, wanted, strict=True))[is_right.argmin()]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_over_the_whole_plane(cluster, name, dtype):
    z = plane(dtype)
    if name == "tan":  # The standard defines it by tanh, and NumPy by C's.
        z = z[~np.isinf(z.imag)]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](z.astype(np.clongdouble))
    assert_parts_agree(getattr(tt, name)(tt.tensor(z)).numpy(), exact, z)


def test_powers(cluster, dtype):
    z = np.array([2, -1 + 0j, complex(-1, -0.0), 0.3 - 4j, 1j], dtype)
    for exponent in (0, 1, 2, 7, -3, 0.5, -1.5, 1j, 2 - 0.5j):
        wanted = z.astype(np.clongdouble) ** exponent
        np.testing.assert_allclose(
            (tt.tensor(z) ** exponent).numpy(), wanted, 16 * np.finfo(dtype).eps
        )
    assert (tt.zeros(3, dtype=dtype) ** tt.tensor([0, 2, 0.5 + 1j])).tolist() == [1, 0, 0]


def test_subnormals_survive(cluster, dtype):
    z = (np.array([3 + 4j, -5j, 1]) * (float(np.finfo(dtype).tiny) / 64)).astype(dtype)
    x = tt.tensor(z)
    for result in (x.expm1(), x * (1 + 0j), x + 0j, x.lerp(x, 0.25), x.new_full((3,), 0j) + x):
        np.testing.assert_array_equal(result.numpy(), z)
    for p in (1, 2, np.inf):
        wanted = np.linalg.norm(z.astype(np.clongdouble), p)
        np.testing.assert_allclose(x.norm(p).item(), wanted, 1e-5)
    assert x.logical_and(x).all().item()
    np.testing.assert_allclose(x.sgn().numpy(), [0.6 + 0.8j, -1j, 1], 1e-6)
    np.testing.assert_allclose(x.rsqrt().numpy(), 1 / np.sqrt(z.astype(np.clongdouble)), 1e-6)


def test_a_chain_is_fused_and_gives_the_same_bits(cluster, backend, dtype):
    def chain(z):
        return ((z * (0.5 + 2j)).exp().log1p() ** 1.5).tanh().sigmoid()

    z, compiled = tt.tensor(np.linspace(-2 - 1j, 1 + 3j, 50).astype(dtype)), tt.compile(chain)
    np.testing.assert_array_equal(compiled(z).numpy(), chain(z).numpy())
    assert backend == "numpy" or "1 launch" in compiled.explain(z)
