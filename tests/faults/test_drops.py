"""A connection that drops and is back within the timeout shows in no way."""

import random
import time

import numpy as np
import pytest

import teletensor as tt
from tests.faults.rig import TIMEOUT, MiB, connect, raw_client
from tests.support.workers import eventually


def test_10000_increments_across_20_drops(proxy):
    rng = random.Random(0)
    with connect(proxy, timeout=10):
        x = tt.zeros(4, dtype=tt.int64)
        for drops in range(1, 21):
            proxy.after(rng.randrange(1, 40_000), proxy.drop)  # Within the next 500 commands.
            for _ in range(500):
                x += 1
            eventually(lambda drops=drops: proxy.drops == drops)
        assert x.tolist() == [10_000] * 4


def test_drops_in_mid_transfer(proxy):
    data = np.random.default_rng(0).integers(0, 2**63, 6 * MiB)

    def drop_again_and_again():
        proxy.drop()
        proxy.after(9 * MiB + 12_345, drop_again_and_again)

    with connect(proxy, timeout=10) as cluster:
        proxy.after(MiB // 2, drop_again_and_again)
        x = tt.tensor(data)
        cluster.synchronize()
        during_upload = proxy.drops
        assert np.array_equal(x.numpy(), data)
        assert during_upload >= 5
        assert proxy.drops >= during_upload + 5
        proxy.after(2**40, None)


def test_a_reply_lost_at_any_byte_is_sent_again_and_its_command_is_not_run_again(proxy):
    with connect(proxy, timeout=10):
        x = tt.zeros(1, dtype=tt.int64)
        for count, nbytes in enumerate(range(1, 400, 40), start=1):
            proxy.after(nbytes, proxy.drop)
            assert x.add_(1).item() == count
            assert x.nonzero().shape == (1, 1)
        assert proxy.drops >= 8


@pytest.mark.parametrize("fault", ["black_hole", "refuse"])
def test_an_outage_of_most_of_the_timeout(proxy, threads, fault):
    with connect(proxy, timeout=2):
        x = tt.zeros(2)
        getattr(proxy, fault)()
        waiting = threads.submit(x.add_(1).tolist)
        time.sleep(1.5)
        assert not waiting.done()
        proxy.restore()
        assert waiting.result() == [1, 1]


def test_an_upload_so_slow_that_heartbeats_wait_behind_it_for_longer_than_the_timeout(proxy):
    with connect(proxy):
        proxy.bytes_per_second = 2 * MiB / TIMEOUT
        assert tt.tensor(np.ones(4 * MiB, np.int8)).sum().item() == 4 * MiB


def test_a_hello_that_arrives_late_on_another_connection(worker):
    with connect(worker) as cluster:
        x = tt.zeros(2)
        with raw_client(worker, cluster.devices[0]._link.channel.session.key):
            assert x.add_(1).tolist() == [1, 1]


def test_closing_just_after_a_drop_still_frees_at_once(proxy, allocated):
    with connect(proxy, timeout=10):
        x = tt.ones(100)
        x.numpy()
        assert allocated() == 400
        proxy.drop()
    eventually(lambda: allocated() == 0)
