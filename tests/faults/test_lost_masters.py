"""Masters that are killed, stopped or idle."""

import os
import signal
import time

import psutil
import pytest

import teletensor as tt
from tests.faults.rig import BOUND, connect, running
from tests.support.workers import eventually, freeze

HOLD = """
    import os, sys, teletensor as tt
    tt.connect(lease=float(sys.argv[1]))
    x = tt.ones(100)
    x.numpy()
    if "fork" in sys.argv and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print("holding")
    sys.stdin.read()
"""


@pytest.mark.parametrize("how", ["alone", "fork"])
def test_a_killed_masters_memory_is_freed_when_its_lease_runs_out(worker, allocated, how):
    with running(HOLD, worker, 1, how) as master:
        assert master.stdout.readline() == "holding\n"
        killed = time.monotonic()
        master.kill()
        eventually(lambda: allocated() == 0, seconds=1 + 2)
        assert time.monotonic() - killed >= 1


def test_max_lease_caps_the_lease(workers):
    worker = workers.start("--max-lease", 0.2)
    with connect(worker) as observer, running(HOLD, worker, 3600) as master:
        assert master.stdout.readline() == "holding\n"
        assert observer.devices[0].memory().allocated == 400
        master.kill()
        eventually(lambda: observer.devices[0].memory().allocated == 0, seconds=0.2 + 2)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_local_workers_outlive_their_starting_thread_but_not_a_killed_master():
    source = """
        import os, sys, threading, time, teletensor as tt
        thread = threading.Thread(target=tt.local, args=[3], kwargs={"backend": "numpy"})
        thread.start()
        thread.join()
        time.sleep(0.3)
        x = tt.ones(3000, 3000, dtype=tt.int32)
        print(x[0, 0].item(), x.device.address)
        x @ x  # Takes minutes, and must not hold up the exit.
        if os.fork():
            print("forked")
        sys.stdin.read()
    """
    with running(source) as master:
        one, address = master.stdout.readline().split()
        assert (one, master.stdout.readline()) == ("1", "forked\n")
        children = psutil.Process(master.pid).children()
        workers = [child for child in children if "teletensor_worker" in child.cmdline()]
        assert len(workers) == 3
        next(each for each in workers if address not in each.cmdline()).kill()  # Leaves its socket.
        master.kill()
        eventually(lambda: all(map(has_exited, workers)), seconds=2)
        assert not os.path.exists(os.path.dirname(address.removeprefix("ipc://")))


def test_an_idle_master_and_one_stopped_in_mid_download_lose_nothing(worker, proxy):
    source = """
        import sys, teletensor as tt
        tt.connect(timeout=1, lease=1)
        x = tt.ones(2**24)
        print(x[0].item())
        input()
        print(x.numpy().sum())
    """
    with connect(worker, lease=0), running(source, proxy) as master:
        idle = tt.ones(2)
        assert master.stdout.readline() == "1.0\n"
        proxy.after(2**21, lambda: freeze(master.pid))
        print(file=master.stdin)
        eventually(lambda: psutil.Process(master.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(BOUND)
        master.send_signal(signal.SIGCONT)
        assert float(master.stdout.readline()) == 2**24
        assert master.wait() == 0
        assert idle.tolist() == [1, 1]
