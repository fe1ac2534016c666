"""The faults of docs/failures.md that involve the network, caused by Docker."""

import socket
import time

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.compose.stack import Container, docker
from tests.support.workers import eventually

TIMEOUT = 2.0

HOLD_A_TENSOR = """
import time
import teletensor as tt
with tt.connect(lease=5) as cluster:
    x = tt.zeros(1_000_000, dtype=tt.uint8)
    cluster.synchronize()
    time.sleep(600)
"""


def connections_to(worker):
    found = psutil.Process().net_connections("tcp")
    return [each for each in found if each.status == "ESTABLISHED" and each.raddr.ip == worker.host]


def drop(worker):
    """Unplugs the worker and plugs it in again, with the TCP connection lost in between."""
    eventually(lambda: connections_to(worker))
    (connection,) = connections_to(worker)
    with socket.fromfd(connection.fd, connection.family, connection.type) as duplicate:
        worker.cut_off()
        duplicate.shutdown(socket.SHUT_RDWR)  # Or TCP itself would ride out so short a gap.
    worker.restore()
    return connection.laddr


@pytest.mark.parametrize("fault", [Container.kill, Container.freeze, Container.cut_off])
def test_a_lost_worker_is_named_in_time_and_the_other_is_unaffected(stack, fault):
    with stack.connect(timeout=TIMEOUT) as cluster:
        lost, kept = (tt.arange(4, device=device) for device in cluster.devices)
        cluster.synchronize()
        fault(stack.workers[0])
        started = time.monotonic()
        with pytest.raises(tt.WorkerLostError, match=stack.workers[0].address):
            lost.numpy()
        assert time.monotonic() - started < TIMEOUT + 2
        assert (kept * 2).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("fault", [Container.freeze, Container.cut_off])
def test_nothing_is_lost_if_the_worker_is_back_within_the_lease(stack, fault):
    with stack.connect(timeout=TIMEOUT) as cluster:
        x = tt.arange(4)
        cluster.synchronize()
        fault(stack.workers[0])
        x += 10
        with pytest.raises(tt.WorkerLostError):
            x.numpy()
        with pytest.raises(tt.WorkerLostError):
            x.resize_(1000)
        stack.workers[0].restore()
        assert x.tolist() == [10, 11, 12, 13]


def test_a_restarted_worker_has_lost_its_tensors_and_takes_new_ones(stack):
    with stack.connect() as cluster:
        old = tt.ones(3)
        cluster.synchronize()
        stack.workers[0].kill()
        stack.workers[0].restore()
        with pytest.raises(tt.WorkerLostError, match="restarted"):
            old.numpy()
        assert tt.ones(3, device=old.device).sum().item() == 3


def test_a_lease_that_ran_out_has_lost_its_tensors(stack):
    worker = stack.workers[0]
    with stack.connect(timeout=TIMEOUT, lease=0) as cluster:
        old = tt.ones(3)
        cluster.synchronize()
        worker.cut_off()
        ended = worker.log().count("lease ran out")
        # The lease starts when the worker's TCP gives up, which takes about a minute.
        eventually(lambda: worker.log().count("lease ran out") > ended, 120)
        worker.restore()
        with pytest.raises(tt.WorkerLostError, match="lease ran out"):
            old.numpy()
        assert tt.ones(3, device=old.device).sum().item() == 3


def test_ten_thousand_increments_across_twenty_drops(stack):
    with stack.connect(timeout=30):
        total = tt.zeros(100_000, dtype=tt.int32)
        dropped = set()
        for _ in range(20):
            for _ in range(250):
                total += 1
            dropped.add(drop(stack.workers[0]))
            for _ in range(250):
                total += 1
        np.testing.assert_array_equal(total.numpy(), 10_000)
        assert len(dropped) == 20


def test_a_killed_masters_memory_is_freed_when_its_lease_runs_out(stack):
    with stack.connect() as cluster:
        device = cluster.devices[0]
        eventually(lambda: device.memory().allocated == 0)
        master = stack.run_master(HOLD_A_TENSOR, "--detach").split()[-1]
        try:
            eventually(lambda: device.memory().allocated == 1_000_000, 60)
            started = time.monotonic()
        finally:
            docker("rm", "--force", master)
        eventually(lambda: device.memory().allocated == 0, 120)
        assert time.monotonic() - started >= 5
