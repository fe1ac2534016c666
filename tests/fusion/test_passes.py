import ml_dtypes
import numpy as np
import pytest

from teletensor_worker.backends import expression as ex
from teletensor_worker.ops.fusion.program import schedule
from teletensor_worker.ops.fusion.tasks import Loops
from tests.fusion.interpreter import run_tasks
from tests.fusion.programs import (
    Program,
    assert_close,
    layer_norm_gradient,
    logistic_steps,
    normal,
    over,
)
from tests.fusion.random_programs import random_program

MULTIPROCESSORS = 8


def fused(program, *results):
    """The tasks, which are checked to compute what the nodes do."""
    graph = program.graph(results)
    tasks = schedule(graph, MULTIPROCESSORS)
    memory = program.memory(graph.sizes)
    run_tasks(tasks, memory)
    assert_close([over(memory, view) for view in results], program.expected(results))
    return tasks


def written(tasks):
    return [value for task in tasks for value in task.writes]


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_programs_compute_the_same(first):
    for seed in range(first, first + 50):
        program, results = random_program(seed, max_elements=600)
        fused(program, *results)


def test_a_chain_with_branches_is_one_loop_that_writes_only_its_result():
    p = Program(normal(50), normal(50))
    s, k = p.views
    d = p("tanh", p("div", s, p("add", p("abs", k), 1)))
    out = p("sub", p("mul", s, p("sigmoid", d)), p("mul", k, p("exp", d)))
    assert written(fused(p, out)) == [out.value]


def test_a_chain_goes_through_reshapes_transposes_and_slices():
    p = Program(normal(6, 20))
    y = p.view(p("exp", p.views[0]), lambda a: a.reshape(2, 3, 4, 5).transpose(2, 0, 3, 1))
    out = p("neg", p.view(p("mul", y, 2), lambda a: a[1:, :, ::-2]))
    assert written(fused(p, out)) == [out.value]


def test_a_layer_norm_is_one_loop_with_what_surrounds_it():
    p = Program(normal(12, 32), normal(3, 4, 32), normal(32))
    product, skip, weight = p.views
    x = p("add", p.view(product, lambda a: a.reshape(3, 4, 32)), skip)
    scale = p("rsqrt", p("add", p.reduce("var", x, [2]), 1e-5))
    y = p("mul", p("mul", p("sub", x, p.reduce("mean", x, [2])), scale), weight)
    out = p.cast(p.view(y, lambda a: a.reshape(12, 32)), ml_dtypes.bfloat16)
    (task,) = fused(p, x, scale, out)
    assert sorted(task.writes) == [x.value, scale.value, out.value]


def test_long_columns_are_read_once_for_all_their_statistics_and_once_more():
    p = Program(normal(20_000, 8, dtype=np.float16))
    x = p.cast(p.views[0], np.float32)
    z = p("div", p("sub", x, p.reduce("mean", x, [0])), p.reduce("var", x, [0], root=True))
    tasks = fused(p, p.reduce("sum", p("mul", z, z), [0]))
    assert len(tasks) == 2
    assert max(p.sizes[value] for value in written(tasks)) == 8 * 4


@pytest.mark.parametrize(
    ("make", "shape", "passes"),
    [(logistic_steps, (400, 16), 2), (layer_norm_gradient, (3, 200, 64), 1)],
)
def test_sums_down_columns_ride_along_with_the_rows(make, shape, passes):
    p, results = make(*shape)
    tasks = fused(p, *results)
    assert sum(task.only.size == p.arrays[0].size for task in tasks) == passes


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((5, 7), (7,)),
        ((7,), (2, 7, 5)),
        ((2, 1, 1, 7), (2, 3, 7, 5)),
        ((1, 7), (7, 5)),
    ],
)
def test_a_product_with_a_vector_joins_what_follows_it(left, right):
    p = Program(normal(*left), normal(*right))
    product = p("matmul", *p.views)
    out = p("affine", *p.views, p("exp", product), alpha=0.5, activation="relu", tf32=False)
    tasks = fused(p, out)
    assert all(isinstance(task, Loops) for task in tasks)


def test_of_a_shared_value_that_was_widened_the_narrow_form_is_stored():
    p = Program(normal(20_000, 8, dtype=np.float16), normal(20_000, 8, dtype=np.float16)[::-1])
    x = p.cast(p("add", *p.views), np.float32)
    tasks = fused(p, p.cast(p("sub", x, p.reduce("mean", x, [0])), np.float16))
    assert max(p.sizes[value] for value in written(tasks)) == p.arrays[0].nbytes


def test_a_stencil_takes_one_pass_for_each_step():
    p = Program(normal(9, 11))
    u = p.cast(p.views[0], np.float32)
    for _ in range(3):
        up, left = p.view(u, lambda a: a[:-2, 1:-1]), p.view(u, lambda a: a[1:-1, :-2])
        u = p.assign(u, lambda a: a[1:-1, 1:-1], p("mul", p("add", up, left), 0.5))
    assert [task.base for task in fused(p, u)] == [None] * 3


def test_a_small_write_stays_a_patch():
    p = Program(normal(100, 8), normal(8))
    cache, row = p.views
    (task,) = fused(p, p.assign(cache, lambda a: a[5], p("exp", row)))
    assert task.base == cache.value


def test_the_parts_of_a_cat_are_computed_with_what_reads_them():
    p = Program(normal(5, 8), normal(8))
    halves = [p.view(p.views[0], lambda a, at=at: a[:, at : at + 4]) for at in (4, 0)]
    turned = p("cat", p("neg", halves[0]), halves[1], dim=1)
    out = p("add", p("mul", turned, p.views[1]), p.views[0])
    assert written(fused(p, out)) == [out.value]


def test_repeated_calls_and_whole_copies_are_dropped():
    p = Program(normal(8, 8))
    first, second = (p("matmul", p.views[0], p.cast(p.views[0], np.float32)) for _ in range(2))
    out = p.cast(p("matmul", first, second), np.float32)
    assert [task.op.name for task in fused(p, out)] == ["matmul"] * 2


def test_zeros_of_either_sign_are_not_the_same_call():
    p = Program(normal(4))
    plus, minus = (p("copysign", p.views[0], zero) for zero in (0.0, -0.0))
    fused(p, p("sub", plus, minus))


def test_a_call_that_can_fail_stays_a_node():
    p = Program(np.arange(1, 5))
    (x,) = p.views
    tasks = fused(p, p("floor_divide", p("remainder", x, 3), x))
    assert [isinstance(task, Loops) for task in tasks] == [True, False]


def test_a_write_to_an_input_is_not_put_off_past_a_call_that_can_fail():
    p = Program(normal(4), np.arange(1, 5))
    x, divisors = p.views
    stepped = p("exp", x)
    out = p("add", stepped, p("floor_divide", divisors, divisors))
    first, *_ = schedule(p.graph([out])._replace(updates={stepped.value: 0}), MULTIPROCESSORS)
    assert first.writes == [stepped.value]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    p = Program(normal(4))
    x = p.views[0]
    for step in range(300):
        x = p("add", x, step / 300)
    tasks = fused(p, x)
    assert 1 < len(tasks) < 6
    assert max(len(ex.walk(task.only.roots)) for task in tasks) <= 320
