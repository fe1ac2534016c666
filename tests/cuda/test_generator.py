"""Generated kernels against the NumPy backend, on both sides of each choice of geometry."""

import contextlib
import itertools

import ml_dtypes
import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.ops import Op, elementwise
from teletensor_protocol.ops.elementwise import Ufunc
from teletensor_worker.ops.fusion import fuse
from teletensor_worker.ops.graph import Node
from teletensor_worker.ops.registry import LAUNCHERS
from tests.cuda.support import Placed, poisoned
from tests.fusion.programs import (
    Program,
    assert_close,
    layer_norm_gradient,
    logistic_steps,
    normal,
    over,
    run_node,
)
from tests.fusion.random_programs import random_program
from tests.ops.cases.elementwise import DIVISIONS, SPECIAL

pytestmark = pytest.mark.gpu

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def gpu():
    from teletensor_worker.backends.cuda.gpu import Gpu

    gpu = Gpu()
    gpu.multiprocessors = 2  # Small inputs then count as large.
    return gpu


def launch_on_copies(gpu, fused, buffers):
    import cupy

    copies = [cupy.asarray(buffer) for buffer in buffers]
    fused.prepare()(*map(gpu.address, copies))
    for buffer, copy in zip(buffers, copies, strict=True):
        buffer[:] = copy.get()


def generated(gpu, program, results):
    graph = program.graph(results)
    items = fuse(graph, gpu)
    memory = program.memory(graph.sizes)
    for item in items:
        if isinstance(item, Node):
            run_node(item, memory)
            continue
        for value, base in item.patches:
            memory[value][:] = memory[base]
        launch_on_copies(gpu, item, [memory[value] for value in (*item.writes, *item.reads)])
    return [over(memory, view) for view in results]


def check(gpu, program, *results):
    assert_close(generated(gpu, program, results), program.expected(results))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(gpu, seed):
    program, results = random_program(seed)
    check(gpu, program, *results)


@pytest.mark.parametrize("dtype", ["u1", BFLOAT16, "f4", "f8"], ids=str)
def test_offsets_and_ragged_ends(gpu, dtype):
    p = Program(np.abs(normal(70_016) * 9).astype(dtype))
    parts = [slice(70_003), slice(1, None), slice(2, 10), slice(None, None, -1), slice(0, None, 3)]
    check(gpu, p, *(p("add", p.view(p.views[0], lambda a, s=s: a[s]), 1) for s in parts))


@pytest.mark.parametrize("dtype", [BFLOAT16, "f4", "f8"], ids=str)
@pytest.mark.parametrize("shape", [(2, 128, 192), (1, 67, 131), (2, 3, 2000), (1, 1500, 4)])
def test_transposed_operands(gpu, dtype, shape):
    p = Program(normal(*shape, dtype=dtype), normal(shape[0], *shape[:0:-1], dtype=dtype))
    check(gpu, p, p("sub", p.view(p.views[0], lambda a: a.mT), p.views[1]))


@pytest.mark.parametrize("shape", [(1501, 64), (7, 8200), (9001, 3)], ids=str)
def test_operands_that_repeat_along_either_dimension(gpu, shape):
    p = Program(normal(*shape, dtype=BFLOAT16), normal(shape[1]), normal(shape[0], 1))
    x, row, column = p.views
    check(gpu, p, p.cast(p("add", p("mul", x, row), column), BFLOAT16))


def test_a_cat_of_many_unlike_parts(gpu):
    p = Program(*(normal(size) for size in (5000, 3, 4098, 7001, *range(10, 20))))
    check(gpu, p, p("cat", *p.views, dim=0))


GROUPS = [
    ((300, 3), [1]),
    ((600, 7), [1]),
    ((70, 100), [1]),
    ((9, 768), [1]),
    ((9, 1001), [1]),
    ((5, 8192), [1]),
    ((5, 40_001), [1]),
    ((100_003,), [0]),
    ((3, 9000), [0]),
    ((50, 36), [0]),
    ((70, 2049), [0]),
    ((9001, 3), [0]),
    ((1000, 200), [0]),
    ((6, 5, 7, 8), [0, 2, 3]),
    ((6, 50, 8), [1]),
]


@pytest.mark.parametrize(("shape", "dims"), GROUPS, ids=str)
@pytest.mark.parametrize("dtype", [BFLOAT16, "f4"], ids=str)
def test_groups(gpu, dtype, shape, dims):
    p = Program(normal(*shape, dtype=dtype))
    x = p.cast(p.views[0], "f4")
    var, mean = p.reduce("var_mean", x, dims)
    standard = p("div", p("sub", x, mean), p("sqrt", var))
    check(gpu, p, standard, mean, p.reduce("logsumexp", standard, dims), *p.reduce("max", x, dims))


