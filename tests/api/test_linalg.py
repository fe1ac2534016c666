"""What the op table's samples cannot say about products, solvers and distances."""

import os

import numpy as np
import pytest

import teletensor as tt
from teletensor import linalg
from teletensor_worker.backends.cpu.backend import NumpyBackend
from teletensor_worker.ops import distance
from tests.cpu.samples import scratch_bytes
from tests.support.arrays import assert_same, wide

RNG = np.random.default_rng(0)

SINGULAR = [
    [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
    [[1, 2, 0], [2, 4, 0], [0, 0, 1]],
    [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]],  # Rounding leaves no pivot at zero.
]


def assert_refused(result, words):
    with pytest.raises(tt.RemoteError, match=words) as caught:
        (result[-1] if isinstance(result, tuple) else result).numpy()
    assert isinstance(caught.value, ValueError)


def test_the_module_has_only_public_names():
    assert sorted(name for name in vars(linalg) if not name.startswith("__")) == linalg.__all__


def test_results_have_names_and_no_call_waits(cluster):
    a = tt.eye(3)
    before = cluster.stats().round_trips
    assert linalg.qr(a)._fields == ("Q", "R")
    assert linalg.svd(a)._fields == ("U", "S", "Vh")
    assert linalg.eig(a)._fields == linalg.eigh(a)._fields == ("eigenvalues", "eigenvectors")
    assert linalg.slogdet(a)._fields == ("sign", "logabsdet")
    assert linalg.lstsq(a, a)._fields == ("solution", "residuals", "rank", "singular_values")
    assert a.geqrf()._fields == ("a", "tau")
    assert cluster.stats().round_trips == before


@pytest.mark.parametrize("dtype", [tt.float32, tt.float64, tt.complex64], ids=str)
def test_a_singular_matrix_is_an_error_alone_or_in_a_batch(cluster, dtype):
    for rows in SINGULAR:
        for a in (tt.tensor(rows, dtype), tt.tensor([np.eye(3), rows, np.eye(3)], dtype)):
            assert_refused(linalg.inv(a), "inv failed .* singular")
            assert_refused(linalg.solve(a, tt.tensor([1, 0, 0], dtype)), "singular")


def test_bad_scaling_and_zero_right_sides_are_not_singular(cluster):
    scales = np.array([1e-12, 1, 1e12])
    a = (np.eye(3) + 0.25) * scales[:, None] / scales**0.5
    assert_same(linalg.inv(tt.tensor(a, tt.float32)), np.float32(np.linalg.inv(a)), ulps=32)
    assert linalg.solve(tt.eye(2), tt.zeros(2)).tolist() == [0, 0]


def test_a_zero_on_a_triangles_diagonal_is_an_error(cluster):
    a, b = tt.tensor([[1.0, 2], [0, 0]]), tt.ones(2, 1)
    assert_refused(linalg.solve_triangular(a, b, upper=True), "singular")
    assert_refused(tt.cholesky_solve(b, a), "singular")
    assert_refused(tt.cholesky_inverse(a), "singular")
    assert linalg.solve_triangular(a, b, upper=True, unitriangular=True).tolist() == [[-1], [1]]


def test_cholesky_refuses_what_is_not_positive_definite(cluster):
    for rows in ([[1, 2], [2, 1]], [[1, 1], [1, 1]], [[-1, 0], [0, 1]]):
        for a in (rows, [np.eye(2), rows]):
            assert_refused(linalg.cholesky(tt.tensor(a, tt.float32)), "not positive-definite")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_factorisations_refuse_what_is_not_finite(cluster, bad):
    a = tt.tensor([[2, 0], [bad, 2]])
    direct = ("inv", "det", "slogdet", "cholesky", "qr")
    for name in (*direct, "svd", "svdvals", "pinv", "eig", "eigvals", "eigh", "eigvalsh"):
        assert_refused(getattr(linalg, name)(a), f"{name} failed .* NaN or infinity")
    for result in (linalg.solve(a, tt.ones(2)), linalg.lstsq(a, tt.ones(2)), a.geqrf()):
        assert_refused(result, "NaN or infinity")
    # The triangle that is not read may hold anything.
    assert linalg.eigvalsh(a, "U").tolist() == [2, 2]
    assert linalg.cholesky(2 * a, upper=True).tolist() == [[2, 0], [0, 2]]


def test_nan_on_the_right_side_stays_in_its_column(cluster):
    a, b = tt.tensor([[2.0, 1], [0, 2]]), tt.tensor([[np.nan, 3], [np.nan, 2]])
    for x in (linalg.solve(a, b), linalg.solve_triangular(a, b, upper=True)):
        assert_same(x, np.float32([[np.nan, 1], [np.nan, 1]]), ulps=2)


def test_routines_that_take_a_singular_matrix(cluster):
    a = tt.ones(3, 3)
    assert (linalg.det(a).item(), *map(float, linalg.slogdet(a))) == (0, 0, -np.inf)
    assert_same(linalg.pinv(a), np.full((3, 3), 1 / 9, np.float32), ulps=16)
    assert linalg.pinv(0 * a).tolist() == (0 * a).tolist()
    solution, residuals, rank, _ = linalg.lstsq(a[:, :2], tt.tensor([1.0, 2, 3]))
    assert_same(solution, np.float32([1, 1]), ulps=16)
    assert_same(residuals, np.float32([2]), ulps=16)
    assert rank.item() == 1


