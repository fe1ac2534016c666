"""Eight clients share one worker while their connections drop and they are killed at random.

Every result is checked against NumPy. The run fails on a wrong result, on any error that a client
did not ask for, on bytes or files that the worker still holds at the end, or if the worker's
resident memory is higher in the last quarter of the run than in the second.
"""

import argparse
import ctypes
import multiprocessing
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import teletensor as tt

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.proxy import Proxy
from tests.support.workers import TOKEN, Worker, Workers

CLIENTS = 8
LEASE = 10.0
MiB = 2**20
RSS_NOISE = 8 * MiB  # What is in flight, and what malloc has yet to hand back, varies this much.

# Forking from a server is quick, and safe beside the proxies' threads.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["numpy", "teletensor"])


def work(address: str, seed: int, pause: float, checked: Any) -> None:
    """One client, until it is killed. `total` shows any command that is lost or run twice."""

    def check(got: tt.Tensor, expected: Any, rtol: float = 0) -> None:
        values = got.numpy()
        assert values.shape == np.shape(expected), (values.shape, np.shape(expected))
        assert np.allclose(values, expected, rtol, 0) if rtol else np.array_equal(values, expected)
        checked.value += 1

    rng = np.random.default_rng(seed)
    cluster = tt.connect(address, token=TOKEN, lease=LEASE)
    total, true_total = tt.zeros(64, dtype=tt.int64), np.zeros(64, np.int64)
    history, true_history = tt.zeros(0, dtype=tt.int64), []
    while True:
        rows = int(2 ** rng.uniform(3, 14))  # Up to 4 MiB, so some transfers take several chunks.
        data = rng.integers(-3, 4, (rows, 64)).astype(np.float32)
        x = tt.tensor(data)
        for row in rng.integers(rows, size=8).tolist():
            total.mul_(3).add_(x[row].long())  # It wraps round, and depends on the order.
            true_total = true_total * 3 + data[row].astype(np.int64)
        check(total, true_total)
        check(x * 2, data * 2)
        check((x[:512] > 2).nonzero(), np.argwhere(data[:512] > 2))
        check(x[:512].topk(5, dim=1).indices, np.argsort(-data[:512], kind="stable")[:, :5])
        check(x.var(dim=0), data.astype(np.float64).var(0, ddof=1), rtol=1e-6)
        true_history.append(rows)
        history.resize_(len(true_history))[-1] = rows
        check(history, true_history)
        if rng.random() < 0.1:
            x.index_select(0, tt.tensor([rows]))
            try:
                cluster.synchronize()
            except IndexError:
                checked.value += 1
            else:
                raise AssertionError("a failed op went unreported")
        time.sleep(rng.exponential(pause))


class Client:
    """A place for one client process after another, behind a proxy of its own."""

    def __init__(self, worker: Worker, pause: float, rng: random.Random) -> None:
        self.proxy = Proxy(worker.address)
        self.checked = processes.RawValue(ctypes.c_int64)
        self._pause, self._rng = pause, rng
        self.start()

    def start(self) -> None:
        arguments = self.proxy.address, self._rng.getrandbits(63), self._pause, self.checked
        self.process = processes.Process(target=work, args=arguments, daemon=True)
        self._checked_before = self.checked.value
        self._last_seen = self.checked.value, time.monotonic()
        self.process.start()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    @property
    def is_working(self) -> bool:
        return bool(self.checked.value > self._checked_before)

    def trouble(self) -> str | None:
        if self.checked.value != self._last_seen[0]:
            self._last_seen = self.checked.value, time.monotonic()
        if not self.process.is_alive():
            return "a client failed"
        return "a client hung" if time.monotonic() > self._last_seen[1] + 60 else None

    def strike(self) -> str:
        fault = self._rng.choices(["drop", "drop in traffic", "outage", "kill"], [3, 5, 1, 1])[0]
        if fault == "drop":
            self.proxy.drop()
        elif fault == "drop in traffic":
            self.proxy.after(int(2 ** self._rng.uniform(0, 21)), self.proxy.drop)
        elif fault == "outage":
            self._rng.choice([self.proxy.black_hole, self.proxy.refuse])()
            threading.Timer(self._rng.uniform(0, 2), self.proxy.restore).start()
        else:
            self.kill()
            self.proxy.restore()
            self.start()
        return fault


class Sample(NamedTuple):
    rss: int
    allocated: int


def median_rss(samples: list[Sample]) -> float:
    return statistics.median(sample.rss for sample in samples)


def soak(worker: Worker, device: tt.Device, options: argparse.Namespace) -> list[str]:
    """Returns what went wrong."""
    process, rng = psutil.Process(worker.process.pid), random.Random(options.seed)
    tt.zeros(MiB, device=device).numpy()  # pyzmq opens a few files for its first large frame.
    files_before = process.num_fds()
    clients = [Client(worker, options.pause, rng) for _ in range(CLIENTS)]
    faults: Counter[str] = Counter()
    samples: list[Sample] = []
    started = time.monotonic()
    print("minute  checked  drops  kills  median RSS  most RSS  most allocated (MiB)")
    for tenth in range(1, 11):
        first = len(samples)
        while len(samples) == first or time.monotonic() < started + tenth * 6 * options.minutes:
            time.sleep(rng.uniform(0, 0.6))
            if troubles := [trouble for client in clients if (trouble := client.trouble())]:
                return troubles
            if (victim := rng.choice(clients)).is_working:
                faults[victim.strike()] += 1
            samples.append(Sample(process.memory_info().rss, device.memory().allocated))
        most = Sample(*map(max, zip(*samples[first:], strict=True)))
        print(
            f"{tenth * options.minutes / 10:6.1f} {sum(c.checked.value for c in clients):8} "
            f"{sum(c.proxy.drops for c in clients):6} {faults['kill']:6} "
            f"{median_rss(samples[first:]) / MiB:11.1f} {most.rss / MiB:9.1f} "
            f"{most.allocated / MiB:15.1f}",
            flush=True,
        )
    for client in clients:
        client.kill()
        client.proxy.close()
    time.sleep(LEASE + 2)

    quarter = len(samples) // 4
    growth = median_rss(samples[-quarter:]) - median_rss(samples[quarter : 2 * quarter])
    left, files = device.memory().allocated, process.num_fds() - files_before
    print(f"faults: {dict(faults)}")
    print(f"median RSS from the second quarter to the last: {growth / MiB:+.1f} MiB")
    print(f"after the last lease: {left} bytes allocated, {files} more open files")
    checks = {"RSS grew": growth > RSS_NOISE, "tensors leaked": left, "files leaked": files > 0}
    return [trouble for trouble, found in checks.items() if found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--pause", type=float, default=0.5, help="mean seconds between rounds")
    parser.add_argument("--backend", choices=["numpy", "cupy"], default="numpy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Workers(Path(folder)) as workers:
        worker = workers.start(backend=options.backend)
        with worker.connect() as observer:
            troubles = soak(worker, observer.devices[0], options)
    sys.exit(f"failed: {', '.join(troubles)}" if troubles else 0)


if __name__ == "__main__":
    main()
