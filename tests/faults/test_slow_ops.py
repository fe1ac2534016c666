"""An op that runs longer than the timeout is no fault."""

import os
import signal
import time

import numpy as np

import teletensor as tt
from teletensor_protocol import auth
from teletensor_protocol.address import Address
from teletensor_worker import health
from tests.faults.rig import BOUND, TIMEOUT, MiB, connect, running
from tests.support.workers import TOKEN


def test_not_for_its_owner_another_client_a_newcomer_or_the_health_check(rigged, gate, threads):
    with connect(rigged) as ours, connect(rigged) as theirs:
        x, y = tt.ones(2, device=ours.devices[0]), tt.ones(2, device=theirs.devices[0])
        waiting = [threads.submit((-x).tolist)]
        with open(gate, "w"):
            waiting.append(threads.submit(y.tolist))
            waiting.append(threads.submit(upload_and_count, y.device))
            connect(rigged).close()
            assert health.is_serving(Address.parse(rigged.address), auth.derive_keys(TOKEN), BOUND)
            time.sleep(BOUND)
            assert not any(each.done() for each in waiting)
        assert [each.result() for each in waiting] == [[-1, -1], [1, 1], 48 * MiB]


def test_not_even_if_it_holds_the_workers_interpreter(rigged, gate, threads):
    with connect(rigged):
        waiting = [threads.submit((0 - tt.ones(2)).tolist)]
        with open(gate, "w"):
            waiting.append(threads.submit(upload_and_count, None))
            until, address = time.monotonic() + BOUND, Address.parse(rigged.address)
            assert health.is_serving(address, auth.derive_keys(TOKEN), BOUND)
            assert not health.is_serving(address, auth.derive_keys("another token"), TIMEOUT)
            time.sleep(max(until - time.monotonic(), 0))
            assert not any(each.done() for each in waiting)
        assert [each.result() for each in waiting] == [[-1, -1], 48 * MiB]


def upload_and_count(device):
    """More than the window, so that the upload itself waits."""
    return tt.tensor(np.ones(48 * MiB, np.int8), device=device).count_nonzero().item()


def test_ctrl_c_ends_the_wait(rigged, gate):
    source = """
        import teletensor as tt
        y = -tt.ones(2)
        try:
            print("waiting")
            y.numpy()
        except KeyboardInterrupt:
            print("interrupted")
        print(y.tolist())
    """
    with running(source, rigged) as program:
        with open(gate, "w"):
            assert program.stdout.readline() == "waiting\n"
            time.sleep(TIMEOUT / 4)
            os.killpg(program.pid, signal.SIGINT)
            assert program.stdout.readline() == "interrupted\n"
        assert program.stdout.readline() == "[-1.0, -1.0]\n"
        assert program.wait() == 0
