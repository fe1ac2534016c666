"""Workers that are killed, frozen, cut off or restarted, and that may come back."""

import math
import os
import re
import signal
import threading

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor._cluster import local
from tests.faults.rig import BOUND, TIMEOUT, MiB, connect, raises_within, start_rigged
from tests.support.proxy import Proxy
from tests.support.workers import eventually, freeze, pid_of

OVER_THE_WINDOW = np.broadcast_to(np.int8(7), 48 * MiB)


def lost_within(seconds, device, why=""):
    return raises_within(seconds, tt.WorkerLostError, f"{re.escape(device.address)} .*{why}")


def test_a_worker_killed_during_an_op(workers, worker, gate, threads):
    doomed = start_rigged(workers, gate)
    with connect(doomed, worker) as cluster:
        first, second = cluster.devices
        x, y = tt.ones(3, device=first), tt.ones(3, device=second)
        waiting = threads.submit((-x).numpy)
        with open(gate, "w"), lost_within(BOUND, first):
            doomed.kill()
            waiting.result()
        assert (y + 1).tolist() == [2, 2, 2]


@pytest.mark.parametrize("call", ["resize", "upload"])
@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_out_of_reach_and_back_with_nothing_lost(worker, proxy, rigged, fault, call):
    near, start, end = {
        "frozen": (worker, worker.freeze, worker.thaw),
        "cut off": (proxy, proxy.black_hole, proxy.restore),
    }[fault]
    with connect(near, rigged) as cluster:
        first, second = cluster.devices
        x = tt.zeros(OVER_THE_WINDOW.shape, dtype=tt.int8, device=first)
        y = tt.ones(3, device=second)
        x[:2].add_(1).numpy()
        start()
        x[:2].add_(2)
        with lost_within(BOUND, first, "has not answered for 1 s$"):
            x.resize_(2 * x.numel()) if call == "resize" else x.copy_(OVER_THE_WINDOW)
        assert (y + 1).tolist() == [2, 2, 2]
        end()
        x[:2].add_(4)
        assert (x.shape, x[:3].tolist(), x[-1].item()) == (OVER_THE_WINDOW.shape, [7, 7, 0], 0)
        cluster.synchronize()


def test_cut_off_behind_so_much_data_that_no_heartbeat_gets_out(proxy, threads):
    with connect(proxy) as cluster:
        cut = threading.Event()
        proxy.bytes_per_second = 4 * MiB
        proxy.after(4 * MiB, lambda: (proxy.black_hole(), cut.set()))
        waiting = threads.submit(tt.tensor, OVER_THE_WINDOW)
        assert cut.wait(60)
        with lost_within(BOUND, cluster.devices[0], "has not answered"):
            waiting.result(2 * BOUND)
        proxy.bytes_per_second = math.inf
        proxy.restore()
        cluster.synchronize()


def test_a_tunnel_that_restarts(proxy):
    with connect(proxy) as cluster:
        x = tt.zeros(2)
        proxy.refuse()
        x += 1
        with lost_within(BOUND, cluster.devices[0]):
            x.nonzero()
        proxy.restore()
        assert x.add_(1).tolist() == [2, 2]
        cluster.synchronize()


def test_a_local_worker_that_exits():
    with tt.local(2, backend="numpy") as cluster:
        first, second = cluster.devices
        x, y = tt.ones(3, device=first), tt.ones(3, device=second)
        os.kill(pid_of(first), signal.SIGKILL)
        for call in (x.numpy, x.sum, lambda: tt.ones(1, device=first), cluster.synchronize):
            with lost_within(2, first, "killed by signal 9"):
                call()
        assert (y + 1).tolist() == [2, 2, 2]
    assert not os.path.exists(os.path.dirname(first.address.removeprefix("ipc://")))


def test_a_local_worker_that_freezes_and_is_closed_so(monkeypatch):
    monkeypatch.setattr(local, "_TIMEOUT", TIMEOUT)
    monkeypatch.setattr(local, "_STOP_SECONDS", 0.1)
    with tt.local(1, backend="numpy") as cluster:
        pid = pid_of(cluster.devices[0])
        freeze(pid)
        with lost_within(BOUND, cluster.devices[0], "has not answered"):
            tt.tensor(OVER_THE_WINDOW)
    assert not psutil.pid_exists(pid)


def test_a_restarted_worker(workers):
    old = workers.start()
    with connect(old) as cluster:
        (device,) = cluster.devices
        x = tt.ones(3)
        x.numpy()
        old.kill()
        workers.start(bind=old.address)
        with lost_within(BOUND, device, "the worker was restarted"):
            x.numpy()
        fresh = tt.full((3,), 2.0, device=device)
        for use in (x.numpy, x.sum, x.zero_, lambda: fresh + x, lambda: x + fresh):
            with lost_within(BOUND, device, "the worker was restarted"):
                use()
        assert fresh.tolist() == [2, 2, 2]
        cluster.synchronize()  # The loss has been told already.


def test_a_lease_that_ran_out(proxy, allocated):
    with connect(proxy, lease=0.1) as cluster:
        (device,) = cluster.devices
        x = tt.ones(3)
        x.numpy()
        proxy.refuse()
        eventually(lambda: allocated() == 0)
        proxy.restore()
        assert tt.arange(3, device=device).tolist() == [0, 1, 2]
        with lost_within(BOUND, device, "the lease ran out"):
            cluster.synchronize()
        cluster.synchronize()
        with lost_within(BOUND, device, "the lease ran out"):
            x.numpy()


def test_synchronize_waits_for_lost_workers_together_and_they_hide_nothing(workers, proxy, rigged):
    with Proxy(rigged.address) as other, connect(proxy, other, workers.start(), lease=0) as cluster:
        tt.zeros(2**50, device=cluster.devices[2])
        proxy.refuse()
        other.refuse()
        for error in (tt.OutOfMemoryError, tt.WorkerLostError):
            with raises_within(BOUND, error, None) as caught:
                cluster.synchronize()
            told = "\n".join([str(caught.value), *caught.value.__notes__])
            assert [told.count(f"{each.address} has not") for each in (proxy, other)] == [1, 1]
