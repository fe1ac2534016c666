"""Shows that the time and the memory for compiling grow in step with the number of ops.

    python benchmarks/compiling.py                  # on the GPU, if there is one
    python benchmarks/compiling.py --ops 100 1000

Each row has a new worker and an empty kernel cache, and compiles a short function of its kind
first, so that starting the libraries is left out. Memory is the rise in resident size: the peak
for the worker, and what it keeps for this process.
"""

import argparse
import gc
import os
import tempfile
import threading
import time

import numpy as np
import psutil

import teletensor as tt

CALLS = 5


def chain(x, w, ops):
    """Elementwise ops alone, which can all be fused."""
    for n in range(ops // 4):
        x = (x * 0.5 + n % 7).sin() - w[0]
    return x


def layers(x, w, ops):
    """Products, with reductions between them."""
    for _ in range(ops // 5):
        x = (x - x.mean(1, keepdim=True)).matmul(w).tanh() * 0.5
    return x


def writes(x, w, ops):
    """Writes through overlapping views."""
    x = x.clone()
    for _ in range(ops // 4):
        x[:, 1:-1] = (x[:, :-2] + x[:, 2:] + w[0, 2:]) * 0.25
    return x


def peak_rise(process, work):
    before = peak = process.memory_info().rss
    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        thread.join(0.01)
        peak = max(peak, process.memory_info().rss)
    return peak - before


def measure(function, ops, backend):
    """Seconds for the first call and for a later one, bytes of memory on each end, bytes sent."""
    with tt.local(1, backend=backend) as cluster:
        master = psutil.Process()
        worker = max(master.children(), key=psutil.Process.create_time)
        x, w = tt.randn(8, 64), tt.randn(64, 64) / 8
        compiled, seconds = tt.compile(function), []

        def timed(calls):
            start = time.perf_counter()
            for _ in range(calls):
                compiled(x, w, ops)
            cluster.synchronize()
            seconds.append((time.perf_counter() - start) / calls)

        compiled(x, w, 8).numpy()
        gc.collect()
        before = master.memory_info().rss
        on_worker = peak_rise(worker, lambda: timed(1))
        on_master = master.memory_info().rss - before
        timed(2)
        sent = cluster.stats().bytes_sent
        timed(CALLS)
        sent = (cluster.stats().bytes_sent - sent) // CALLS
        np.testing.assert_allclose(compiled(x, w, ops), function(x, w, ops), atol=1e-3)
        return seconds[0], seconds[-1], on_master, on_worker, sent


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ops", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    titles = ("ops", "first call, s", "later, ms", "master, MiB", "worker, MiB", "sent, B")
    print(" " * 8 + "".join(f"{title:>15}" for title in titles))
    for function in (chain, layers, writes):
        for ops in options.ops:
            with tempfile.TemporaryDirectory() as cache:
                os.environ["XDG_CACHE_HOME"] = cache
                first, later, master, worker, sent = measure(function, ops, options.backend)
            print(
                f"{function.__name__:8}{ops:15,}{first:15.2f}{later * 1e3:15.2f}"
                f"{master / 2**20:15.1f}{worker / 2**20:15.1f}{sent:15}",
                flush=True,
            )


if __name__ == "__main__":
    main()
