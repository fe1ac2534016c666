"""Compiled functions give what plain ones give."""

import pytest

import teletensor as tt
from tests.compile.random_functions import check

GPU_FUNCTIONS, BATCH = 2000, 50


@pytest.fixture(scope="module")
def reference():
    with tt.local(1, backend="numpy") as cluster:
        yield cluster.devices[0]


def test_random_functions(device):
    for seed in range(10 if device.backend == "cupy" else 40):
        check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, GPU_FUNCTIONS, BATCH))
def test_many_random_functions(device, reference, first):
    """All of them on a GPU, and the first few of each batch without one."""
    for seed in range(first, first + (BATCH if device.backend == "cupy" else 5)):
        check(GPU_FUNCTIONS + seed, device, reference)