def test_pinv_takes_a_tolerance_for_each_matrix(cluster):
    a = tt.tensor([[4.0, 0], [0, 1]]).expand(2, 2, 2)
    for tolerance in ({"rtol": tt.tensor([0.1, 0.5])}, {"atol": tt.tensor([0, 2])}):
        assert_same(linalg.pinv(a, **tolerance)[:, 1, 1], np.float32([1, 0]), ulps=4)


def test_batches_of_larger_matrices(cluster):
    """CuPy changes routines with the size."""
    large = RNG.normal(size=(2, 260, 260)) + 1j * RNG.normal(size=(2, 260, 260))
    tall, hermitian = large[:, :40, :35], (large + large.mT.conj())[:, :35, :35]
    u, s, vh = linalg.svd(tt.tensor(tall), full_matrices=False)
    values, vectors = linalg.eigh(tt.tensor(hermitian))
    for ours, wanted in [
        (
            large @ linalg.solve(tt.tensor(large), tt.tensor(large[..., :2].real)),
            large[..., :2].real,
        ),
        (u * s.unsqueeze(-2) @ vh, tall),
        (vectors * values.unsqueeze(-2) @ vectors.mT.conj(), hermitian),
    ]:
        np.testing.assert_allclose(ours.numpy(), wanted, atol=1e-9)


def test_mixed_dtypes_are_promoted_and_out_is_resized(cluster):
    out = tt.empty(0, dtype=tt.float64)
    assert linalg.solve(tt.eye(2) * 2, tt.ones(2, dtype=tt.float64), out=out) is out
    assert_same(out, np.array([0.5, 0.5]))
    assert tt.addmm(tt.ones(1), tt.ones(1, 2).long(), tt.ones(2, 1).double(), out=out) is out
    assert_same(out, np.array([[3.0]]))


def test_a_term_times_zero_is_ignored_even_if_it_is_nan(cluster):
    nan, one = tt.full((1, 1), np.nan), tt.ones(1, 1)
    assert tt.addmm(nan, one, one, beta=0).item() == tt.addmm(one, nan, one, alpha=0).item() == 1
    assert nan.addmm_(one, one, beta=0).item() == 1


def test_alpha_brings_a_float16_product_back_into_range(cluster):
    a = tt.full((1, 1, 4), 256, dtype=tt.float16)
    assert_same(tt.baddbmm(a[..., :1], a, a.mT, alpha=1 / 64), np.float16([[[4352]]]))


def test_in_place_forms_may_read_their_target_and_keep_its_shape(cluster):
    a = tt.tensor([[1.0, 2], [3, 4]])
    assert a.addmm_(a, a.T).tolist() == [[6, 13], [14, 29]]
    with pytest.raises(ValueError, match="does not fit"):
        a[0].addmm_(a, a)
    with pytest.raises(TypeError, match="cannot be stored"):
        a.long().addmm_(a, a)


@pytest.mark.parametrize("dtype", [tt.float32, tt.float64], ids=str)
@pytest.mark.parametrize("count", [3, 700])
def test_cdist_is_accurate_for_near_points_far_from_zero(cluster, dtype, count):
    a = (1000 + 100 * RNG.normal(size=(count, 5))).astype(dtype)
    b = np.concatenate([a, np.nextafter(a, 0)])
    b[1, 0] = np.nan
    wanted = np.linalg.norm(wide(a)[:, None] - wide(b), axis=-1)
    assert_same(tt.cdist(tt.tensor(a), tt.tensor(b)), wanted.astype(dtype), ulps=32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [tt.float16, tt.float32], ids=str)
def test_long_products_with_a_vector(dtype):
    with tt.local(1, backend="cupy"):
        x = tt.full((1 << 12, 1 << 12), 300, dtype=dtype)  # Its squares are beyond float16.
        signs = (1 - tt.arange(1 << 12) % 2 * 2).to(dtype)
        assert tt.dot(x.view(-1), (x * signs).view(-1)).item() == 0
        assert (x @ (signs.clamp_min(0) / 2048)).equal(x[0])
        assert tt.addmv(signs, x.T, signs * 300).equal(signs)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 1e30), ("float32", 1e-30), ("float64", 1e300), ("float64", 1e-300)],
)
def test_cdist_reaches_both_ends_of_the_range(cluster, dtype, size, count):
    a, b = np.zeros((count, 2), dtype), np.tile(np.array([3, 4], dtype) * size, (count, 1))
    for p, length in [(2, 5), (3, 91 ** (1 / 3)), (1000, 4)]:
        wanted = np.full((count, count), length * size, dtype)
        assert_same(tt.cdist(tt.tensor(a), tt.tensor(b), p), wanted, ulps=4)
    assert tt.cdist(tt.tensor([[0.0]]), tt.tensor([[3.0]]), p=1000).item() == 3


@pytest.mark.parametrize("p", [1, 2])
def test_cdist_needs_little_scratch(p):
    points = RNG.normal(size=(1500, 16)).astype(np.float32)
    out = np.empty((1500, 1500), np.float32)
    assert (
        scratch_bytes(lambda: distance.cdist(NumpyBackend(), [out], points, points, p=p)) < 12 << 20
    )
    np.testing.assert_allclose(out[-1], np.linalg.norm(points - points[-1], p, axis=1), 1e-6)


def test_a_worker_without_scipy_says_what_to_install(workers, tmp_path):
    (tmp_path / "scipy.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with workers.start(env=os.environ | {"PYTHONPATH": path}).connect():
        with pytest.raises(tt.RemoteError, match=r"teletensor\[scipy\]"):
            linalg.solve_triangular(tt.eye(2), tt.eye(2), upper=True).numpy()
        assert linalg.inv(tt.eye(1)).item() == 1
