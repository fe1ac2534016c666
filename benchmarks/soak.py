"""Clients share several workers while links drop or are cut, and clients are killed at random.

They compute, move tensors between workers, and publish. Each link joins one pair of machines: a
client and a worker, or two workers. The run fails on a wrong result, on a hang, on an error that no
long cut explains, on bytes or files that a worker still holds at the end, or if a worker's resident
memory is higher in the last quarter of the run than in the second. Before the clock starts, the
same work fills the workers' caches, whose growth up to their bound would look like a leak.
"""

import argparse
import ctypes
import json
import multiprocessing
import operator
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import soak_client
from soak_client import LEASE, TIMEOUT

import teletensor as tt

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.proxy import Proxy
from tests.support.workers import TOKEN, Workers

CLIENTS, WORKERS = 6, 3
MiB = 2**20
RSS_NOISE = 8 * MiB  # What is in flight, and what malloc has yet to hand back, varies this much.
HUNG_SECONDS = 60
WARM_UP_ROUNDS = 1500  # Each has a new shape, and it takes this many to fill the large caches.
FAULTS = {"drop": 30, "drop in traffic": 50, "outage": 12, "long cut": 1.5, "kill": 5}

# Forking from a server is quick, and safe beside the proxies' threads.
processes = multiprocessing.get_context("forkserver")


class Link(Proxy):
    """From one machine to one worker."""

    calm_at = 0.0  # Until then it is left alone, or short faults would add up to a long one.

    def cut(self, seconds, rng):
        rng.choice([self.black_hole, self.refuse])()
        self.calm_at = time.monotonic() + seconds + TIMEOUT
        timer = threading.Timer(seconds, self.restore)
        timer.daemon = True
        timer.start()


class Machine:
    """A worker, and its link to each of the others."""

    def __init__(self, number, workers, backend):
        name = f"tcp://worker{number}:7711"
        self.links = {other: Link() for other in range(WORKERS) if other != number}
        routes = {f"tcp://worker{other}:7711": link.address for other, link in self.links.items()}
        launcher = [Path(__file__).with_name("soak_worker.py"), json.dumps(routes)]
        self.worker = workers.start("--advertise", name, backend=backend, launcher=launcher)
        self.process = psutil.Process(self.worker.process.pid)

    def wire(self, machines):
        for other, link in self.links.items():
            link.target = machines[other].worker.address


class Seat:
    """A place for one client process after another."""

    def __init__(self, number, machines, pause, rng, excused_until):
        self.links = [Link(machine.worker.address) for machine in machines]
        self.checked, self.losses = (processes.RawValue(ctypes.c_int64) for _ in range(2))
        self._name, self._rng = f"table {number}", rng
        self._rest = pause, self.checked, self.losses, excused_until
        self.start()

    def start(self):
        arguments = [link.address for link in self.links], TOKEN, self._name
        arguments += self._rng.getrandbits(63), *self._rest
        self.process = processes.Process(target=soak_client.work, args=arguments, daemon=True)
        self._checked_before = self.checked.value
        self._last_seen = self.checked.value, time.monotonic()
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    @property
    def is_working(self):
        return self.checked.value > self._checked_before

    def trouble(self):
        if self.checked.value != self._last_seen[0]:
            self._last_seen = self.checked.value, time.monotonic()
        if not self.process.is_alive():
            return "a client failed"
        return "a client hung" if time.monotonic() > self._last_seen[1] + HUNG_SECONDS else None


