"""Times sharded tensors and knn. Results are checked before they are timed.

  gpu      knn on one GPU, beside PyTorch's tiled matmul and topk. Needs PyTorch.
  dask     analysis on CPU workers, beside dask.array on as many. Needs Dask.
  sort     a sort on several CPU workers and on one.
  growth   time and memory on CPU workers, at one size and at ten times that.
  copy     1 GiB between two workers on this host, on the GPU if there is one.
  scaling  knn on several CPU workers and on one, each with a core and one BLAS thread.
  master   what an op costs the master, from 1 to 32 workers.

Times are medians by the wall clock, through the public API, after a call that warms up.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import teletensor as tt
from teletensor_protocol import messages

QUERIES, WIDTH, K = 256, 384, 10
COLUMNS, SHARES = 64, [0.25, 0.5, 0.75]

# On a vector. Those that want a matrix view it as one.
ANALYSES: dict[str, Callable[[tt.Tensor], Any]] = {
    "topk, k=100": lambda x: x.topk(100).values,
    "var": lambda x: x.var(),
    "quantile": lambda x: x.quantile(SHARES),
    "quantile of columns": lambda x: x.view(-1, COLUMNS).quantile(SHARES, 0),
    "cumsum": lambda x: x.cumsum(0),
    "stencil": lambda x: x[1:] - x[:-1],
    "tall SVD": lambda x: tt.linalg.svd(x.view(-1, COLUMNS), False).S,
}


def median_ms(call: Callable[[], Any], runs: int, prepare: Callable[[], Any] = str) -> float:
    times = []
    for _ in range(runs + 1):
        prepare()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def nearest(queries: tt.Tensor, corpus: tt.Tensor, metric: Any = "ip") -> np.ndarray:
    return tt.knn(queries, corpus, K, metric=metric).indices.numpy()


def gpu(args: argparse.Namespace) -> None:
    import torch

    def tiled(dtype: torch.dtype, tile: int) -> np.ndarray:
        q, starts = their_queries.to(dtype), range(0, len(theirs), tile)
        found = [(q @ theirs[at : at + tile].to(dtype).T).topk(K) for at in starts]
        indices = torch.cat([each.indices + at for at, each in zip(starts, found, strict=True)], 1)
        won = torch.cat([each.values for each in found], 1).topk(K).indices
        return indices.gather(1, won).cpu().numpy()

    # One random block under 100 patterns of signs gives both sides equal rows with no big upload.
    rng = np.random.default_rng(0)
    block = rng.standard_normal((10**5 // args.shrink, WIDTH), np.float32).astype(np.float16)
    signs = rng.choice(np.float16([-1, 1]), (100, 1, WIDTH))
    points = rng.standard_normal((QUERIES, WIDTH), np.float32)
    there = partial(torch.tensor, device="cuda" if torch.cuda.is_available() else "cpu")
    their_queries, theirs = there(points), (there(block) * there(signs)).view(-1, WIDTH)
    wanted = tiled(torch.float64, 2**19)

    def report(label: str, search: Callable[[], np.ndarray]) -> float:
        right = (search()[:, :, None] == wanted[:, None]).any(2).mean()
        ms = median_ms(search, 2 * args.runs + 1)
        print(f"{label:44}{ms:9.2f} ms, finds {right:.2%} of the true neighbours")
        return ms

    with tt.local(1) as cluster:
        queries, corpus = tt.tensor(points), (tt.tensor(block) * tt.tensor(signs)).view(-1, WIDTH)
        print(f"{cluster.devices[0].hardware}, PyTorch {torch.__version__}")
        print(f"{corpus.shape} float16, {QUERIES} float32 queries, k={K}")
        np.testing.assert_array_equal(np.sort(nearest(queries, corpus)), np.sort(wanted))
        ours = report("knn", partial(nearest, queries, corpus))
        for dtype in (torch.float16, torch.float32):
            best = min(
                report(f"PyTorch in {dtype}, tiles of 2^{n}", partial(tiled, dtype, 2**n))
                for n in (18, 20, 22)
            )
            print(f"knn is {best / ours:.2f}x as fast as the best of those")
        for metric in ("cosine", "l2"):
            ms = median_ms(partial(nearest, queries, corpus, metric), args.runs)
            print(f"{'knn, ' + metric:44}{ms:9.2f} ms")


def dask(args: argparse.Namespace) -> None:
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    def persisted(x: Any) -> Any:
        wait(x := x.persist())
        return x

    def finished(way: Callable[[Any], Any], data: Any) -> None:
        wait(client.persist(way(data)))

    def task_count() -> int:
        return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    def forget(count: int) -> None:
        """Dask names a result by its recipe, and would hand back one that it still held."""
        while task_count() > count:
            gc.collect()
            time.sleep(0.01)

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        LocalCluster(n_workers=args.workers, threads_per_worker=1, **options) as launcher,
        Client(launcher) as client,
        tt.on_dask(client, backend="numpy") as cluster,
    ):
        share = 2**27 // args.shrink // args.workers // (4 * COLUMNS) * (4 * COLUMNS)
        length = share * args.workers
        normal = da.random.default_rng(0).standard_normal(length, chunks=share, dtype=np.float32)
        dense = persisted(normal)
        x = tt.tensor(dense.compute(), device=cluster.sharded())
        sparse, few = persisted(dense * (dense > 2.326)), x * (x > 2.326)
        table = persisted(dense.reshape(-1, COLUMNS))
        # Each has Dask's data, and its ways to the result. Large results stay on both sides.
        rivals = {
            "topk, k=100": (dense, lambda a: a.topk(100)),
            "var": (dense, lambda a: a.var(ddof=1)),
            "quantile": (dense, lambda a: da.quantile(a, SHARES, axis=0)),
            "quantile of columns": (table, lambda a: da.quantile(a, SHARES, axis=0)),
            "cumsum": (dense, lambda a: a.cumsum(0), lambda a: a.cumsum(0, method="blelloch")),
            "stencil": (dense, lambda a: a[1:] - a[:-1]),
            "tall SVD": (table, da.linalg.svd),
            "nonzero, 1% set": (sparse, lambda a: a.nonzero()[0]),
        }
        ours = {label: partial(op, x) for label, op in ANALYSES.items()}
        ours["nonzero, 1% set"] = lambda: few.nonzero()[:, 0]

        print(f"{length} float32 on {args.workers} workers; Dask with 1 and 4 chunks on each")
        print(f"{'ms':20}{'teletensor':>12}{'Dask, 1':>12}{'Dask, 4':>12}{'speed-up':>12}")
        for label, (data, *ways) in rivals.items():
            if args.cases and not any(case in label for case in args.cases):
                continue
            expected = ways[0](data)
            expected = (expected[1] if label == "tall SVD" else expected).compute()
            # Dask's running sum is in float32, and drifts.
            slack = 1e-3 * np.abs(expected).max() if label == "cumsum" else 1e-6
            np.testing.assert_allclose(ours[label]().numpy(), expected, 1e-4, slack)
            chunkings = data, persisted(data.rechunk({0: data.chunks[0][0] // 4}))
            time.sleep(0.3)  # For Dask to drop what the last case left.
            reset = partial(forget, task_count())
            times = [
                min(median_ms(partial(finished, way, each), args.runs, reset) for way in ways)
                for each in chunkings
            ]
            ms = synchronized_ms(ours[label], cluster, args.runs)
            print(f"{label:20}", *(f"{t:11.1f}" for t in (ms, *times, min(times) / ms)), flush=True)


def synchronized_ms(call: Callable[[], Any], cluster: tt.Cluster, runs: int) -> float:
    return median_ms(lambda: (call(), cluster.synchronize()), runs, cluster.synchronize)


def sort(args: argparse.Namespace) -> None:
    with tt.local(args.workers, backend="numpy") as cluster:
        spread = tt.randn(2**26 // args.shrink, device=cluster.sharded())
        whole = spread.to(cluster.devices[0])
        assert tt.equal(spread.argsort(), whole.argsort())
        one, many = (synchronized_ms(x.sort, cluster, args.runs) for x in (whole, spread))
        print(f"sort of {spread.size} float32, with indices")
        print(f"1 worker {one:.0f} ms, {args.workers} workers {many:.0f} ms: {one / many:.2f}x")


def growth(args: argparse.Namespace) -> None:
    def peak(*, reset: bool) -> int:
        """The most bytes of tensors that any worker has held."""
        request = messages.OwnMemory(reset)
        found = (
            d._ask(d._link.live_session(), request, messages.OwnUsage) for d in cluster.devices
        )
        return max(usage.peak for usage in found)

    def measure(op: Callable[[tt.Tensor], Any], x: tt.Tensor) -> tuple[float, float]:
        peak(reset=True)
        ms = synchronized_ms(partial(op, x), cluster, args.runs)
        return ms, peak(reset=False) / x.shards[0].nbytes

    ops = {**ANALYSES, "sort": tt.sort}
    small = 2**24 // args.shrink // (args.workers * COLUMNS) * (args.workers * COLUMNS)
    with tt.local(args.workers, backend="numpy") as cluster:
        rows: dict[str, list[float]] = {label: [] for label in ops}
        for length in (small, 10 * small):
            x = tt.randn(length, device=cluster.sharded())
            for label, op in ops.items():
                rows[label] += measure(op, x)
        print(f"{small} float32 on {args.workers} workers, and ten times as many")
        print("memory is the peak of any worker's tensors, in shards of the input")
        print(f"{'':20}{'ms':>10}{'memory':>10}{'ms':>10}{'memory':>10}")
        for label, row in rows.items():
            print(f"{label:20}", *(f"{figure:9.1f}" for figure in row))


def copy(args: argparse.Namespace) -> None:
    with tt.local(2) as cluster:
        source, destination = cluster.devices
        x, same = (
            tt.arange(2**28 // args.shrink, dtype=tt.int32, device=d) for d in cluster.devices
        )
        assert tt.equal(x.to(destination), same)
        ms = synchronized_ms(partial(x.to, destination), cluster, 2 * args.runs + 1)
        rate = x.nbytes / ms / 1e6
        print(f"{x.nbytes >> 20} MiB on {source.hardware}: {ms:.1f} ms, {rate:.1f} GB/s")


def cores() -> list[int]:
    """One CPU of each physical core first, then their siblings."""

    def is_sibling(cpu: int) -> bool:
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return path.exists() and int(path.read_text().replace("-", ",").split(",")[0]) != cpu

    return sorted(os.sched_getaffinity(0), key=is_sibling)


def scaling(args: argparse.Namespace) -> None:
    with tt.local(args.workers, backend="numpy") as cluster:
        workers = [p for p in psutil.Process().children() if "teletensor_worker" in p.cmdline()]
        for worker, cpu in zip(workers, cores()[: args.workers], strict=True):
            for thread in worker.threads():
                os.sched_setaffinity(thread.id, {cpu})
        queries = tt.randn(QUERIES, WIDTH)
        spread = tt.randn(2**19 // args.shrink, WIDTH, device=cluster.sharded())
        whole = spread.to(cluster.devices[0])
        np.testing.assert_array_equal(nearest(queries, spread), nearest(queries, whole))
        one, many = (median_ms(partial(nearest, queries, x), args.runs) for x in (whole, spread))
        print(f"knn, {spread.shape} float32, {QUERIES} queries, k={K}")
        print(f"1 worker {one:.0f} ms, {args.workers} workers {many:.0f} ms: {one / many:.2f}x")


def master(args: argparse.Namespace) -> None:
    def cost(op: Callable[[tt.Tensor], Any], x: tt.Tensor, calls: int) -> tuple[float, float]:
        cluster.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            op(x)
        issued = time.perf_counter()
        x[:, 0].numpy()  # Waits for just the workers that took part.
        return 1e6 * (issued - start) / calls, 1e6 * (time.perf_counter() - start) / calls

    ops: dict[str, Callable[[tt.Tensor], Any]] = {
        "x + 1": lambda x: x + 1,
        "x.sum(0)": lambda x: x.sum(0),
        "x.var(0)": lambda x: x.var(0),
        "x.topk(10, 0)": lambda x: x.topk(K, 0),
        "x.nonzero()": lambda x: x.nonzero(),
        "knn": lambda x: tt.knn(query, x, K),
    }
    counts = [n for n in (1, 2, 4, 8, 16, 32) if n <= 4 * args.workers]
    with tt.local(counts[-1], backend="numpy") as cluster:
        query, parts = tt.randn(1, 4), [tt.randn(16, 4, device=each) for each in cluster.devices]
        print("microseconds a call on tiny shards: to issue it / until it is done")
        print("workers", *(f"{label:>17}" for label in ops))
        for count in counts:
            x, cells = tt.from_shards(parts[:count]), []
            for op in ops.values():
                costs = [cost(op, x, 4 + 64 // count) for _ in range(args.runs + 1)]
                cells.append("{:.0f} / {:.0f}".format(*np.median(costs[1:], axis=0)))
            print(f"{count:7}", *(f"{cell:>17}" for cell in cells))


def main() -> None:
    parts = {part.__name__: part for part in (gpu, dask, sort, growth, copy, scaling, master)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--workers", type=int, default=8, help="`master` goes to 4 times as many")
    parser.add_argument("--runs", type=int, default=5, help="how many runs each median is of")
    parser.add_argument("--shrink", type=int, default=1, help="make the data this many times less")
    parser.add_argument(
        "--cases", nargs="+", help="for `dask`, only those with these in their names"
    )
    args = parser.parse_args()
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    print(f"{psutil.cpu_count()} CPUs on {psutil.cpu_count(logical=False)} cores")
    for name in args.parts:
        print(f"\n== {name}")
        parts[name](args)


if __name__ == "__main__":
    main()
