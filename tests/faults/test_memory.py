"""Running out of memory says how much was wanted, used and allowed, and harms nothing else."""

import platform

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.faults.rig import MiB, connect, start_rigged
from tests.support.workers import eventually


def short_of(wanted, owner, used, allowed):
    figures = f"wanted {wanted}, and {owner} uses {used} of the {allowed} allowed"
    return pytest.raises(tt.OutOfMemoryError, match=figures)


def test_the_limits_of_a_client_and_of_the_worker(workers):
    worker = workers.start("--memory-limit", 1500, "--client-memory-limit", 1000)
    with connect(worker) as first, connect(worker) as second:
        x = tt.ones(600, dtype=tt.uint8, device=first.devices[0])
        first.synchronize()  # Different clients' calls have no order.
        y = tt.ones(500, dtype=tt.uint8, device=second.devices[0])
        with short_of("500 bytes", "the worker", 1100, 1500):
            y.clone().numpy()
        del y
        second.synchronize()
        for wanted, call in [
            (600, lambda: (x + 1).numpy()),
            (500, lambda: x.resize_(1100)),
            (401, lambda: tt.tensor(np.ones(401, np.uint8), device=x.device).numpy()),
            (800, lambda: x[:100].nonzero()),
        ]:
            with short_of(f"{wanted} bytes", "this client", 600, 1000):
                call()
        first.synchronize()
        assert (x.tolist(), x.device.memory().allocated) == ([1] * 600, 600)
        assert tt.ones(700, dtype=tt.uint8, device=second.devices[0]).numpy().sum() == 700


def test_a_device_that_is_full_before_the_limit_is_reached(workers, gate, backend):
    worker = start_rigged(workers, gate, "--memory-limit", 2**60, backend=backend)
    with connect(worker, timeout=10) as cluster:
        x = tt.ones(3)
        with short_of(f"{2**52} bytes", "the worker", 12, f"{2**60}") as caught:
            tt.zeros(2**50).sum().item()
        assert f"{x.device.hardware} is full" in str(caught.value)
        del caught
        with short_of(f"{2**50} bytes of scratch memory", "the worker", r"\d+", 2**60):
            (x**50).numpy()
        assert (x + 1).tolist() == [2, 2, 2]
        cluster.synchronize()


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs prlimit")
def test_a_real_op_that_is_short_of_scratch_memory(workers):
    worker = workers.start()
    with connect(worker):
        x = tt.ones(1, dtype=tt.bfloat16)
        wide = x.expand(256 * MiB)  # Widened to float32 before it is multiplied.
        x.numpy()
        process = psutil.Process(worker.process.pid)
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 512 * MiB,) * 2)
        with short_of(f"{1024 * MiB} bytes of scratch memory", "the worker", 2, r"\d+"):
            (wide @ wide).item()
        assert (x + 1).item() == 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_an_idle_worker_gives_back_the_holes_between_its_tensors(workers):
    worker = workers.start()
    process = psutil.Process(worker.process.pid)
    with connect(worker) as cluster:
        tensors = [tt.ones(MiB, dtype=tt.uint8) for _ in range(128)]
        cluster.synchronize()
        full = process.memory_info().rss
        del tensors[::2]
        cluster.synchronize()
        eventually(lambda: process.memory_info().rss < full - 48 * MiB)
        assert all(x.all() for x in tensors)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_an_idle_worker_gives_back_the_end_of_its_heap(workers):
    worker = workers.start()
    process = psutil.Process(worker.process.pid)
    with connect(worker) as cluster:
        x = tt.ones(24 * MiB, dtype=tt.uint8)
        cluster.synchronize()
        full = process.memory_info().rss
        del x
        cluster.synchronize()
        eventually(lambda: process.memory_info().rss < full - 16 * MiB)
