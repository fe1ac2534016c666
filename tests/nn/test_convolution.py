"""What the table's samples leave out: memory formats, transposes, and work in several blocks."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.nn import functional, grad
from teletensor_protocol import dtypes
from tests.ops.cases import convolution as reference
from tests.support.arrays import Maker, assert_same, wide


def channels_last(array):
    return tt.tensor(array).to(memory_format=tt.channels_last)


def close(result, expected):
    assert_same(result, expected.astype(result.dtype), ulps=4, scale=abs(expected).max())


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("groups", [1, 2, 16])
def test_channels_last_operands_give_channels_last_results(dtype, groups, cluster):
    make, options = Maker(dtype), {"stride": 2, "padding": 1, "groups": groups}
    x, w, y = make(2, 16, 5, 6), make(32, 16 // groups, 3, 3), make(2, 32, 3, 3)
    for ours, theirs, args in [
        (functional.conv2d, reference.convolve, (x, w)),
        (grad.conv2d_input, reference.of_input, (x.shape, w, y)),
        (grad.conv2d_weight, reference.of_weight, (x, w.shape, y)),
    ]:
        result = ours(*(a if type(a) is tuple else channels_last(a) for a in args), **options)
        assert result.movedim(1, -1).is_contiguous()
        close(result, theirs(*(a if type(a) is tuple else wide(a) for a in args), **options))


@pytest.mark.parametrize(("stride", "dilation", "extra"), [(2, 1, 1), (1, 3, 2), (3, 2, 0)])
def test_a_transposed_convolution_spreads_each_element(stride, dilation, extra, cluster):
    x, w = Maker(dtypes.float64)(2, 4), Maker(dtypes.float64)(2, 3, 3)
    spread = np.zeros((3, 3 * stride + 2 * dilation + 1 + extra))
    for at, tap in np.ndindex(4, 3):
        spread[:, at * stride + tap * dilation] += x[:, at] @ w[..., tap]
    operands = tt.tensor(x), tt.tensor(w), None
    close(functional.conv_transpose1d(*operands, stride, 1, extra, 1, dilation), spread[:, 1:-1])


def test_same_padding_puts_an_odd_cell_at_the_end(cluster):
    result = functional.conv1d(tt.tensor([[1.0, 2, 4]]), tt.ones(1, 1, 2), padding="same")
    assert result.tolist() == [[3, 6, 4]]


def test_a_long_input_is_taken_in_blocks(cluster):
    make = Maker(dtypes.float64)
    x, w, y = make(2, 1, 40_000), make(1, 1, 65), make(2, 1, 40_000)
    forward = [[np.correlate(row, w[0, 0], "same")] for row in x[:, 0]]
    close(functional.conv1d(tt.tensor(x), tt.tensor(w), padding=32), np.array(forward))
    to_input = [[np.convolve(row, w[0, 0], "same")] for row in y[:, 0]]
    close(grad.conv1d_input(x.shape, tt.tensor(w), tt.tensor(y), padding=32), np.array(to_input))
    to_weight = sum(np.correlate(np.pad(a, 32), b) for a, b in zip(x[:, 0], y[:, 0], strict=True))
    result = grad.conv1d_weight(tt.tensor(x), w.shape, tt.tensor(y), padding=32)
    assert_same(result, to_weight[None, None], ulps=400, scale=abs(to_weight).max())
