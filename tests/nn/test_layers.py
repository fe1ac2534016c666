"""The layers against their definitions. tests/ops/test_op_db.py compares them with PyTorch."""

import numpy as np
import pytest
import scipy.special

import teletensor as tt
from teletensor._ops.padding import pad_backward
from teletensor.nn import functional as F
from teletensor.nn._pooling import Windows, maxima_backward
from teletensor.nn._resizing import Axis, resize
from teletensor_protocol import dtypes
from tests.support.arrays import Maker, assert_same, wide

ROWS = {"resample"}  # It runs only inside programs.


def standardised(x, dims):
    return (x - x.mean(dims, keepdims=True)) / np.sqrt(x.var(dims, keepdims=True) + 1e-5)


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float64], ids=str)
@pytest.mark.parametrize(
    ("layer", "definition"),
    [
        (F.gelu, lambda x: x * scipy.special.ndtr(x)),
        (F.silu, lambda x: x * scipy.special.expit(x)),
        (lambda x: F.layer_norm(x, 6), lambda x: standardised(x, 2)),
        (lambda x: F.group_norm(x, 1), lambda x: standardised(x, (1, 2))),
        (F.instance_norm, lambda x: standardised(x, 2)),
        (lambda x: F.rms_norm(x, 6, eps=0), lambda x: x / np.sqrt((x * x).mean(2, keepdims=True))),
        (lambda x: F.linear(x, x[0], x[1, :, 0]), lambda x: x @ x[0].T + x[1, :, 0]),
        (
            lambda x: F.pad(x, (2, 1), "reflect"),
            lambda x: np.pad(x, [(0, 0), (0, 0), (2, 1)], "reflect"),
        ),
    ],
)
def test_a_layer_rounds_once(layer, definition, dtype, cluster):
    x = Maker(dtype)(2, 4, 6, low=-3, high=3)
    ulps = 1 if dtype in dtypes.HALF else 16
    assert_same(layer(tt.tensor(x)), definition(wide(x)).astype(dtype), ulps=ulps, scale=ulps / 16)


def test_a_layer_is_one_short_message_whatever_its_numbers(cluster):
    x = tt.randn(4, 8)
    F.layer_norm(x, 8)
    cluster.synchronize()
    before = cluster.stats()
    for eps in (1e-3, 1e-4):
        F.layer_norm(x, 8, eps=eps)
    cluster.synchronize()
    after = cluster.stats()
    assert after.bytes_sent - before.bytes_sent < 300
    assert after.round_trips == before.round_trips + 1


def test_batch_norm_updates_its_statistics_and_keeps_channels_last(cluster):
    x = Maker(dtypes.float64)(3, 4, 5, 2)
    mean, var = tt.zeros(2).double(), tt.ones(2).double()
    result = F.batch_norm(tt.tensor(x).movedim(3, 1), mean, var, training=True).movedim(1, 3)
    assert result.is_contiguous()
    assert_same(result, standardised(x, (0, 1, 2)), ulps=8, scale=1)
    assert_same(mean, 0.1 * x.mean((0, 1, 2)), ulps=8, scale=1)
    assert_same(var, 0.9 + 0.1 * x.var((0, 1, 2), ddof=1), ulps=8)


def test_cross_entropy_ignores_one_label_and_refuses_another(cluster):
    x = Maker(dtypes.float64)(3, 5)
    wanted = -scipy.special.log_softmax(x, 1)[[0, 2], [4, 1]].mean()
    assert_same(F.cross_entropy(tt.tensor(x), tt.tensor([4, -100, 1])), wanted, ulps=8)
    with pytest.raises(IndexError):
        F.cross_entropy(tt.tensor(x), tt.tensor([4, 5, 1])).item()


def test_dropout_keeps_the_mean_and_draws_anew(cluster):
    x = tt.ones(100, 100)
    first, second = F.dropout(x, 0.75), F.dropout(x, 0.75)
    assert set(first.numpy().ravel()) == {0, 4}
    assert first.mean().item() == pytest.approx(1, abs=0.1)
    assert not tt.equal(first, second)
    assert not F.dropout2d(x.view(10, 10, 10, 10)).var((2, 3)).any()
    assert F.alpha_dropout(tt.randn(10_000), 0.3, True).var().item() == pytest.approx(1, abs=0.1)


def test_divisor_override_gives_sums(cluster):
    sums = tt.avg_pool2d(tt.ones(1, 3, 4), 3, 2, 1, True, divisor_override=1)
    assert sums.tolist() == [[[4, 6, 2], [4, 6, 2]]]


def check_adjoint(forward, backward, shape):
    """For a linear map, <forward(x), g> is <x, backward(g)>."""
    make = Maker(dtypes.float64)
    x = tt.tensor(make(*shape))
    y = forward(x)
    grad = tt.tensor(make(*y.shape))
    to_x = backward(grad)
    assert to_x.shape == shape
    assert (y * grad).sum().item() == pytest.approx((x * to_x).sum().item(), 1e-10)


@pytest.mark.parametrize(
    "options",
    [
        ("nearest",),
        ("area",),
        ("linear",),
        ("linear", None, True),
        ("cubic",),
        ("cubic", None, False, True),
    ],
    ids=str,
)
def test_the_gradient_of_resizing(options, cluster):
    for axes in [
        (Axis(3, 17, *options), Axis(13, 4, *options)),
        (Axis(1, 5, *options), Axis(13, 1, *options)),
    ]:
        shape = (2, 2, *(axis.size for axis in axes))
        check_adjoint(
            lambda x, axes=axes: resize(x, axes),
            lambda g, axes=axes: resize(g, axes, backward=True),
            shape,
        )


@pytest.mark.parametrize("divisor", [None, 5])
def test_the_gradient_of_pooling_volumes(divisor, cluster):
    windows, shape = Windows.of(3, (3, 2, 3), 2, 1, ceil_mode=True), (2, 2, 6, 5, 4)
    check_adjoint(
        lambda x: windows.means(x, False, divisor),
        lambda g: windows.means_backward(g, shape, False, divisor),
        shape,
    )


def test_the_gradient_of_maxima(cluster):
    x = tt.tensor(Maker(dtypes.float64)(2, 5, 4, 3))
    values, indices = F.adaptive_max_pool3d(x, (3, 3, 2), True)
    spread = maxima_backward(tt.ones_like(values), indices, x.shape[1:])
    assert (spread * x).sum().item() == pytest.approx(values.sum().item())


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_the_gradient_of_padding(mode, cluster):
    counts, shape = (2, -1, 0, 3), (2, 4, 5)
    check_adjoint(
        lambda x: F.pad(x, counts, mode), lambda g: pad_backward(g, shape, counts, mode), shape
    )


def test_embedding_refuses_a_padding_index_outside_its_table(cluster):
    with pytest.raises(IndexError, match="out of range"):
        F.embedding(tt.tensor([0]), tt.ones(3, 2), padding_idx=-4)
