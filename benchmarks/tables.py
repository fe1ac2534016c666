"""Times changes to a published table, searches beside them, and the pause at a failover.

It starts two workers on loopback, with state dirs in the temporary folder, and keeps a replica on
each. A row is an int64 key and 384 float16. An upsert has 1,000 rows, of which 100 are new.
Bytes written are what a worker's process hands to files, by the system's count. Linux only.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import teletensor as tt

WIDTH, BATCH, NEW, CLIENTS, K = 384, 1000, 100, 8, 10
ROW_BYTES = 8 + 2 * WIDTH
TIMEOUT = 2.0

rng = np.random.default_rng(0)


class Worker(NamedTuple):
    process: psutil.Process
    address: str
    folder: Path


@contextlib.contextmanager
def worker(backend: str) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "teletensor_worker", "--backend", backend, "--insecure"]
        command += ["--bind", "127.0.0.1:0", "--state-dir", folder]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            try:
                assert process.stdout is not None
                address = process.stdout.readline().split()[-1]
                yield Worker(psutil.Process(process.pid), address, Path(folder))
            finally:
                process.kill()


def connect(addresses: list[str], timeout: float = 60) -> tt.Cluster:
    return tt.connect(*addresses, insecure=True, timeout=timeout)


def publish(cluster: tt.Cluster, rows: int, replicas: int, *, is_searched: bool) -> None:
    """Keys are scattered, as hashes would be."""
    place = cluster.sharded()
    vectors = tt.ones(rows, WIDTH, dtype=tt.float16, device=place)
    if is_searched:
        vectors.uniform_(-1, 1)
    table = {"id": key_of(tt.arange(rows, device=place)), "vector": vectors}
    cluster.publish("t", table, replicas=replicas)


def key_of(number: np.ndarray | tt.Tensor) -> np.ndarray | tt.Tensor:
    return number * 2_654_435_761 % 2**40


class Writer:
    def __init__(self, cluster: tt.Cluster) -> None:
        self._cluster = cluster
        self.rows = cluster.published()["t"].shapes["id"][0]
        self._vectors = rng.uniform(-1, 1, (BATCH, WIDTH)).astype(np.float16)

    def upsert(self) -> float:
        """Returns its seconds."""
        known = rng.choice(self.rows, BATCH - NEW, replace=False)
        keys = key_of(np.concatenate([known, self.rows + np.arange(NEW)]))
        start = time.perf_counter()
        self._cluster.upsert("t", {"id": keys, "vector": self._vectors}, key="id")
        self.rows += NEW
        return time.perf_counter() - start


def changes(workers: list[Worker], rows: int, most: int) -> None:
    """Upserts until the log has been folded, so that the means include a whole rewrite."""
    first = workers[0]

    def written() -> int:
        return int(first.process.io_counters().write_chars)

    with connect([each.address for each in workers]) as cluster:
        publish(cluster, rows, len(workers), is_searched=False)
        writer, base = Writer(cluster), set(first.folder.glob("*.data"))
        indexing = writer.upsert()
        seconds, sizes, extras = [], [], []
        while len(seconds) < most and set(first.folder.glob("*.data")) == base:
            before = written()
            seconds.append(writer.upsert())
            sizes.append((written() - before) / (BATCH * ROW_BYTES))
            extras.append(cluster.devices[0].memory().allocated / (writer.rows * ROW_BYTES) - 1)
        assert len(cluster.get("t")["id"]) == writer.rows
        cluster.unpublish("t")
    print(
        f"{rows:,} rows, {len(seconds)} upserts{'' if len(seconds) < most else ' and no fold'}: "
        f"median {1000 * statistics.median(seconds):.1f} ms, "
        f"mean {1000 * statistics.mean(seconds):.1f} ms, slowest {max(seconds):.2f} s, "
        f"the first {indexing:.2f} s; written for each replica, in times the rows: "
        f"median {statistics.median(sizes):.2f}, mean {statistics.mean(sizes):.2f}; "
        f"memory at most {max(extras):.1%} above the rows'",
        flush=True,
    )


def search(table: dict[str, tt.Tensor]) -> None:
    query = rng.uniform(-1, 1, WIDTH).astype(np.float32)
    assert tt.knn(query, table["vector"], K, ids=table["id"]).indices.numpy().min() >= 0


def searcher(addresses: list[str], windows: list[tuple[float, float]]) -> list[int]:
    """Gets the newest version ten times a second. Returns its searches in each window."""
    counts = [0] * len(windows)
    with connect(addresses) as cluster:
        while time.time() < windows[-1][1]:
            table, stale_at = cluster.get("t"), time.time() + 0.1
            while time.time() < stale_at:
                search(table)
                for at, (start, stop) in enumerate(windows):
                    counts[at] += start < time.time() <= stop
    return counts


def searches(workers: list[Worker], rows: int, seconds: float) -> None:
    addresses = [each.address for each in workers]
    with connect(addresses) as cluster, multiprocessing.get_context("spawn").Pool(CLIENTS) as pool:
        publish(cluster, rows, len(workers), is_searched=True)
        writer = Writer(cluster)
        writer.upsert()
        search(cluster.get("t"))
        pool.map(time.sleep, [0.5] * CLIENTS, 1)
        start = time.time() + 1
        windows = [(start + n * seconds, start + (n + 1) * seconds) for n in range(2)]
        running = pool.starmap_async(searcher, [(addresses, windows)] * CLIENTS, 1)
        time.sleep(windows[1][0] - time.time())
        upserts = 0
        while time.time() < windows[1][1]:
            upserts += bool(writer.upsert())
        alone, beside = np.sum(running.get(), 0) / seconds
    print(
        f"{rows:,} rows, {CLIENTS} clients: {alone:.0f} searches a second, and {beside:.0f} beside "
        f"a writer that makes {upserts / seconds:.1f} upserts a second",
        flush=True,
    )


def failover(workers: list[Worker]) -> None:
    """The pause is from the fault to the next answer."""
    victim = workers[0].process
    for name, fault in [("freeze", victim.suspend), ("kill", victim.kill)]:
        victim.resume()
        with connect([each.address for each in workers], TIMEOUT) as cluster:
            search(table := cluster.get("t"))
            fault()
            while victim.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                time.sleep(0.001)  # It may still answer until the signal has arrived.
            start = time.perf_counter()
            try:
                search(table)
            except tt.WorkerLostError:
                search(table)
            pause = time.perf_counter() - start
            search(table)
            after = time.perf_counter() - start - pause
        print(f"{name}, timeout={TIMEOUT:g}: pause {pause:.2f} s, next {1000 * after:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--backend", choices=["numpy", "cupy"], default="cupy")
    add("--rows", type=int, nargs="*", default=[10**6, 10**7], help="of the tables that change")
    add("--replicas", type=int, choices=[1, 2], default=2, help="of the tables that change")
    add("--most", type=int, default=10_000, help="upserts, if the log is not folded before")
    add("--searched", type=int, default=10**6, help="rows, or 0 for no searches")
    add("--seconds", type=float, default=5, help="of searching, with and without a writer")
    args = parser.parse_args()
    with worker(args.backend) as first, worker(args.backend) as second:
        for rows in args.rows:
            changes([first, second][: args.replicas], rows, args.most)
        if args.searched:
            searches([first, second], args.searched, args.seconds)
            failover([first, second])


if __name__ == "__main__":
    main()
