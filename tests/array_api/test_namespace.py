"""The namespace against NumPy's, which follows the standard too, and where it is not PyTorch's."""

import array
import math
import types

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from teletensor_protocol import dtypes
from tests.support.arrays import Maker, assert_same

NAN, INF = math.nan, math.inf

# Each takes a namespace and a float64 array of shape (3, 3, 3), whose elements are whole.
CALLS = {
    "arange away": lambda xp, x: xp.arange(5, 2),
    "eye": lambda xp, x: xp.eye(3, 4, k=-1, dtype=xp.float64),
    "linspace": lambda xp, x: xp.linspace(0, 1, 4, endpoint=False, dtype=xp.float64),
    "meshgrid": lambda xp, x: xp.meshgrid(x[0, 0], x[0, 1, :2], x[1, 0, :1]),
    "stacked lists": lambda xp, x: xp.asarray([x[0, 0, 0], x[1, 1, 1]]),
    "clip": lambda xp, x: (xp.clip(x), xp.clip(x, min=x[0]), xp.clip(x, -1, 2)),
    "take": lambda xp, x: xp.take(x, xp.asarray([-1, 0]), axis=1),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, xp.argsort(x, stable=True), axis=-1),
    "concat": lambda xp, x: xp.concat([x, x[0]], axis=None),
    "expand_dims": lambda xp, x: xp.expand_dims(x, axis=(-1, 1)),
    "flip": lambda xp, x: (xp.flip(x), xp.flip(x, axis=()), xp.flip(x, axis=-2)),
    "repeat": lambda xp, x: (xp.repeat(x, 2), xp.repeat(x, xp.asarray([2, 0, 1]), axis=1)),
    "roll": lambda xp, x: (xp.roll(x, 2), xp.roll(x, 1, axis=(0, 2))),
    "tile": lambda xp, x: (xp.tile(x, (2,)), xp.tile(x[0], (2, 1, 2))),
    "unstack": lambda xp, x: xp.unstack(x, axis=1),
    "nonzero": lambda xp, x: xp.nonzero(x),
    "count_nonzero": lambda xp, x: xp.count_nonzero(x, axis=(0, 2), keepdims=True),
    "argmax": lambda xp, x: (xp.argmax(x, keepdims=True), xp.argmin(x, axis=1)),
    "max": lambda xp, x: (xp.max(x, axis=1), xp.min(x, axis=(0, 1), keepdims=True)),
    "sort": lambda xp, x: xp.sort(x, axis=0),
    "var": lambda xp, x: (xp.var(x, axis=0), xp.std(x, correction=1)),
    "no axes": lambda xp, x: (xp.sum(x, axis=()), xp.any(x, axis=()), xp.var(x, axis=())),
    "unsigned sum": lambda xp, x: xp.sum(xp.astype(xp.abs(x), xp.uint8)),
    "cumulative": lambda xp, x: xp.cumulative_prod(x, axis=1, include_initial=True),
    "diff": lambda xp, x: (xp.diff(x, n=2, axis=0, prepend=x), xp.diff(x, n=5), xp.diff(x > 0)),
    "unique_all": lambda xp, x: xp.unique_all(x),
    "unique complex": lambda xp, x: xp.unique_inverse(x // 4 + 1j * (x.mT // 4)),
    "unique of nothing": lambda xp, x: xp.unique_counts(x[:0]),
    "isin": lambda xp, x: (xp.isin(x, x[0, 0]), xp.isin(x, x[:0], invert=True), xp.isin(99, x)),
    "isin complex": lambda xp, x: xp.isin(x + 1j * x.mT, x[0] + 1j * x[0].mT),
    "tensordot": lambda xp, x: (xp.tensordot(x, x), xp.tensordot(x, x[0], axes=([2, 0], [0, 1]))),
    "vecdot": lambda xp, x: xp.vecdot(x + 1j, x[0], axis=-2),
    "cross": lambda xp, x: xp.linalg.cross(x, x[0, 0]),
    "solve for a matrix": lambda xp, x: xp.linalg.solve(x, x[0]),
    "solve for a vector": lambda xp, x: xp.linalg.solve(x, x[0, 0]),
    "matrix_power": lambda xp, x: [xp.linalg.matrix_power(x, n) for n in (-2, 0, 1, 5, 6)],
    "matrix_rank": lambda xp, x: xp.linalg.matrix_rank(x[..., :2] @ x[:, :2]),
    "matrix_norm": lambda xp, x: [
        xp.linalg.matrix_norm(x, ord=order, keepdims=order == 1)
        for order in ("fro", "nuc", 1, -1, 2, -2, INF, -INF)
    ],
    "vector_norm": lambda xp, x: xp.linalg.vector_norm(x, axis=(0, 2), ord=3),
    "trace": lambda xp, x: xp.linalg.trace(x, offset=1),
    "fft": lambda xp, x: xp.fft.irfftn(xp.fft.rfftn(x), s=(2, 5), axes=(0, 2)),
    "round complex": lambda xp, x: xp.round(x / 2 + 1j * x / 4),
}


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


