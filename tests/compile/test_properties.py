"""Compiled functions give what plain ones give."""

import pytest

from tests.compile.random_functions import check

GPU_FUNCTIONS, BATCH = 2000, 50


def test_random_functions(device):
    for seed in range(40):
        check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, GPU_FUNCTIONS, BATCH))
def test_many_random_functions(device, first):
    """All of them on a GPU, and the first few of each batch without one."""
    for seed in range(first, first + (BATCH if device.backend == "cupy" else 10)):
        check(GPU_FUNCTIONS + seed, device)
