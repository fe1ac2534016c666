"""What the wire costs: teletensor beside a bare pyzmq loop, torch.distributed.rpc and Dask.

Each contender's client has a process of its own, and they take turns, round after round. A figure
is the median over the rounds, and a ratio the median of each round's. Every result is checked.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import multiprocessing
import operator
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import slow_link
from wire_contenders import SMALL, Bare, DaskActor, Teletensor, TorchRpc

import teletensor as tt

MIB = 1 << 20
WINDOW = 32 * MIB
OPS = 10_000
RIVAL_OPS = 2_000  # Enough for their rate, which more would only lower.

SMALL_OPS = {
    "x + x": lambda x: x + x,
    "x * 2.5": lambda x: x * 2.5,
    "x > 0": lambda x: x > 0,
    "x.sum()": lambda x: x.sum(),
}

COLD_STARTS = {
    "teletensor": """
import teletensor as tt
with tt.local(2, backend="numpy") as cluster:
    print(tt.ones(4, device=cluster.sharded()).sum().item(), flush=True)
""",
    "dask": """
from distributed import Client
with Client(
    n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
    worker_dashboard_address="127.0.0.1:0",
    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
) as client:
    print(client.submit(sum, [1.0] * 4).result(), flush=True)
""",
}


# These run in a contender's process. The timed ones return seconds.

contender = None


def _start(kind, *args):
    global contender
    contender = kind(*args)


def _close():
    contender.close()


def _timed(job, *args):
    start = time.perf_counter()
    result = job(*args)
    return time.perf_counter() - start, result


def time_var(calls=300):
    seconds, results = zip(*[_timed(contender.var) for _ in range(calls)], strict=True)
    np.testing.assert_allclose(results, SMALL.var(), rtol=2e-3)  # Either correction will do.
    return statistics.median(seconds)


def time_each_op(job, count=None):
    count = count or (RIVAL_OPS if isinstance(contender, TorchRpc | DaskActor) else OPS)
    seconds, result = _timed(getattr(contender, job), count)
    assert result == count, result
    return seconds / count


def time_each_op_among(live):
    others = [tt.zeros(1) for _ in range(live)]
    contender.cluster.synchronize()
    seconds = time_each_op("chain", 10 * OPS)
    others.clear()
    contender.cluster.synchronize()
    return seconds


@functools.cache
def _bulk(nbytes):
    return np.arange(nbytes // 4, dtype=np.uint32).view(np.float32)


def time_upload(nbytes):
    contender.drop()
    seconds, last = _timed(contender.upload, _bulk(nbytes))
    assert last == _bulk(nbytes)[-1]
    return seconds


def time_download(nbytes):
    seconds, data = _timed(contender.download)
    for start in range(0, data.size, MIB):
        assert np.array_equal(data[start : start + MIB], _bulk(nbytes)[start : start + MIB])
    return seconds


def time_small_op(name, is_read):
    """In a stream of them, or each with a read of its result."""
    x, op, count = contender.small, SMALL_OPS[name], 300 if is_read else 3000
    start = time.perf_counter()
    for _ in range(count):
        result = op(x).numpy() if is_read else op(x)
    result = np.asarray(result)
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(result, op(SMALL), rtol=1e-4)
    return seconds / count


def _ends():
    """teletensor's master and worker."""
    master = psutil.Process()
    return master, next(c for c in master.children() if "teletensor_worker" in c.cmdline())


def extra_memory(nbytes, worker_holds_it):
    """A bound on how far each end grows in its first upload and download, beyond the tensor.

    The tensor's pages are excused only once they must have been filled: a window after they left.
    """
    _bulk(nbytes)
    ends = _ends()
    before, extra = np.array([end.memory_info().rss for end in ends]), np.zeros(2)
    with ThreadPoolExecutor(1) as other_thread:
        running = other_thread.submit(lambda: (time_upload(nbytes), time_download(nbytes)))
        while not running.done():
            now = np.array([end.memory_info().rss for end in ends])
            _, sent, received = contender.cluster.stats()
            filled = np.clip([received - WINDOW, (sent - WINDOW) * worker_holds_it], 0, nbytes)
            extra = np.maximum(extra, now - before - filled)
            time.sleep(0.002)
        running.result()
    return extra


