"""What people write by habit from PyTorch. tests/ops/test_op_db.py compares with PyTorch itself."""

import copy
import json
import math
import pickle

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import Maker, assert_same


def test_size_is_an_int_that_can_be_called(cluster):
    x = tt.zeros(2, 3)
    assert isinstance(x.size, int)
    assert (x.size, x.size(), x.size(0), x.size(dim=-1)) == (6, (2, 3), 2, 3)
    assert json.dumps(x.size) == repr(x.size) == "6"
    assert type(pickle.loads(pickle.dumps(x.size))) is type(copy.copy(x.size)) is int
    assert (x.view(x.size) + x.size).tolist() == [6] * 6
    with pytest.raises(IndexError):
        x.size(2)


def test_a_script_for_pytorch_runs(cluster):
    @tt.no_grad()
    def scores(x):
        with tt.inference_mode():
            return x.masked_fill(x < 0, tt.finfo(x.dtype).min).softmax(-1)

    array = np.array([1.0, -1.0, 1.0])
    x = tt.from_numpy(array).to(tt.float32, True)
    array[:] = 0
    assert scores(x).detach().cpu().numpy().tolist() == [0.5, 0, 0.5]
    assert tt.as_tensor(x) is x.to(x.dtype, False) is x
    assert x.to(x.dtype, False, True) is not x
    assert tt.zeros(1, requires_grad=False).tolist() == [0]
    assert (tt.iinfo(tt.int8).min, tt.finfo(tt.bfloat16).eps, tt.pi) == (-128, 2**-7, math.pi)


def test_two_numbers_give_a_tensor(cluster):
    assert_same(tt.add(1, 2), np.int64(3))
    assert_same(tt.mul(2, 1.5), np.float32(3))
    assert_same(tt.div(1, 2), np.float32(0.5))


def test_a_missing_name_points_to_the_device(cluster):
    x = tt.ones(1)
    for owner in (tt, tt.linalg, tt.fft, tt.special, tt.nn, tt.nn.functional, x):
        with pytest.raises(AttributeError, match=r"'backward'.*import teletensor\.torch"):
            owner.backward  # noqa: B018
    with pytest.raises(ValueError, match=r"no autograd.*import teletensor\.torch"):
        tt.ones(1, requires_grad=True)
    with pytest.raises(TypeError, match=r"cluster\.devices\[0\]"):
        x.to(0)
    with pytest.raises(TypeError, match="unflatten: expected a Tensor, not list"):
        tt.unflatten([1], 0, [1])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqd,bkd->bqk", [(2, 3, 4), (2, 5, 4)]),
        ("ii", [(3, 3)]),
        ("iji,j->i", [(3, 2, 3), (2,)]),
        ("...ab,b...", [(5, 1, 2, 3), (3, 4)]),
        ("ab,cd,bc,d->", [(2, 3), (4, 5), (3, 4), (5,)]),
        ("ij,ij->j", [(1, 3), (4, 3)]),
        ("ik,kj", [(2, 0), (0, 3)]),
    ],
)
def test_einsum(equation, shapes, cluster):
    arrays = [Maker(dtypes.int64)(*shape) for shape in shapes]
    assert_same(tt.einsum(equation, *map(tt.tensor, arrays)), np.einsum(equation, *arrays))


def test_einsum_picks_an_order_that_fits(cluster):
    """From left to right it would make a matrix of 4 TB."""
    x = tt.ones(1 << 20)
    assert tt.einsum("i,j,i,j", x, x, x, x).item() == 2**40


@pytest.mark.parametrize("equation", ["i,j", "ijk", "ij->k", "ij->ii", "i1", "ii"])
def test_a_bad_equation_is_refused(equation, cluster):
    with pytest.raises(ValueError, match="einsum: "):
        tt.einsum(equation, tt.ones(2, 3))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("tile", [(2, 1, 2)]),
        ("rot90", [3]),
        ("nan_to_num", []),
        ("nansum", [1]),
        ("nanmean", [0]),
        ("trapezoid", []),
        ("gradient", []),
        ("frexp", []),
        ("hsplit", [2]),
        ("diagflat", [1]),
    ],
)
def test_what_numpy_has_too(name, args, cluster):
    x = Maker(dtypes.float64)(3, 4)
    x[1, 2] = np.nan
    ours, theirs = getattr(tt, name)(tt.tensor(x), *args), getattr(np, name)(x, *args)
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for result, expected in pairs:
        assert_same(result, expected, ulps=4, scale=9)


def test_no_intermediate_overflows_where_the_answer_does_not(cluster):
    assert tt.ldexp(tt.tensor([2.0**-140]), tt.tensor([200])).item() == 2.0**60
    assert tt.frexp(tt.tensor([2.0**-149, 2.0**127])).exponent.tolist() == [-148, 128]
    assert tt.nanmean(tt.tensor([3e38, 3e38, math.nan])).item() == pytest.approx(3e38)
    assert tt.nanmean(tt.full((3,), 2.0**127, dtype=tt.bfloat16)).item() == 2.0**127
    assert tt.nanmean(tt.full((3,), 2.0**15, dtype=tt.float16)).item() == 2.0**15
    assert tt.nanmean(tt.tensor(np.array([1e308, 1e308, math.nan]))).item() == 1e308
    assert tt.trapezoid(tt.tensor([3e38, 3e38])).item() == pytest.approx(3e38)
    assert tt.special.i0(tt.tensor([91.0])).isfinite().item()


def test_addr_passes_nan_on_whatever_alpha_is(cluster):
    result = tt.addr(tt.ones(2, 1), tt.tensor([math.nan, 1]), tt.ones(1), alpha=0)
    assert_same(result, np.float32([[np.nan], [1]]))


def test_the_diagonal_of_a_hermitian_matrix_is_real(cluster):
    a = tt.tensor([[4 + 1j]])
    assert tt.linalg.pinv(a, hermitian=True).item() == 0.25
    assert (tt.linalg.eigvalsh(a).item(), tt.linalg.cholesky(a).item()) == (4, 2)
    assert tt.linalg.matrix_rank(a - 4, hermitian=True).item() == 0


def test_pca_lowrank_finds_the_leading_components(cluster):
    make = Maker(dtypes.float64)
    x = make(40, 3) @ make(3, 12) + 100
    wanted = np.linalg.svd(x - x.mean(0), compute_uv=False)[:3]
    for data in (tt.tensor(x), tt.tensor(x).to_sparse()):
        assert_same(tt.pca_lowrank(data, 3).S, wanted, ulps=1e4)


def test_matrix_exp_of_a_rotation(cluster):
    angles = np.array([0.01, 30.0])
    result = tt.matrix_exp(tt.tensor(angles[:, None, None] * [[0, -1], [1, 0]]))
    assert_same(result[:, :, 0], np.stack([np.cos(angles), np.sin(angles)], 1), ulps=100, scale=1)


def test_istft_undoes_stft(cluster):
    x, window = Maker(dtypes.float64)(2, 50), tt.hann_window(16, dtype=tt.float64)
    spectra = tt.stft(tt.tensor(x), 16, window=window, return_complex=True)
    assert_same(tt.istft(spectra, 16, window=window, length=50), x, ulps=16, scale=9)


def test_an_in_place_form_neither_broadcasts_nor_narrows(cluster):
    x = tt.tensor([1, 2])
    with pytest.raises(TypeError, match="xlogy_"):
        x.xlogy_(2)
    with pytest.raises(ValueError, match="gcd_"):
        x.gcd_(x.expand(2, 2))
    assert x.gcd_(4) is x
