"""One thread's copy waits for a worker. The other threads go on, and see the order of calls."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor_protocol import limits
from teletensor_protocol.messages import published
from tests.faults.rig import MiB, connect, raises_within
from tests.support.workers import eventually, freeze, pid_of

PATIENT = 60  # A call that is held up for a timeout fails its test.
SOON = 20


@pytest.fixture(scope="module")
def lasting_trio(lasting_workers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overtaking")
    return [lasting_workers.start("--data-dir", str(folder)) for _ in range(3)]


@pytest.fixture
def trio(lasting_trio):
    yield lasting_trio
    for worker in lasting_trio:
        worker.thaw()


def find_ways(cluster):
    for source in cluster.devices:
        tt.fetch(*(tt.ones(MiB, device=source).to(device) for device in cluster.devices))
    return cluster.devices


@pytest.fixture
def cluster(trio):
    with connect(*trio, timeout=PATIENT) as cluster:
        find_ways(cluster)
        yield cluster
        for worker in trio:
            worker.thaw()


@pytest.fixture
def elsewhere():
    """Calls a function on one other thread, and waits for it."""
    pool = ThreadPoolExecutor(1)
    yield lambda function, *args: pool.submit(function, *args).result(SOON)
    pool.shutdown(wait=False)


def test_another_thread_does_all_kinds_of_work_on_the_destination(
    cluster, trio, threads, elsewhere
):
    _, near, far = cluster.devices
    x, weights = tt.arange(1000), tt.full((1000,), 2, device=near)
    scale = tt.compile(lambda a, b: a * b)
    trio[0].freeze()
    y = scale(x.to(near), weights)
    reading = threads.submit(y.tolist)
    eventually(lambda: near._link.channel.session.pending)

    def work():
        assert scale(weights, weights).sum().item() == 4000
        data = np.arange(limits.WINDOW_BYTES // 4)  # Two windows, in each direction.
        assert np.array_equal(tt.tensor(data, device=near).numpy(), data)
        assert weights.to(far).to(near).sum().item() == 2000
        tt.save(weights, "weights.npy", remote=True)
        assert tt.load("weights.npy", remote=True, device=near).sum().item() == 2000

    elsewhere(work)
    assert not reading.done()
    trio[0].thaw()
    assert reading.result(SOON) == list(range(0, 2000, 2))


def test_another_thread_works_on_a_source_whose_destination_is_frozen(cluster, trio, elsewhere):
    _, near, far = cluster.devices
    x = tt.arange(limits.WINDOW_BYTES * 3 // 8)
    trio[1].freeze()
    y, z = x.to(near), x.to(far)
    assert elsewhere(lambda: x[:3].tolist()) == [0, 1, 2]
    trio[1].thaw()
    assert y.sum().item() == z.sum().item() == x.sum().item()


def test_another_thread_copies_from_a_source_that_is_full_of_chunks_for_a_frozen_worker(
    cluster, trio, elsewhere
):
    _, near, far = cluster.devices
    x = tt.arange(limits.WINDOW_BYTES * 3 // 8)
    total = x.sum().item()
    trio[1].freeze()
    y = x.to(near)
    assert elsewhere(lambda: x.to(far).sum().item()) == total
    trio[1].thaw()
    assert y.sum().item() == total


def test_another_thread_works_on_a_worker_further_down_the_chain(cluster, trio, elsewhere):
    _, near, far = cluster.devices
    x = tt.arange(9)
    trio[0].freeze()
    y = (x.to(near) + 1).to(far)
    assert elsewhere(lambda: tt.ones(2, device=far).tolist()) == [1, 1]
    trio[0].thaw()
    assert y.tolist() == list(range(1, 10))


def test_another_task_goes_on(cluster, trio):
    near = cluster.devices[1]

    async def read(make):
        return (await tt.fetch_async(make()))[0].tolist()

    async def main():
        x = tt.ones(2)
        trio[0].freeze()
        waiting = asyncio.create_task(read(lambda: x.to(near)))
        other = asyncio.create_task(read(lambda: tt.zeros(2, device=near)))
        assert await asyncio.wait_for(other, SOON) == [0, 0]
        trio[0].thaw()
        assert await waiting == [1, 1]

    asyncio.run(main())


def test_a_new_thread_is_not_taken_for_one_that_has_ended(cluster, trio):
    near, x = cluster.devices[1], tt.ones(2)
    trio[0].freeze()
    results = []
    for work in [lambda: x.to(near)] + [lambda: tt.zeros(2, device=near).tolist()] * 5:
        thread = threading.Thread(target=lambda call: results.append(call()), args=[work])
        thread.start()
        thread.join(SOON)
        assert not thread.is_alive()
    trio[0].thaw()
    assert results[0].tolist() == [1, 1]


def test_a_new_task_is_not_taken_for_one_that_has_ended(cluster, trio):
    near, x = cluster.devices[1], tt.ones(2)

    async def copy():
        return x.to(near)

    async def read():
        await tt.fetch_async(tt.zeros(2, device=near))

    async def main():
        trio[0].freeze()
        copies = [await asyncio.create_task(copy()) for _ in range(5)]
        for _ in range(5):
            await asyncio.wait_for(asyncio.create_task(read()), SOON)
        return copies

    copies = asyncio.run(main())
    trio[0].thaw()
    assert [y.tolist() for y in copies] == [[1, 1]] * 5


def test_long_replies_that_overtake_do_not_fill_the_window(threads, cluster, trio, elsewhere):
    near, x = cluster.devices[1], tt.ones(2)
    cluster.publish("wordy", tt.ones(1, device=near), metadata={"text": "x" * 60_000})
    session = near._link.channel.session

    def ask(request, kind):
        return near._receive(session, near._send(session, request), kind)[0]

    (state,) = ask(published.LookUpName("wordy"), published.NameList).states
    question = published.DescribeVersion("wordy", state.commitments[0].version.id)
    trio[0].freeze()
    reading = threads.submit(lambda: x.to(near).tolist())
    eventually(lambda: session.pending)
    elsewhere(lambda: [ask(question, published.VersionContents) for _ in range(3000)])
    trio[0].thaw()
    assert reading.result(SOON) == [1, 1]
    cluster.unpublish("wordy")


def test_a_loop_does_not_run_ahead_of_its_frees(cluster, trio, elsewhere):
    near = cluster.devices[1]
    x, total = tt.ones(MiB), tt.zeros(MiB, device=near)
    before = near.memory().allocated
    trio[0].freeze()
    for _ in range(50):
        total += x.to(near)
    assert elsewhere(near.memory).allocated <= before + 4 * MiB
    trio[0].thaw()
    assert (total == 50).all()


def test_the_read_that_was_passed_still_gives_up_in_time(trio, threads, elsewhere):
    with connect(*trio, timeout=3) as cluster:
        near, x = find_ways(cluster)[1], tt.ones(4)
        trio[0].freeze()
        y = x.to(near)
        for _ in range(2):  # The second time, the copy is already late.
            with raises_within(3 + 2, tt.WorkerLostError, trio[0].address):
                reading = threads.submit(y.numpy)
                time.sleep(1.5)
                assert elsewhere(lambda: tt.ones(1, device=near).item()) == 1
                assert not reading.done()
                reading.result()
        trio[0].thaw()
        assert y.tolist() == [1] * 4


def test_other_threads_reads_do_not_make_it_give_up(trio, elsewhere):
    with connect(*trio) as cluster:
        near, x = find_ways(cluster)[1], tt.ones(4)
        trio[0].freeze()
        y, until = x.to(near).add_(1), time.monotonic() + 3
        while time.monotonic() < until:
            assert elsewhere(lambda: tt.ones(1, device=near).item()) == 1
        trio[0].thaw()
        assert y.tolist() == [2] * 4


def test_a_passed_op_still_sees_the_failure_that_another_thread_then_raises(
    cluster, trio, threads, elsewhere
):
    near, x = cluster.devices[1], tt.ones(3)
    stalled = tt.ones(3, device=near)
    stalled += stalled.index_select(0, tt.tensor([0, 1, 7], device=near))
    trio[0].freeze()
    y = x.to(near) + stalled
    with pytest.raises(IndexError):
        elsewhere(stalled.numpy)
    trio[0].thaw()
    with pytest.raises(IndexError):
        y.numpy()


def test_shared_memory_is_not_reused_under_passed_commands(elsewhere):
    with tt.local(2, backend="numpy") as cluster:
        near, x = find_ways(cluster)[1], tt.ones(MiB)
        cluster.synchronize()
        freeze(source := pid_of(cluster.devices[0]))
        try:
            y = x.to(near) + tt.tensor(np.full(MiB, 2, np.float32), device=near)
            for mark in range(20):
                data = np.full(4 * MiB, mark, np.float32)
                assert (elsewhere(lambda a: tt.tensor(a, device=near).numpy(), data) == mark).all()
        finally:
            psutil.Process(source).resume()
        assert (y.numpy() == 3).all()


class Model:
    """Random calls on tensors that all threads share, beside the same calls in NumPy."""

    def __init__(self, devices, rng):
        self._devices, self._rng = devices, rng
        self._update = tt.compile(lambda a, b: a.mul_(3).add_(b) + 1)
        self.pairs = [self._new(device) for device in devices for _ in range(6)]

    def _new(self, device):
        data = self._rng.integers(100, size=8)
        return tt.tensor(data, device=device), data

    def step(self):
        rng, pairs = self._rng, self.pairs
        at = rng.integers(len(pairs))
        x, true_x = pairs[at]
        y, true_y = pairs[rng.choice([n for n, p in enumerate(pairs) if p[0].device == x.device])]
        match rng.choice(["new", "add", "write", "program", "copy"], p=[0.3, 0.2, 0.2, 0.2, 0.1]):
            case "new":
                pairs[at] = self._new(x.device)
            case "add":
                pairs[at] = x * 2 + y, true_x * 2 + true_y
            case "write":
                x[2:].add_(y[:-2])
                true_x[2:] += true_y[:-2].copy()
            case "program":
                result = self._update(x, y)
                true_x *= 3
                true_x += true_y
                pairs[rng.choice([at, at // 6 * 6])] = result, true_x + 1
            case "copy":
                z, true_z = pairs[rng.integers(len(pairs))]
                pairs[at] = z.to(x.device, copy=True), true_z.copy()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_results_are_those_of_the_order_of_calls(cluster, trio, seed):
    rng = np.random.default_rng(seed)
    before = [device.memory().allocated for device in cluster.devices]
    model = Model(cluster.devices, rng)
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(30)]
        for victim in rng.permutation(3):
            cluster.synchronize()
            trio[victim].freeze()
            for _ in range(3):
                for _ in range(40):
                    callers[rng.integers(len(callers))].submit(model.step).result(SOON)
                time.sleep(0.5)
            trio[victim].thaw()
            assert [x.tolist() for x, _ in model.pairs] == [x.tolist() for _, x in model.pairs]
    model.pairs.clear()
    eventually(lambda: [device.memory().allocated for device in cluster.devices] == before)