@pytest.mark.parametrize("shape", [(1000, 64), (90, 12), (70, 768), (65, 37)])
@pytest.mark.parametrize("make", [logistic_steps, layer_norm_gradient])
def test_sums_down_columns_beside_rows(gpu, make, shape):
    program, results = make(*shape)
    check(gpu, program, *results)


@pytest.mark.parametrize("shape", [(7, 12), (7, 3000)])
def test_products_are_rounded_once_and_may_leave_the_range_on_the_way(gpu, shape):
    x = np.exp(normal(*shape, dtype="f4") / 50)
    x[:2, :4], x[2:4, 5] = 2.0 ** np.outer([1, -1], [100, 100, -90, -90]), (0, np.inf)
    p = Program(x)
    (ours,) = generated(gpu, p, [p.reduce("prod", p.views[0], [1], keepdim=False)])
    np.testing.assert_allclose(ours, x.prod(1, "f8"), 2.0**-23)


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8"])
def test_reductions_of_integers(gpu, dtype):
    p = Program(np.random.default_rng(0).integers(-3, 100, (7, 300)).astype(dtype))
    totals = [p.reduce(name, p.views[0], [1], dtype=dtypes.int64) for name in ("sum", "prod")]
    others = [p.reduce(name, p.views[0], [1]) for name in ("amin", "all", "any", "count_nonzero")]
    results = [*totals, *others, *p.reduce("max", p.views[0], [0])]
    for ours, theirs in zip(generated(gpu, p, results), p.expected(results), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("centre", "spread"), [(3e38, 1e37), (0, 1e-30), (1e6, 1), (5, 0)])
def test_statistics_neither_overflow_nor_cancel(gpu, centre, spread):
    x = (centre + spread * normal(3, 4000, dtype="f8").clip(-3, 3)).astype("f4")
    p = Program(x)
    results = p.reduce("var_mean", p.views[0], [1], root=True, keepdim=False)
    norm = p.reduce("norm", p.views[0], [1], p=2.0, dtype=dtypes.float64, keepdim=False)
    mean = p.reduce("mean", p.views[0], [1], keepdim=False)
    std, _, norm, mean = generated(gpu, p, [*results, norm, mean])
    wide = x.astype("f8")
    np.testing.assert_allclose(std, wide.std(1, ddof=1), 1e-6)
    np.testing.assert_allclose(norm, np.linalg.norm(wide, axis=1), 1e-6)
    np.testing.assert_allclose(mean, wide.mean(1), 1e-6, 1e-7 * spread)


def test_a_mean_of_doubles_whose_sum_overflows(gpu):
    p = Program(np.array([[1e308] * 4, [1e-310] * 4]))
    (mean,) = generated(gpu, p, [p.reduce("mean", p.views[0], [1])])
    assert mean.ravel().tolist() == [1e308, 1e-310]


def test_a_wild_first_element_does_not_blur_the_variance(gpu):
    x = normal(40_000, 4)
    x[0] = 1e4
    p = Program(x)
    (var,) = generated(gpu, p, [p.reduce("var", p.views[0], [0], keepdim=False)])
    np.testing.assert_allclose(var, x.astype("f8").var(0, ddof=1), 2e-6)


def test_the_first_nan_is_the_extreme(gpu):
    x = normal(4, 500)
    x[1, [77, 300]] = np.nan
    x[2], x[3, 400:] = -np.inf, np.inf
    p = Program(x)
    check(gpu, p, *p.reduce("max", p.views[0], [1]), p.reduce("amin", p.views[0], [1]))


@pytest.mark.parametrize("dtype", dtypes.REAL, ids=str)
def test_every_formula_at_the_edges(gpu, dtype):
    integers = np.array([0, 1, 2, 7, 64, 128, -1, -7, 2**63 - 1, -(2**63)])
    values = (np.array(SPECIAL) if dtype in dtypes.FLOATING else integers).astype(dtype)
    p = Program(*(np.ascontiguousarray(x).ravel() for x in np.meshgrid(*[values] * 3)))
    results = {}
    for op in (op for op in vars(elementwise).values() if isinstance(op, Op)):
        if isinstance(op.rule, Ufunc) and op.name not in DIVISIONS:
            with contextlib.suppress(TypeError):
                results[op.name] = p(op.name, *(p.views * 2)[: op.rule.arity])
    for name, number in itertools.product(("lt", "eq", "maximum", "mul"), (3, -1, 2**40, 0.5)):
        results[f"{name} {number}"] = p(name, p.views[0], number)
    for name, number in itertools.product(DIVISIONS if dtype != dtypes.bool_ else (), (7, -1)):
        results[f"{name} {number}"] = p(name, p.views[0], number)
    views = list(results.values())
    for name, ours, theirs in zip(
        results, generated(gpu, p, views), p.expected(views), strict=True
    ):
        if theirs.dtype in dtypes.EXACT:
            np.testing.assert_array_equal(ours, theirs, name)
        else:
            tolerance = 4 * float(ml_dtypes.finfo(theirs.dtype).eps)
            np.testing.assert_allclose(
                ours.astype("f8"), theirs.astype("f8"), tolerance, err_msg=name
            )