class Soak:
    def __init__(self, machines, observer, options):
        self._machines, self._observer, self._minutes = machines, observer, options.minutes
        self._rng = random.Random(options.seed)
        for device in observer.devices:  # pyzmq opens a few files for its first large frame.
            tt.zeros(MiB, device=device).numpy()
        self._files_before = sum(machine.process.num_fds() for machine in machines)
        addresses = [machine.worker.address for machine in machines]
        soak_client.warm_up(addresses, TOKEN, WARM_UP_ROUNDS)
        self._excused_until = processes.RawValue(ctypes.c_double)
        self._seats = [
            Seat(number, machines, options.pause, self._rng, self._excused_until)
            for number in range(CLIENTS)
        ]
        self._between_workers = [link for machine in machines for link in machine.links.values()]
        self._faults = Counter()
        self._samples = []  # Each has every worker's resident memory.

    def run(self):
        """Returns what went wrong."""
        started = time.monotonic()
        print("minute  checked  losses  faults  each worker's median RSS (MiB)")
        for tenth in range(1, 11):
            first, until = len(self._samples), started + tenth * 6 * self._minutes
            while len(self._samples) == first or time.monotonic() < until:
                time.sleep(self._rng.uniform(0, 0.6))
                if troubles := [trouble for seat in self._seats if (trouble := seat.trouble())]:
                    return troubles
                self._strike()
                self._samples.append([each.process.memory_info().rss for each in self._machines])
            checked = sum(seat.checked.value for seat in self._seats)
            losses = sum(seat.losses.value for seat in self._seats)
            print(
                f"{tenth * self._minutes / 10:6.1f} {checked:8} {losses:7}",
                f"{self._faults.total():7}",
                *(f"{rss / MiB:6.1f}" for rss in median_rss(self._samples[first:])),
                flush=True,
            )
        return self._look_for_leaks()

    def _strike(self):
        rng, now = self._rng, time.monotonic()
        (fault,) = rng.choices(list(FAULTS), list(FAULTS.values()))
        seat, is_between_workers = rng.choice(self._seats), rng.random() < 0.4
        link = rng.choice(self._between_workers if is_between_workers else seat.links)
        if not seat.is_working or any(now < each.calm_at for each in (link, *seat.links)):
            return
        if fault == "kill":
            seat.kill()
            seat.start()
        elif fault == "drop":
            link.drop()
        elif fault == "drop in traffic":
            link.after(int(2 ** rng.uniform(0, 21)), link.drop)
        elif fault == "outage":
            link.cut(rng.uniform(0, TIMEOUT / 2), rng)
        else:
            seconds = TIMEOUT + rng.uniform(2, 4)
            self._excused_until.value = max(self._excused_until.value, now + seconds + 2)
            link.cut(seconds, rng)
        self._faults[fault + " between workers" * (is_between_workers and fault != "kill")] += 1

    def _look_for_leaks(self):
        for seat in self._seats:
            seat.kill()
            for link in seat.links:
                link.close()
        time.sleep(LEASE + 2)
        for name in self._observer.published():
            self._observer.unpublish(name)
        for link in self._between_workers:
            link.close()
        time.sleep(1)
        quarter = len(self._samples) // 4
        early, late = (self._samples[quarter : 2 * quarter], self._samples[-quarter:])
        growth = max(map(operator.sub, median_rss(late), median_rss(early)))
        left = sum(device.memory().allocated for device in self._observer.devices)
        files = sum(machine.process.num_fds() for machine in self._machines) - self._files_before
        print(f"faults: {dict(sorted(self._faults.items()))}")
        print(f"median RSS from the second quarter to the last, at most: {growth / MiB:+.1f} MiB")
        print(f"after the last lease: {left} bytes allocated, {files} more open files")
        checks = {"RSS grew": growth > RSS_NOISE, "tensors leaked": left, "files leaked": files > 0}
        return [trouble for trouble, found in checks.items() if found]


def median_rss(samples):
    return list(map(statistics.median, zip(*samples, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--pause", type=float, default=0.5, help="mean seconds between rounds")
    parser.add_argument("--backend", choices=["numpy", "cupy"], default="numpy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Workers(Path(folder)) as workers:
        machines = [Machine(number, workers, options.backend) for number in range(WORKERS)]
        for machine in machines:
            machine.wire(machines)
        with tt.connect(*(each.worker.address for each in machines), token=TOKEN) as observer:
            troubles = Soak(machines, observer, options).run()
    sys.exit(f"failed: {', '.join(troubles)}" if troubles else 0)


if __name__ == "__main__":
    main()
