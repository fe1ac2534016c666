"""The search's steps, with budgets so small that little data takes every loop round."""

import tracemalloc

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_worker.backends.choice import open_backend
from teletensor_worker.backends.cpu.neighbours import CpuSteps
from teletensor_worker.backends.search import MIN_NORM, Queries
from teletensor_worker.ops import neighbours
from tests.support.arrays import wide
from tests.support.neighbours import METRICS, assert_found, hard_cases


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
    dtype = dtypes.widen_half(dtypes.promote(queries.dtype, corpus.dtype))
    outputs = [put(engine, np.full((len(queries), k), 7, each)) for each in (dtype, dtypes.int64)]
    neighbours.search(engine, steps, outputs, queries, corpus, mask, metric)
    return [engine.download(each) for each in outputs]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)
def test_hard_data_in_batches_segments_tiles_and_groups(
    engine, small_steps, dtype, metric, monkeypatch
):
    monkeypatch.setattr(neighbours, "MIN_BATCH", 9)
    monkeypatch.setattr(neighbours, "SCORED_SHARE", 16)
    mask = np.random.default_rng(1).random(1003) < 0.3
    for name, (queries, corpus) in hard_cases(1003, 24, 11).items():
        queries, corpus = queries.astype(np.float32), corpus.astype(dtype)
        for k, allowed in [(5, None), (2, mask)]:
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


def check_groups(engine, steps, points, corpus, there, mask=None, group=128):
    """Compares each group's ceiling with the best merit among its allowed rows."""
    squares, rows = (points**2).sum(1), wide(corpus)
    norms = np.maximum(np.sqrt(squares), MIN_NORM)
    lengths = np.maximum(np.linalg.norm(rows, axis=1), MIN_NORM)[:, None]
    queries = Queries(*(put(engine, x) for x in (points, squares, norms)))
    products = rows @ (points / norms[:, None]).T
    allowed = np.ones(len(rows), bool) if mask is None else mask
    strided = None if mask is None else put(engine, mask[::-1].repeat(2))[::-2]

    def highest(x):
        x = np.where(allowed[:, None], np.where(np.isfinite(x), x, np.inf), -np.inf)
        return np.maximum.reduceat(x, np.arange(0, len(x), group))

    for metric, merits, size in [
        ("ip", products, lengths),
        ("cosine", products / lengths, 1),
        ("l2", 2 * norms * products - lengths**2, (norms + lengths) ** 2),
    ]:
        ceilings = engine.download(steps.ceilings(queries, there, strided, metric, group))
        assert (ceilings >= highest(merits)).all()
        assert (ceilings <= highest(merits + 0.003 * size)).all()


@pytest.fixture(scope="module", params=[1, 3, 2**31 - 1], ids="{} blocks".format)
def gpu_steps(engine, request):
    from teletensor_worker.backends.cuda.blas import Blas
    from teletensor_worker.backends.cuda.gpu import Gpu
    from teletensor_worker.backends.cuda.neighbours import GpuSteps

    return GpuSteps(Gpu(max_blocks=request.param), Blas())


def on_the_gpu(test):
    return pytest.mark.gpu(pytest.mark.parametrize("backend", ["cupy"], indirect=True)(test))


@on_the_gpu
@pytest.mark.parametrize("count", [1, 64, 65, 128, 129, 256, 257, 600])
def test_fused_ceilings_for_each_tiling_and_ragged_edge(engine, gpu_steps, count):
    rng = np.random.default_rng(count)
    for rows, width in [(1, 8), (900, 64), (128, 72), (641, 384), (255, 1024), (255, 1032)]:
        points, corpus = rng.normal(size=(count, width)), rng.normal(size=(rows, width))
        corpus, mask = corpus.astype(np.float16), rng.random(rows) < 0.1
        mask[128:256] = False
        if rows > 600:
            corpus[[5, 130, 300, 600], -1] = np.nan, np.nan, np.inf, -np.inf
            mask[[5, 300]] = False, True
        for allowed in (None, mask):
            check_groups(engine, gpu_steps, points, corpus, put(engine, corpus), allowed)


@on_the_gpu
@pytest.mark.parametrize(
    ("view", "group", "fused"),
    [
        (np.s_[:, :40], 128, True),
        (np.s_[::-2, 8:48], 128, True),
        (np.s_[:, :40], 127, False),
        (np.s_[:, :39], 128, False),
        (np.s_[:, 1:41], 128, False),
        (np.s_[:, ::2], 128, False),
    ],
)
def test_only_aligned_rows_in_full_groups_are_fused(engine, gpu_steps, view, group, fused):
    rng = np.random.default_rng(0)
    whole = np.full((700, 80), np.nan, np.float16)
    whole[view] = rng.normal(size=whole[view].shape)
    there = put(engine, whole)[view]
    fused &= gpu_steps._gpu.capability >= 80
    assert (gpu_steps._tiling(there, 9, group) is not None) == fused
    points = rng.normal(size=(9, there.shape[1]))
    check_groups(engine, gpu_steps, points, whole[view], there, group=group)


@on_the_gpu
@pytest.mark.parametrize("metric", METRICS)
def test_hard_data_in_full_groups(engine, gpu_steps, metric, monkeypatch):
    monkeypatch.setattr(neighbours, "SCORED_SHARE", 1)
    mask = np.random.default_rng(1).random(3003) < 0.3
    for name, (queries, corpus) in hard_cases(3003, 72, 11).items():
        queries, corpus = queries.astype(np.float32), corpus.astype(np.float16)
        for allowed in (None, mask):
            print(name)
            there = [put(engine, x) for x in (queries, corpus, allowed) if x is not None]
            found = search(engine, gpu_steps, 5, metric, *there)
            assert_found(found, queries, corpus, 5, metric, allowed)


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