@pytest.mark.parametrize("name", CALLS)
def test_results_are_numpys(name, cluster):
    x = Maker(dtypes.int64)(3, 3, 3).astype(np.float64)
    ours, theirs = CALLS[name](xp, xp.asarray(x)), CALLS[name](np, x)
    assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
    for result, expected in zip(as_list(ours), as_list(theirs), strict=True):
        assert isinstance(result, tt.Tensor)
        assert_same(result, expected, ulps=1000, scale=1)


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (IndexError, "sum", lambda x: xp.sum(x[0, 0], axis=0)),
        (ValueError, "mean", lambda x: xp.mean(x, axis=(0, -2))),
        (IndexError, "expand_dims", lambda x: xp.expand_dims(x, axis=3)),
        (ValueError, "squeeze", lambda x: xp.squeeze(x, axis=0)),
        (ValueError, "reshape", lambda x: xp.reshape(x.T, (6,), copy=False)),
        (ValueError, "nonzero", lambda x: xp.nonzero(x[0, 0])),
        (ValueError, "take", lambda x: xp.take(x, xp.asarray([0]))),
        (TypeError, "take", lambda x: xp.take(x[0], x[0] > 0)),
        (ValueError, "repeat", lambda x: xp.repeat(x, xp.asarray([2, -1]), axis=0)),
        (ValueError, "cumulative_sum", lambda x: xp.cumulative_sum(x)),
        (ValueError, "vecdot", lambda x: xp.vecdot(x, x[:, :1])),
        (ValueError, "tensordot", lambda x: xp.tensordot(x, x.T)),
        (ValueError, "matrix_power", lambda x: xp.linalg.matrix_power(x, 1)),
        (ValueError, "matrix_norm", lambda x: xp.linalg.matrix_norm(x, ord=3)),
        (ValueError, "asarray", lambda x: xp.asarray(x, dtype=xp.int8, copy=False)),
        (ValueError, "asarray", lambda x: xp.asarray([1], copy=False)),
        (ValueError, "subtract", lambda x: xp.subtract(x, x.T)),
        (TypeError, "max", lambda x: xp.max(np.ones(2))),
        (TypeError, "iinfo", lambda x: xp.iinfo(x)),
    ],
)
def test_errors_name_the_standards_function(error, name, call, cluster):
    with pytest.raises(error, match=f"^{name}: "):
        call(xp.ones((2, 3)))


def test_only_the_standards_names_are_visible():
    def visible(module):
        return {name for name in vars(module) if not name.startswith("_")}

    for ours, numpys in [(xp, np), (xp.linalg, np.linalg), (xp.fft, np.fft)]:
        assert visible(ours) <= set(dir(numpys))
    modules = {name for name in visible(xp) if isinstance(getattr(xp, name), types.ModuleType)}
    assert modules == {"fft", "lib", "linalg"}


