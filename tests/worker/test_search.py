"""The search's steps, with budgets so small that little data takes every loop round."""

import tracemalloc

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.ops.neighbours import POINTS, knn
from teletensor_worker.backends.choice import open_backend
from teletensor_worker.backends.cpu.neighbours import CpuSteps
from teletensor_worker.backends.search import MIN_NORM, Queries
from teletensor_worker.ops import neighbours
from teletensor_worker.ops.registry import prepare_launch
from tests.support.arrays import wide
from tests.support.neighbours import (
    METRICS,
    as_corpus,
    as_double,
    assert_found,
    hard_cases,
    score_dtype,
)


@pytest.fixture(scope="module")
def engine(backend):
    with np.errstate(all="ignore"):
        yield open_backend(backend, None)


@pytest.fixture(scope="module")
def small_steps(engine):
    if engine.name == "numpy":
        return CpuSteps(budget=1500, tile=1000)
    from teletensor_worker.backends.cuda.blas import Blas
    from teletensor_worker.backends.cuda.gpu import Gpu
    from teletensor_worker.backends.cuda.neighbours import GpuSteps

    return GpuSteps(Gpu(max_blocks=3), Blas(), budget=1500, tile=20_000)


def put(engine, array):
    there = engine.xp.empty(array.shape, array.dtype)
    engine.upload(there, np.ascontiguousarray(array))
    return there


def search(engine, steps, k, metric, queries, corpus, mask=None):
    dtype = score_dtype(queries, corpus)
    outputs = [put(engine, np.full((len(queries), k), 7, each)) for each in (dtype, dtypes.int64)]
    neighbours.search(engine, steps, outputs, queries, corpus, mask, metric)
    return [engine.download(each) for each in outputs]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", POINTS, ids=str)
def test_hard_data_in_batches_segments_tiles_and_groups(
    engine, small_steps, dtype, metric, monkeypatch
):
    monkeypatch.setattr(neighbours, "MIN_BATCH", 9)
    monkeypatch.setattr(neighbours, "SCORED_SHARE", 16)
    masks = np.random.default_rng(1).random((11, 1003)) < np.linspace(0, 0.3, 11)[:, None]
    for name, (queries, corpus) in hard_cases(1003, 24, 11).items():
        queries, corpus = queries.astype(np.float32), as_corpus(corpus, dtype)
        for k, allowed in [(5, None), (2, masks[-1]), (3, masks)]:
            print(name, k)
            there = [put(engine, x) for x in (queries, corpus, allowed) if x is not None]
            found = search(engine, small_steps, k, metric, *there)
            assert_found(found, queries, corpus, k, metric, allowed)


@pytest.mark.parametrize("width", [1, 7, 384, 20_000])
@pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)
def test_ceilings_are_never_too_low_and_not_far_too_high(engine, small_steps, dtype, width):
    rng = np.random.default_rng(0)
    # Terms of one sign make rounding errors pile up.
    points, corpus = rng.random((5, width)), (rng.random((40, width)) + 0.1).astype(dtype)
    norms, lengths = np.linalg.norm(points, axis=1), np.linalg.norm(wide(corpus), axis=1)[:, None]
    queries = Queries(*(put(engine, x) for x in (points, norms**2, np.maximum(norms, MIN_NORM))))
    products = wide(corpus) @ (points / norms[:, None]).T
    for metric, merits, size in [
        ("ip", products, lengths),
        ("cosine", products / lengths, 1),
        ("l2", 2 * norms * products - lengths**2, (norms + lengths) ** 2),
    ]:
        ceilings = small_steps.ceilings(queries, put(engine, corpus), None, metric, 1)
        excess = (engine.download(ceilings) - merits) / size
        assert excess.min() >= 0
        assert excess.max() < 0.02