def idle_shares(seconds):
    time_var()
    ends = _ends()
    before = np.array([sum(end.cpu_times()[:2]) for end in ends])
    time.sleep(seconds)
    return (np.array([sum(end.cpu_times()[:2]) for end in ends]) - before) / seconds


class Seat:
    """A contender in its own process."""

    def __init__(self, kind, *args):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.submit = self._pool.submit
        self._started = self.submit(_start, kind, *args)

    def __call__(self, job, *args):
        self._started.result()
        return self.submit(job, *args).result()

    def close(self):
        with self._pool:
            self(_close)


class Bench:
    def __init__(self, backend, rounds, nbytes, touch_first):
        self.backend, self.rounds, self.nbytes = backend, rounds, nbytes
        self.touch_first = touch_first
        self.figures, self.misses = {}, 0

    @contextlib.contextmanager
    def seats(self, **recipes):
        with contextlib.ExitStack() as stack:
            yield {
                name: stack.enter_context(contextlib.closing(Seat(kind, self.backend, *args)))
                for name, (kind, *args) in recipes.items()
            }

    def race(self, entrants, rounds=None):
        """Runs each in turn, once to warm up and then for each round. Returns their times."""
        times = [[run() for run in entrants.values()] for _ in range((rounds or self.rounds) + 1)]
        return dict(zip(entrants, zip(*times[1:], strict=True), strict=True))

    def report(self, title, value, unit="", least=None, most=None):
        self.figures[title] = value
        verdict = ""
        if least or most:
            met = value >= least if least else value <= most
            self.misses += not met
            target = f"at least {least}" if least else f"at most {most}"
            verdict = f"{'met' if met else 'MISSED'}: {target}"
        print(f"{title:<64}{value:>14,.3f} {unit:<8}{verdict}", flush=True)

    def compare(self, title, times, show, unit, **least_speed):
        """Reports each contender, and teletensor's speed as a multiple of the others'."""
        for name, seconds in times.items():
            self.report(f"{title}: {name}", show(statistics.median(seconds)), unit)
        for name in list(times)[1:]:
            ratio = _ratio(times[name], times["teletensor"])
            self.report(f"{title}: speed over {name}", ratio, "x", least_speed.get(name))

    def small(self):
        recipes = {"teletensor": (Teletensor, "curve"), "bare": (Bare, "curve")}
        if importlib.util.find_spec("torch"):
            recipes["rpc"] = (TorchRpc,)
        if importlib.util.find_spec("distributed"):
            recipes["dask"] = (DaskActor,)
        with self.seats(**recipes) as seats:
            times = self.race(_each(seats, time_var), 3 * self.rounds)
            self.compare("var", times, lambda s: s * 1e6, "us", bare=round(1 / 1.75, 3), rpc=1.5)
            times = self.race(_each(seats, time_each_op, "in_place"))
            self.compare("x.add_(1)", times, lambda s: 1 / s, "ops/s", bare=0.25, rpc=10)
            times = self.race(_each(seats, time_each_op, "chain"))
            self.compare("x = x + 1", times, lambda s: 1 / s, "ops/s", rpc=7)

    def calls(self):
        with self.seats(local=(Teletensor, "local")) as seats:
            for title, is_read, most in [("in a stream", False, 20), ("and its read", True, 80)]:
                run = functools.partial(functools.partial, seats["local"], time_small_op)
                times = self.race({name: run(name, is_read) for name in SMALL_OPS})
                for name, seconds in times.items():
                    micros, on_gpu = statistics.median(seconds) * 1e6, self.backend == "cupy"
                    self.report(f"local, {name} {title}", micros, "us", most=on_gpu and most)

    def bulk(self):
        for how, bare, least in [
            ("plain", "plain", 0.8),
            ("curve", "curve", 0.8),
            ("local", "plain", 1.5),
        ]:
            with self.seats(teletensor=(Teletensor, how), bare=(Bare, bare)) as seats:
                self._memory(how, seats["teletensor"])
                for way, job in [("up", time_upload), ("down", time_download)]:
                    transfer = functools.partial(self._transfer, job)
                    times = self.race(
                        {name: functools.partial(transfer, seat) for name, seat in seats.items()}
                    )
                    rate = functools.partial(operator.truediv, self.nbytes / MIB)
                    self.compare(f"{way}, {how}", times, rate, "MiB/s", bare=least)

    def _transfer(self, job, seat):
        if self.touch_first:
            np.ones(2 * self.nbytes, np.uint8)
        return seat(job, self.nbytes)

    def _memory(self, how, seat):
        extras = seat(extra_memory, self.nbytes, self.backend == "numpy")
        for end, nbytes in zip(("master", "worker"), extras, strict=True):
            self.report(f"extra memory, {how}: {end}", nbytes / MIB, "MiB", most=128)

    def slow(self):
        nbytes = min(self.nbytes, 128 * MIB)
        with self.seats(far=(Teletensor, "curve", slow_link.detour)) as seats:
            (times,) = self.race(_each(seats, time_each_op, "in_place", 1000)).values()
            trips = statistics.median(times) * 1000 / slow_link.ROUND_TRIP
            self.report("slow link: 1,000 ops and a read", trips, "trips", most=3)
            for way, job in [("up", time_upload), ("down", time_download)]:
                seconds = statistics.median(seats["far"](job, nbytes) for _ in range(3))
                share = nbytes / seconds / slow_link.BYTES_PER_SECOND
                self.report(f"slow link: share filled, {way}", 100 * share, "%", least=80)

    def flat(self):
        with self.seats(only=(Teletensor, "curve")) as seats:
            run = functools.partial(functools.partial, seats["only"])
            entrants = {
                "10,000 ops": run(time_each_op, "chain", OPS),
                "1,000,000 ops": run(time_each_op, "chain", 100 * OPS),
                "100,000 ops among 100,000 tensors": run(time_each_op_among, 10 * OPS),
            }
            # The long run is its own average. The short one is repeated on both sides of it.
            short, *others = entrants
            base = [entrants[short]() for _ in range(5)]
            times = {name: entrants[name]() for name in others}
            base = statistics.median(base + [entrants[short]() for _ in range(5)])
            self.report(f"x = x + 1, {short}", base * 1e6, "us/op")
            for name, seconds in times.items():
                self.report(f"x = x + 1, {name}: cost over that", seconds / base, "x", most=1.25)

    def cold(self):
        names = [*COLD_STARTS][: 2 if importlib.util.find_spec("distributed") else 1]
        times = self.race({name: functools.partial(_time_cold_start, name) for name in names})
        self.compare("cold start", times, float, "s", dask=2)

    def idle(self, seconds=10):
        with self.seats(tcp=(Teletensor, "curve"), local=(Teletensor, "local")) as seats:
            resting = {how: seat.submit(idle_shares, seconds) for how, seat in seats.items()}
            for how, shares in resting.items():
                for end, share in zip(("master", "worker"), shares.result(), strict=True):
                    self.report(f"idle, {how}: {end}", 100 * share, "% core", most=1)


def _each(seats, job, *args):
    return {name: functools.partial(seat, job, *args) for name, seat in seats.items()}


def _ratio(above, below):
    return statistics.median(map(operator.truediv, above, below))


def _time_cold_start(name):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", COLD_STARTS[name]], stdout=subprocess.PIPE) as run:
        assert float(run.stdout.readline()) == 4
        return time.perf_counter() - start


def main():
    parts = ["small", "calls", "bulk", "slow", "flat", "cold", "idle"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--backend", choices=["numpy", "cupy"], default="numpy")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mib", type=int, default=1024, help="the size of a bulk transfer")
    parser.add_argument(
        "--touch-first",
        action="store_true",
        help="touch free memory before each transfer, in a VM whose host takes it back",
    )
    parser.add_argument("--json", help="also write the figures to this file")
    args = parser.parse_args()
    bench = Bench(args.backend, args.rounds, args.mib * MIB, args.touch_first)
    for part in args.parts:
        getattr(bench, part)()
    if args.json:
        with open(args.json, "w") as file:
            json.dump(bench.figures, file, indent=1)
    if bench.misses:
        sys.exit(f"{bench.misses} target(s) missed")


if __name__ == "__main__":
    main()
