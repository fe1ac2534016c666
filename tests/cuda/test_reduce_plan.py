"""How reductions are laid out on a GPU. Needs none."""

import math
import random

import pytest

from teletensor_worker.backends.cuda import reduce, reduce_plan
from teletensor_worker.backends.cuda.reduce_plan import THREADS, Dim

MULTIPROCESSORS = 132


def contiguous(shape):
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def plan(shape, dims, strides=None, itemsize=4, address=0, indexed=False):
    return reduce_plan.plan(
        shape,
        strides or contiguous(shape),
        dims,
        itemsize=itemsize,
        address=address,
        indexed=indexed,
        multiprocessors=MULTIPROCESSORS,
    )


def test_no_result_needs_no_launch_but_empty_groups_do():
    assert plan((0, 5), (1,)) == ()
    (only,) = plan((0, 5), (0,))
    assert (only.results, only.line_tiles) == (5, 0)


def test_dimensions_merge_where_their_strides_line_up():
    first = plan((8, 3, 1, 56, 56), (0, 2, 3, 4))[0]
    assert first.groups == (Dim(3, 3136, 1),)
    assert (first.line, first.lines) == (Dim(3136, 1, 0), (Dim(8, 9408, 0),))


def test_a_transposed_input_is_one_line_unless_indices_are_wanted():
    assert plan((64, 512), (0, 1), (1, 64))[0].line == Dim(64 * 512, 1, 0)
    first = plan((64, 512), (0, 1), (1, 64), indexed=True)[0]
    assert (first.line, first.lines) == (Dim(64, 1, 512), (Dim(512, 64, 1),))


@pytest.mark.parametrize(
    ("shape", "dims", "address", "run", "width"),
    [
        ((100, 64), (1,), 0, 4, 1),
        ((100, 64), (1,), 4, 1, 1),
        ((100, 95), (1,), 0, 1, 1),
        ((100, 97), (1,), 0, 4, 1),
        ((10**6 + 3,), (0,), 12, 4, 1),
        ((100, 5, 12), (0, 2), 0, 1, 1),
        ((100, 5, 16), (0, 2), 0, 4, 1),
        ((100, 64), (0,), 0, 1, 4),
        ((100, 64), (0,), 8, 1, 1),
        ((100, 66), (0,), 0, 1, 1),
    ],
)
def test_vector_loads_are_used_where_they_fit(shape, dims, address, run, width):
    assert plan(shape, dims, address=address)[0].access[:2] == (run, width)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((2**28,), (0,)), ((2**22, 64), (0,)), ((2**24, 3), (0,)), ((4096, 64, 7, 7), (0, 2, 3))],
)
def test_a_few_long_groups_are_split_over_the_whole_card(shape, dims):
    first, second = plan(shape, dims)
    assert first.blocks(MULTIPROCESSORS) >= 2 * MULTIPROCESSORS
    assert (second.results, second.line.size, second.parts) == (first.results, first.parts, 1)


@pytest.mark.parametrize(("shape", "dims"), [((1000,), (0,)), ((2**22, 64), (1,))])
def test_little_work_or_many_groups_take_one_launch(shape, dims):
    (only,) = plan(shape, dims)
    assert only.scratch_bytes == 0


@pytest.mark.parametrize(
    ("shape", "dim", "short"),
    [
        ((999, 8), 1, True),
        ((999, 12), 1, False),
        ((16, 999), 0, True),
        ((17, 999), 0, False),
        ((2, 1000), 0, False),
    ],
)
def test_short_groups_have_their_own_kernel_unless_vector_loads_do_better(shape, dim, short):
    assert (plan(shape, (dim,))[0].access == reduce_plan.SHORT_ACCESS) == short


def test_long_rows_are_split_to_avoid_a_nearly_empty_last_wave():
    first = plan((4 * MULTIPROCESSORS + 10, 2**20), (1,))[0]
    assert first.parts > 1


def random_plans():
    rng = random.Random(0)
    for _ in range(2000):
        rank = rng.randint(0, 5)
        shape = [round(2 ** rng.uniform(0, 36 / rank)) for _ in range(rank)]
        strides = [stride * rng.choice((1, 1, 1, 1, -1, 0, 2)) for stride in contiguous(shape)]
        rng.shuffle(order := list(range(rank)))
        shape, strides = [shape[d] for d in order], [strides[d] for d in order]
        dims = tuple(d for d in range(rank) if rng.random() < 0.5)
        itemsize = rng.choice((1, 2, 4, 8))
        address = rng.choice((0, 0, itemsize))
        yield shape, dims, plan(shape, dims, strides, itemsize, address, rng.random() < 0.5)


def test_every_plan_covers_its_input_within_the_kernels_limits():
    for shape, dims, passes in random_plans():
        first = passes[0]
        lines = math.prod(dim.size for dim in first.lines)
        assert first.line.size * lines == math.prod(shape[d] for d in dims)
        assert first.results * first.line.size * lines == math.prod(shape)
        assert first.scratch_bytes <= 64 * 2**20
        assert passes[-1].parts == 1
        for launch in passes:
            assert launch.line_tiles <= launch.line_loads <= launch.line_tiles * launch.access.depth
            assert launch.line_loads * launch.access.run <= launch.line.size
            assert THREADS // 2 < launch.teams * launch.lanes * launch.across <= THREADS


def test_a_plan_of_rank_32_packs_to_the_usual_size():
    (deep,) = plan((2,) * 32, (), [3**d for d in range(32)])
    assert len(deep.groups) == 32
    assert reduce_plan.pack(deep).nbytes == reduce_plan.pack(plan((), ())[0]).nbytes


def test_variants_are_listed_once():
    kernels = list(reduce.variants())
    assert len(set(kernels)) == len(kernels) > 0
