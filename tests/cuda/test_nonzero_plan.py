"""Which nonzero kernel a layout gets, and the divisors that the kernels are given."""

import numpy as np
import pytest

from teletensor_worker.backends.cuda.divisor import divisor
from teletensor_worker.backends.cuda.nonzero import TILE, plan, variants


def plan_of(shape, strides, misalignment=0):
    launch = plan(shape, tuple(4 * s for s in strides), np.dtype("float32"), misalignment)
    assert {launch.mark, launch.write} <= set(variants())
    return launch


@pytest.mark.parametrize(
    ("shape", "strides", "kernel"),
    [
        ((), (), "mark_contiguous"),
        ((5, 1, 7), (7, 99, 1), "mark_contiguous"),
        ((5, 7), (8, 1), "mark_along_rows"),
        ((100,), (-1,), "mark_along_rows"),
        ((100, 100), (0, 2), "mark_along_rows"),
        ((100, 15), (1, 100), "mark_along_rows"),
        ((100, 16), (1, 100), "mark_across_rows"),
        ((3, 100), (1, 3), "mark_along_rows"),
        ((4, 100), (1, 4), "mark_across_rows"),
        ((100, 4, 4), (1, 400, 100), "mark_across_rows"),  # Its last two dimensions merge.
    ],
)
def test_kernel_follows_layout(shape, strides, kernel):
    assert plan_of(shape, strides).mark.entry.startswith(kernel)


def test_misalignment_can_add_a_tile():
    assert plan_of((TILE,), (1,)).tiles == 1
    assert plan_of((TILE,), (1,), misalignment=4).tiles == 2


@pytest.mark.parametrize(
    ("size", "stride", "index"),
    [(2**30 - 1, 2, "i32"), (2**31, 0, "i64"), (3, 2**30, "i64"), (3, -(2**30), "i64")],
)
def test_indices_widen_for_positions_and_for_offsets(size, stride, index):
    assert index in plan_of((size,), (stride,)).mark.entry


@pytest.mark.parametrize("bits", [32, 64])
def test_divisors_are_exact_and_fit_a_register(bits):
    top = 2 ** (bits - 1) - 1
    near_powers = [2**power + step for power in range(2, bits - 1) for step in (-1, 0, 1)]
    for value in [*range(1, 200), *near_powers, top]:
        _, magic, shift = divisor(value, bits)
        last_multiple = top // value * value
        for n in (0, value - 1, value, last_multiple - 1, last_multiple, top):
            total = (n * magic >> bits) + n
            assert max(magic, total) < 2**bits
            assert total >> shift == n // value
