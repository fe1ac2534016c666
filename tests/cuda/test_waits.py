"""The host waits for the device only to return a value or a size, or inside LAPACK."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
import teletensor.nn.functional as F
from teletensor_protocol import dtypes
from teletensor_protocol.ops import TABLE, Family
from teletensor_worker.backends.cuda.indices import MAX_INDICES
from tests.ops.cases import CASES
from tests.ops.test_table import upload, usual_dtype
from tests.support.arrays import Maker
from tests.support.workers import Workers

pytestmark = pytest.mark.gpu

# The first case of each row. Generated kernels are all launched alike, so a few stand for them.
ROWS = {
    case.row: case
    for case in reversed(CASES)
    if case.row in ("add", "exp", "remainder", "where", "copy")
    or (case.row and TABLE[case.row].family is not Family.ELEMENTWISE)
    if not TABLE[case.row].rule.__module__.endswith("lapack")
}


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with Workers(tmp_path_factory.mktemp("busy")) as workers:
        worker = workers.start(
            backend="cupy", launcher=[Path(__file__).with_name("busy_worker.py")]
        )
        with worker.connect() as cluster:
            yield worker, cluster


@pytest.fixture
def waits(busy):
    """Makes a call twice, and returns the ops that waited."""
    worker, cluster = busy

    def run(call):
        before = len(worker.log())
        for _ in range(2):
            call()
            with contextlib.suppress(IndexError, ValueError):
                cluster.synchronize()
        return worker.log()[before:].splitlines()

    return run


def test_a_wait_is_noticed(waits):
    x, index = tt.ones([2] * (MAX_INDICES + 1)), tt.tensor([1, 0])
    (line,) = waits(lambda: x[(index,) * x.ndim])
    assert line.startswith("waited: index of")


def index(*shape):
    return tt.zeros(shape, dtype=tt.int64)


def sparse():
    return tt.sparse_coo_tensor(tt.tensor([[0, 2, 0], [1, 1, 1]]), tt.ones(3), (3, 2))


def multiplied(dtype):
    x = tt.ones(4, dtype=dtype)
    return x.scatter_reduce(0, index(4), x, "prod")


UNUSUAL = {
    "products of halves": lambda: multiplied(tt.bfloat16),
    "products of complex numbers": lambda: multiplied(tt.complex128),
    "reading empty rows": lambda: tt.ones(5, 0)[index(3)],
    "writing empty rows": lambda: tt.ones(5, 0).index_add_(0, index(3), tt.ones(3, 0)),
    "an empty source": lambda: tt.ones(3).masked_scatter(tt.ones(3) < 0, tt.ones(0)),
    "an empty mask": lambda: tt.ones(0).masked_scatter(tt.ones(0) < 0, tt.ones(3)),
    "distances of two dtypes": lambda: tt.cdist(tt.ones(20, 3).half(), tt.ones(20, 3)),
    "a sparse sum": lambda: sparse() + tt.ones(3, 2),
    "a sparse product": lambda: sparse() @ tt.ones(2),
    "a mode": lambda: tt.ones(3, 4).mode(1),
    "many quantiles": lambda: tt.ones(99).quantile(np.linspace(0, 1, 40).tolist()),
    "samples": lambda: tt.ones(9).multinomial(3),
    "attention": lambda: F.scaled_dot_product_attention(*[tt.ones(1, 2, 9, 16)] * 3),
    "resizing": lambda: F.interpolate(tt.ones(1, 2, 4, 4), (7, 5), mode="bilinear"),
    "a permutation": lambda: tt.randperm(9),
}


@pytest.mark.parametrize("call", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_calls(waits, call):
    assert waits(call) == []


@pytest.mark.slow
@pytest.mark.parametrize("case", ROWS.values(), ids=ROWS)
def test_the_samples_of_a_row(waits, case):
    for dtype in {usual_dtype(case), dtypes.bfloat16, dtypes.complex64} & {*case.dtypes}:
        for one in case.samples(Maker(dtype)):
            args = upload(one.args)
            assert waits(lambda args=args, one=one: case.function()(*args, **one.kwargs)) == []