def test_a_tensor_leads_to_its_namespace_and_its_device(cluster, device):
    x, info = tt.ones(2), xp.__array_namespace_info__()
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2025.12") is xp
    with pytest.raises(ValueError, match="api_version"):
        x.__array_namespace__(api_version="2020.01")
    assert info.default_device() == device == x.to_device(device).device
    assert info.devices() == tuple(cluster.devices)
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    assert info.default_dtypes()["real floating"] == xp.asarray(0.5).dtype


def test_data_type_functions():
    assert xp.result_type(xp.int8, xp.uint8, 300) == xp.int16
    assert xp.result_type(xp.float32, 1j) == xp.complex64
    assert xp.can_cast(xp.uint8, xp.int16)
    assert not xp.can_cast(xp.uint64, xp.int64)
    assert xp.isdtype(tt.bfloat16, ("bool", "real floating"))
    assert not xp.isdtype(xp.bool, "numeric")
    assert (xp.finfo(xp.complex64).eps, xp.finfo(tt.bfloat16).eps) == (2.0**-23, 2.0**-7)
    assert xp.iinfo(xp.uint64).max == 2**64 - 1


def test_asarray_copies_only_if_it_must(cluster):
    x = xp.zeros(2)
    assert xp.asarray(x) is xp.astype(x, x.dtype, copy=False) is x
    for copy in xp.asarray(x, copy=True), xp.astype(x, x.dtype), xp.reshape(x, (2,), copy=True):
        copy += 1
    assert x.tolist() == [0, 0]
    assert_same(xp.asarray(array.array("d", [0.1])), [0.1])


def test_nans_differ_and_zeros_do_not(cluster):
    x = xp.asarray([NAN, 0.0, 2.0, NAN, -0.0])
    assert xp.unique_counts(x).counts.tolist() == [2, 1, 1, 1]
    assert xp.isin(x, x[:2]).tolist() == [False, True, False, False, True]
    assert_same(xp.sign(x), np.float32([NAN, 0, 1, NAN, 0]))


def test_a_mask_with_a_size_of_zero_picks_nothing(cluster):
    x, mask = xp.ones((3, 2, 4)), xp.zeros((0, 2), dtype=xp.bool)
    x[mask] = 5
    assert (x[mask].shape, x.max().item()) == ((0, 4), 1)
    with pytest.raises(IndexError, match="does not fit"):
        x[mask.T]


def test_an_infinity_overflows_an_int(cluster):
    with pytest.raises(OverflowError):
        int(xp.asarray(INF))
    with pytest.raises(ValueError, match="NaN"):
        int(xp.asarray(NAN))


def test_a_descending_sort_is_stable(cluster):
    assert xp.argsort(xp.asarray([1, 2, 1, 2]), descending=True).tolist() == [1, 3, 0, 2]


def test_floor_division_with_an_infinity_is_division(cluster):
    quotients = xp.asarray([INF, -INF, 1.0, -1.0]) // xp.asarray([2.0, 2.0, -INF, INF])
    assert list(map(repr, quotients.tolist())) == ["inf", "-inf", "-0.0", "-0.0"]


def test_complex_expm1_near_zero_and_at_infinity(cluster):
    z = xp.asarray([1e-20 + 1e-20j, complex(INF, 0), complex(-INF, INF)], dtype=xp.complex128)
    assert xp.expm1(z).tolist() == [1e-20 + 1e-20j, INF, -1]


def test_the_sign_of_a_complex_zero_has_no_sign(cluster):
    assert repr(xp.sign(xp.asarray(complex(-0.0, -0.0))).item()) == "0j"


def test_transforms_of_half_precision_are_complex64(cluster):
    for dtype in dtypes.HALF:
        assert_same(xp.fft.rfft(tt.tensor([1, 2, 3, 4], dtype)), np.complex64([10, -2 + 2j, -2]))