def check_groups(engine, steps, points, corpus, there, mask=None):
    """Compares each group's ceiling with the best merit among its allowed rows."""
    squares, rows = (points**2).sum(1), as_double(corpus)
    norms = np.maximum(np.sqrt(squares), MIN_NORM)
    lengths = np.maximum(np.linalg.norm(rows, axis=1), MIN_NORM)[:, None]
    queries, group = steps.measure(put(engine, points)), steps.group(there, len(points), 1) or 50
    products, shape = rows @ (points / norms[:, None]).T, (len(points), len(rows))
    allowed, strided = np.broadcast_to(True if mask is None else mask, shape).T, None
    if mask is not None:
        strided = put(engine, mask[..., ::-1].repeat(2, -1))[..., ::-2]
        strided = engine.xp.broadcast_to(strided, shape)

    def highest(x, counted):
        x = np.where(counted, np.where(np.isfinite(x), x, np.inf), -np.inf)
        return np.maximum.reduceat(x, np.arange(0, len(x), group))

    for metric, merits, size in [
        ("ip", products, lengths),
        ("cosine", products / lengths, 1),
        ("l2", 2 * norms * products - lengths**2, (norms + lengths) ** 2),
    ]:
        ceilings = engine.download(steps.ceilings(queries, there, strided, metric, group))
        ceilings = np.where(np.isnan(ceilings), np.inf, ceilings)
        loose = merits + (0.003 if corpus.dtype == np.float16 else 0.01) * size
        assert (ceilings >= highest(merits, allowed)).all()
        assert (ceilings <= highest(loose, allowed | ~np.isfinite(merits))).all()


@pytest.fixture(scope="module", params=[1, 3, 2**31 - 1], ids="{} blocks".format)
def gpu_steps(engine, request):
    from teletensor_worker.backends.cuda.blas import Blas
    from teletensor_worker.backends.cuda.gpu import Gpu
    from teletensor_worker.backends.cuda.neighbours import GpuSteps

    return GpuSteps(Gpu(max_blocks=request.param), Blas())


def on_the_gpu(test):
    return pytest.mark.gpu(pytest.mark.parametrize("backend", ["cupy"], indirect=True)(test))


FUSED = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.int8)


@on_the_gpu
@pytest.mark.parametrize("dtype", FUSED, ids=str)
@pytest.mark.parametrize("count", [1, 16, 17, 64, 65, 257])
def test_fused_ceilings_for_each_tiling_and_ragged_edge(engine, gpu_steps, count, dtype):
    rng = np.random.default_rng(count)
    for rows, width in [(1, 32), (900, 64), (128, 76), (641, 384), (255, 1040)]:
        points, corpus = rng.normal(size=(count, width)), rng.normal(size=(rows, width))
        masks = rng.random((count, rows)) < 0.1
        masks[:, 128:256] = False
        if rows > 600:
            corpus[[5, 130, 300, 600], -1] = np.nan, np.nan, np.inf, -np.inf
            masks[:, [5, 300]] = False, True
        corpus = as_corpus(corpus, dtype)
        for allowed in (None, masks[0], masks):
            check_groups(engine, gpu_steps, points, corpus, put(engine, corpus), allowed)


@on_the_gpu
@pytest.mark.parametrize(
    ("view", "fused"),
    [
        (np.s_[:, :40], True),
        (np.s_[::-2, 8:48], True),
        (np.s_[:, :39], True),
        (np.s_[:, 2:73], True),
        (np.s_[::-1, 4:70], True),
        (np.s_[:, 1:41], False),
        (np.s_[:, ::2], False),
    ],
)
def test_only_aligned_rows_are_fused(engine, gpu_steps, view, fused):
    rng = np.random.default_rng(0)
    whole = np.full((700, 80), np.nan, np.float16)
    whole[view] = rng.normal(size=whole[view].shape)
    there = put(engine, whole)[view]
    fused &= gpu_steps._gpu.capability >= 80
    assert (gpu_steps.group(there, 9, 1) is not None) == fused
    for count in (9, 70):
        points = rng.normal(size=(count, there.shape[1]))
        for mask in (None, rng.random((count, len(there))) < 0.1):
            check_groups(engine, gpu_steps, points, whole[view], there, mask)


