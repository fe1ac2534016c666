"""Which pooling kernel a window gets, and how its work is dealt out."""

import numpy as np
import pytest

from teletensor_worker.backends.cuda import pooling, pooling_plan
from teletensor_worker.backends.cuda.pooling_plan import Op, Operand, Window

MULTIPROCESSORS = 132


def described(shape, kernel, stride, strides=None):
    """An input's shape, its pooled shape, the window and the input's operand."""
    _, c, h, w = shape
    pooled = [(size - k) // s + 1 for size, k, s in zip((h, w), kernel, stride, strict=True)]
    strides = tuple(4 * s for s in strides or (c * h * w, h * w, w, 1))
    return shape, (*shape[:2], *pooled), Window(kernel, stride), Operand(strides, np.dtype("f4"))


def forward(*args, op=Op.MAX, **kwargs):
    return pooling_plan.forward(op, False, *described(*args, **kwargs), None, MULTIPROCESSORS)


def backward(*args):
    return pooling_plan.backward(*described(*args), None)


def team_size(plan):
    return 1 << int(plan.args[1].view(np.uint32)[0])


@pytest.mark.parametrize("plan", [forward, backward])
def test_a_new_shape_needs_no_new_kernel(plan):
    shapes = [(1, 1, 3, 3), (2, 5, 17, 101), (256, 96, 55, 55)]
    assert len({plan(shape, (3, 3), (2, 2)).kernel for shape in shapes}) == 1


@pytest.mark.parametrize("plan", [forward, backward])
def test_global_pooling_of_a_new_size_needs_no_new_kernel(plan):
    planes = [(9, 9), (14, 14), (100, 37), (4096, 4096)]
    (kernel,) = {plan((2, 3, *size), size, size).kernel for size in planes}
    assert kernel in set(pooling.variants())


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "name"),
    [
        ((1, 1, 99, 99), (9, 9), (1, 1), "pool_strips"),
        ((1, 1, 99, 99), (2, 41), (1, 1), "pool_teams"),
        ((1, 1, 99, 99), (2, 2), (8, 8), "pool_strips"),
        ((1, 1, 99, 99), (2, 2), (8, 9), "pool_teams"),
        ((1, 1, 99, 99), (6, 6), (5, 5), "pool_strips"),
        ((1, 1, 99, 99), (6, 6), (6, 6), "pool_teams"),
        ((9, 9, 5, 6), (5, 6), (5, 6), "pool_strips"),
        ((9, 9, 4, 8), (4, 8), (4, 8), "pool_teams"),
    ],
)
def test_small_windows_are_compiled_in(shape, kernel, stride, name):
    assert forward(shape, kernel, stride).kernel.entry.startswith(name)


def test_backward_unrolls_up_to_a_hundred_windows():
    assert "Axis<i32, 3, 1, 1>" in backward((1, 1, 99, 99), (3, 10), (1, 1)).kernel.entry
    assert "Axis<i32, 0, 0, 1>" in backward((1, 1, 99, 99), (4, 10), (1, 1)).kernel.entry


def test_backward_ignores_the_stride_of_global_pooling():
    short, long = (backward((9, 9, 7, 7), (7, 7), (stride, stride)) for stride in (1, 7))
    assert short == long


def test_teams_grow_to_coalesce_and_to_fill_the_gpu():
    assert team_size(forward((64, 64, 40, 40), (13, 13), (1, 1))) == 1
    assert team_size(forward((256, 2048, 7, 7), (7, 7), (7, 7))) == 8
    assert team_size(forward((256, 256, 56, 56), (56, 56), (56, 56))) == 32
    few = forward((1, 3, 4096, 4096), (4096, 4096), (1, 1))
    assert (team_size(few), few.threads, few.blocks) == (1024, 1024, 3)


def test_stochastic_sums_are_never_split():
    assert team_size(forward((1, 1, 512, 512), (512, 512), (1, 1), op=Op.STOCHASTIC)) == 1


def test_one_dimensional_pooling_fills_its_strips():
    assert forward((1, 64, 1, 512), (1, 2), (1, 2)).blocks == 64 // pooling_plan.FORWARD_ROWS


def test_indices_widen_for_sizes_and_for_strides():
    window = (2, 2), (2, 2)
    assert "i32" in forward((1, 1, 20_000, 20_000), *window).kernel.entry
    assert "i64" in forward((1, 1, 50_000, 50_000), *window, strides=(0, 0, 0, 0)).kernel.entry
    assert "i64" in forward((2, 1, 4, 4), *window, strides=(-(2**31), 0, 4, 1)).kernel.entry
    assert "i64" in backward((1, 1, 50_000, 50_000), *window).kernel.entry