@pytest.mark.parametrize("dtype", dtypes.COMPLEX, ids=str)
def test_complex_arithmetic(gpu, dtype):
    z = normal(2, 40, 70) + 1j * normal(2, 70, 40).mT
    z[:, 0, 0] = 0
    p = Program(z[0].astype(dtype), z[1].T.astype(dtype), normal(70))
    (a, b, real), results = p.views, []
    b = p.view(b, np.transpose)
    results += [p(name, a, b) for name in ("add", "sub", "mul", "div", "eq", "ne")]
    results += [p(name, a) for name in ("neg", "conj", "abs", "square", "reciprocal")]
    results += [p("addcmul", a, b, real, 2), p("where", p("gt", real, 0), a, 1.5)]
    results += [p.cast(a, "?"), p.cast(a, "f2"), p.cast(a, "c8"), p.cast(real, dtype)]
    for ours, theirs in zip(generated(gpu, p, results), p.expected(results), strict=True):
        np.testing.assert_array_equal(np.isfinite(ours), finite := np.isfinite(theirs))
        tolerance = 20 * np.finfo(dtype).eps
        np.testing.assert_allclose(ours[finite] + 0, theirs[finite] + 0, tolerance, tolerance)


def test_a_chain_keeps_subnormals_and_rounds_after_each_step(gpu):
    p = Program(normal(999) * np.float32(1e-40), normal(999), normal(999, dtype=BFLOAT16))
    results = [p("add", p("mul", x, 1.7), x) for x in p.views]
    for ours, theirs in zip(generated(gpu, p, results), p.expected(results), strict=True):
        assert ours.tobytes() == theirs.tobytes()


def philox(key, counter):
    words, mask = [counter % 2**32, counter >> 32, 0, 0], 2**32 - 1
    keys = [key & mask, key >> 32]
    for _ in range(10):
        (a, b), (c, d) = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = [c ^ words[1] ^ keys[0], d, a ^ words[3] ^ keys[1], b]
        keys = [(keys[0] + 0x9E3779B9) & mask, (keys[1] + 0xBB67AE85) & mask]
    return words


@pytest.mark.parametrize("count", [23, 4000, 4003])
def test_random_numbers_follow_philox_whatever_the_kernel(gpu, count):
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Its authors' vector.
    seed = 0x1234_5678_9ABC_DEF0
    wanted = np.array([philox(seed, block) for block in range(1001)]).ravel()[:count]
    p = Program()
    uniform = p("uniform", seed, 0.0, 1.0, shape=(count,), dtype=dtypes.float32)
    (ours,) = generated(gpu, p, [uniform])
    np.testing.assert_array_equal(ours, (wanted >> 8) * 2.0**-24)
    (backwards,) = generated(gpu, p, [p("neg", p.view(uniform, lambda a: a[::-1]))])
    np.testing.assert_array_equal(backwards, -ours[::-1])


@pytest.mark.parametrize("highest", [0, 99, 2**40, 2**62 + 12_345, 2**63 - 1])
def test_a_random_integer_is_a_scaled_fraction_of_128_bits(gpu, highest):
    seed, count = 0x1234_5678_9ABC_DEF0, 1001
    upper, lower = (
        np.array([philox(key, block) for block in range(count)], "u4").view("u8").ravel().tolist()
        for key in (seed, seed ^ 0x9E3779B97F4A7C15)
    )
    wanted = [(upper[at] << 64 | lower[at]) * (highest + 1) >> 128 for at in range(count)]
    p = Program()
    (ours,) = generated(
        gpu, p, [p("randint", seed, 0, highest, shape=(count,), dtype=dtypes.int64)]
    )
    assert ours.tolist() == wanted


@pytest.mark.parametrize("number", [np.int8(-3), np.float16(0.5), np.complex64(2j)], ids=repr)
def test_a_number_may_come_in_any_dtype(gpu, number):
    x, out = Placed(gpu, np.ones(3, "c8")), poisoned(gpu, (3,), "c8")
    kernel = LAUNCHERS[elementwise.mul](
        elementwise.mul, gpu, [out.layout], [x.layout, number.dtype], {}
    )
    kernel.launch(out.address, x.address, number.item())
    assert out.get().tolist() == [number] * 3
