"""One caller's wait holds up no other, and work starts with nobody waiting for it."""

import asyncio

import numpy as np
import pytest

import teletensor as tt
from tests.faults.rig import BOUND, MiB, connect, raises_within
from tests.support.workers import eventually


def test_a_small_op_starts_with_no_read_to_follow(rigged, gate):
    with connect(rigged):
        x = tt.ones(1)
        x.item()
        y = -x
        with open(gate, "w"):  # Blocks until the worker is in the op.
            pass
        assert y.item() == -1


def test_small_ops_share_messages(worker):
    with connect(worker) as cluster:
        x, line = tt.zeros(1), cluster.devices[0]._link.channel
        sent, send = [], line.connection.send
        line.connection.send = lambda packet: sent.append(send(packet))
        for _ in range(2000):
            x += 1
        assert x.item() == 2000
        assert len(sent) < 500


def test_a_thread_issues_work_while_another_waits(rigged, gate, threads):
    with connect(rigged) as cluster:
        x = tt.ones(1)
        waiting = threads.submit(tt.fetch, -x)
        with open(gate, "w"):
            eventually(lambda: cluster.stats().round_trips == 1)
            for _ in range(1000):
                x += 1
            y = tt.tensor(np.ones(MiB, np.int8))
            assert not waiting.done()
        assert (waiting.result()[0][0], x.item(), y.sum().item()) == (-1, 1001, MiB)


def test_the_loop_runs_while_a_task_waits_and_the_task_can_be_cancelled(rigged, gate):
    async def main():
        slow = -tt.ones(1)
        kept, cancelled = (asyncio.create_task(tt.fetch_async(slow)) for _ in range(2))
        with await asyncio.to_thread(open, gate, "w"):
            for _ in range(20):
                await asyncio.sleep(0)
            assert not kept.done()
            cancelled.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cancelled
        return await kept

    with connect(rigged):
        assert asyncio.run(main())[0].tolist() == [-1]


def test_the_loop_runs_while_a_task_waits_for_the_window(rigged, gate):
    async def main():
        x = -tt.ones(1)
        with await asyncio.to_thread(open, gate, "w"):
            tt.tensor(np.ones(32 * MiB, np.int8))
            assert not cluster.devices[0]._link.channel.session.has_room()
            task = asyncio.create_task(tt.fetch_async(x))
            await asyncio.sleep(0.01)
            assert not task.done()
        return await task

    with connect(rigged) as cluster:
        assert asyncio.run(main())[0].tolist() == [-1]


def test_a_task_outlasts_a_drop_and_hears_of_a_lost_worker(proxy):
    with connect(proxy):
        data = np.arange(3 * MiB)
        x = tt.tensor(data)
        x[0].item()
        proxy.after(5 * MiB, proxy.drop)
        assert np.array_equal(asyncio.run(tt.fetch_async(x))[0], data)
        assert proxy.drops == 1
        proxy.black_hole()
        with raises_within(BOUND, tt.WorkerLostError, "has not answered"):
            asyncio.run(tt.fetch_async(x))
        proxy.restore()
        x[0].item()


def test_an_upload_needs_its_array_no_longer_even_if_it_is_sent_again(proxy):
    data = np.ones(48 * MiB, np.int8)  # More than a window, so that its start is not copied.
    with connect(proxy, timeout=10):
        proxy.after(10 * MiB, proxy.drop)
        x = tt.tensor(data)
        data[:] = 0
        proxy.drop()
        assert x.sum().item() == data.size
