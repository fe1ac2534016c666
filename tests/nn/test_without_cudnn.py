"""A GPU worker that cannot import cuDNN's frontend still runs convolution and attention."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.nn import functional, grad
from teletensor.nn._attention import Attention
from teletensor_protocol import dtypes
from tests.nn import attending, test_attention
from tests.nn.test_convolution import channels_last, close
from tests.ops.cases import convolution as reference
from tests.support.arrays import Maker, wide
from tests.support.workers import Workers

pytestmark = pytest.mark.gpu

LACKING = "import sys; sys.modules['cudnn'] = None; from teletensor_worker import cli; cli.main()"
LARGE = (2, 8, 2, 500, 555, 64, 64)  # So that cuDNN would take it.


@pytest.fixture(scope="module", autouse=True)
def worker(tmp_path_factory):
    with Workers(tmp_path_factory.mktemp("lacking")) as workers:
        worker = workers.start(backend="cupy", launcher=["-c", LACKING])
        with worker.connect():
            yield worker
    assert worker.log().count("will be slow without cuDNN") == 1


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("wrap", [lambda function: function, tt.compile], ids=["plain", "compiled"])
def test_convolution(dtype, wrap):
    make, options = Maker(dtype), {"stride": 2, "padding": 1, "groups": 2}
    x, w, y = make(2, 16, 5, 6), make(32, 8, 3, 3), make(2, 32, 3, 3)
    for ours, theirs, args in [
        (functional.conv2d, reference.convolve, (x, w)),
        (grad.conv2d_input, reference.of_input, (x.shape, w, y)),
        (grad.conv2d_weight, reference.of_weight, (x, w.shape, y)),
    ]:
        result = wrap(ours)(*(a if type(a) is tuple else channels_last(a) for a in args), **options)
        close(result, theirs(*(a if type(a) is tuple else wide(a) for a in args), **options))


def test_both_passes_of_attention():
    arrays = test_attention.operands(LARGE, dtypes.bfloat16)
    *operands, to_out = map(tt.tensor, arrays)
    wanted = attending.both_passes(*arrays, causal=True)
    test_attention.check_passes(Attention(*operands, causal=True), to_out, wanted)


def test_attention_with_dropout():
    ones = tt.ones(2, 8, 512, 64, dtype=tt.float16)
    kept = functional.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5).float().numpy()
    assert np.isclose(kept.mean(), 1, atol=0.01)
    assert np.isclose(kept.std(), 512**-0.5, rtol=0.1)