@on_the_gpu
@pytest.mark.parametrize("dtype", FUSED, ids=str)
@pytest.mark.parametrize("metric", METRICS)
def test_hard_data_through_the_fused_kernel(engine, gpu_steps, metric, dtype):
    masks = np.random.default_rng(1).random((5, 3003)) < 0.3
    for name, (queries, corpus) in hard_cases(3003, 48, 5).items():
        queries, corpus = queries.astype(np.float32), as_corpus(corpus, dtype)
        for allowed in (None, masks[0], masks):
            print(name)
            there = [put(engine, x) for x in (queries, corpus, allowed) if x is not None]
            found = search(engine, gpu_steps, 5, metric, *there)
            assert_found(found, queries, corpus, 5, metric, allowed)


@on_the_gpu
@pytest.mark.parametrize("k", [1, 33, 1024, 1025])
@pytest.mark.parametrize("name", ["plain", "repeated rows"])
def test_k_up_to_a_block_s_list_and_beyond(engine, gpu_steps, name, k):
    queries, corpus = (x.astype(np.float16) for x in hard_cases(70_000, 8, 3)[name])
    for metric in ("l2", "cosine"):
        found = search(engine, gpu_steps, k, metric, put(engine, queries), put(engine, corpus))
        assert_found(found, queries, corpus, k, metric)


@on_the_gpu
def test_many_queries_with_a_large_k(engine, gpu_steps):
    queries, corpus = (x.astype(np.float16) for x in hard_cases(20_000, 8, 100)["plain"])
    found = search(engine, gpu_steps, 100, "l2", put(engine, queries), put(engine, corpus))
    assert_found(found, queries, corpus, 100, "l2")


@on_the_gpu
@pytest.mark.parametrize("metric", METRICS)
def test_prepared_launches_in_batches_and_segments(engine, metric, monkeypatch):
    monkeypatch.setattr(neighbours, "MIN_BATCH", 130)
    monkeypatch.setattr(neighbours.gpu_neighbours, "BUDGET", 1500)
    queries, corpus = (x.astype(np.float16) for x in hard_cases(2003, 24, 270)["not finite"])
    masks = np.random.default_rng(1).random((270, 2003)) < 0.3
    for mask in (None, masks[0], masks):
        inputs = [put(engine, x) for x in (queries, corpus, mask) if x is not None]
        outputs = [put(engine, np.full((270, 3), 7, each)) for each in (np.float32, np.int64)]
        layouts = ([*map(engine.gpu.layout, each)] for each in (outputs, inputs))
        kernel = prepare_launch(knn, engine, *layouts, {"k": 3, "metric": metric})
        kernel.run(outputs, inputs)
        assert_found([*map(engine.download, outputs)], queries, corpus, 3, metric, mask)


def test_scratch_memory_does_not_grow_with_the_corpus(engine):
    steps, peaks = neighbours._steps(engine), []
    rng = np.random.default_rng(0)
    queries = put(engine, rng.normal(size=(256, 16)).astype(np.float32))
    for rows in (50_000, 200_000) if engine.name == "numpy" else (20_000_000, 80_000_000):
        corpus = engine.xp.random.default_rng(0).standard_normal((rows, 16), dtype=np.float32)
        corpus = corpus.astype(np.float16)
        if engine.name == "numpy":
            tracemalloc.start()
            search(engine, steps, 10, "l2", queries, corpus)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        else:
            with engine.xp.cuda.using_allocator((pool := engine.xp.cuda.MemoryPool()).malloc):
                search(engine, steps, 10, "l2", queries, corpus)
            peaks.append(pool.total_bytes())
    assert max(peaks) < (48 << 20 if engine.name == "numpy" else 1536 << 20)
