"""A copy between workers, while one of them is frozen, or cut off from one other machine."""

import gc
import threading
import time

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import limits
from tests.faults.rig import BOUND, TIMEOUT, MiB, connect, raises_within, running
from tests.support.proxy import Proxy
from tests.support.workers import eventually

LARGE = 3 * limits.WINDOW_BYTES // 2 // 8  # As int64, more than a source holds for a receiver.
PAUSE = TIMEOUT + 1.5  # By then, everybody has found out.


@pytest.fixture(scope="module")
def lasting_trio(lasting_workers):
    """Three workers, each with a proxy through which the other two reach it."""
    with Proxy() as first, Proxy() as second, Proxy() as third:
        started = []
        for proxy in (first, second, third):
            started.append(lasting_workers.start("--advertise", proxy.address))
            started[-1].from_peers = proxy
            proxy.target = started[-1].address
        yield started


@pytest.fixture
def trio(lasting_trio):
    yield lasting_trio
    for worker in lasting_trio:
        worker.thaw()
        worker.from_peers.restore()


@pytest.fixture
def tunnel(trio):
    """Through which the master alone reaches the first worker."""
    with Proxy(trio[0].address) as proxy:
        yield proxy


@pytest.fixture
def devices(trio, tunnel):
    """Their ways from the first worker have been found. The test must leave no memory in use."""
    with connect(tunnel, *trio[1:]) as cluster:

        def allocated():
            gc.collect()
            return sum(device.memory().allocated for device in cluster.devices)

        before = allocated()  # An earlier test's session may be waiting out its lease.
        for device in cluster.devices[1:]:
            tt.ones(1).to(device).item()
        yield cluster.devices
        eventually(lambda: allocated() <= before)


@pytest.fixture(params=["frozen", "cut off from the master", "cut off from the destination"])
def outage(request, trio, tunnel):
    """Functions that start and end one of the first worker's."""
    if request.param == "frozen":
        return trio[0].freeze, trio[0].thaw
    proxy = tunnel if "master" in request.param else trio[0].from_peers
    return proxy.black_hole, proxy.restore


def is_a_count(x):
    return (x == tt.arange(len(x), device=x.device)).all().item()


def test_a_read_gives_up_on_a_source_that_is_away_and_the_copy_arrives_later(devices, outage):
    start, end = outage
    x, unrelated = tt.arange(500_000), tt.ones(1, device=devices[1])
    x[0].item()
    start()
    y, changed = x.to(devices[1]), x.to(devices[1]).add_(1)
    further = y.to(devices[2])
    with raises_within(BOUND, tt.WorkerLostError, devices[0].address):
        further.sum().item()
    started = time.monotonic()
    assert unrelated.item() == 1
    assert time.monotonic() - started < TIMEOUT
    end()
    assert is_a_count(y)
    with pytest.raises(tt.WorkerLostError):  # It has missed an update.
        changed.numpy()


def test_a_pause_that_nobody_waits_through_loses_nothing(devices, trio):
    x = tt.arange(1000)
    trio[0].freeze()
    y = x.to(devices[1]).add_(1) - 1
    time.sleep(PAUSE)
    trio[0].thaw()
    assert is_a_count(y)


def test_a_source_goes_on_without_its_destination_and_the_copy_arrives_later(devices, trio):
    x = tt.arange(LARGE)
    trio[1].freeze()
    y = x.to(devices[1])
    elsewhere = x[:9].to(devices[2])
    x.fill_(-1)
    started = time.monotonic()
    assert x[0].item() == -1
    assert time.monotonic() - started < BOUND
    assert is_a_count(elsewhere)
    del x
    trio[1].thaw()
    assert is_a_count(y)


@pytest.mark.slow
def test_a_source_lets_go_of_a_copy_that_was_given_up_during_an_outage(devices, outage):
    start, end = outage
    before = devices[0].memory().allocated
    x = tt.empty(80 * limits.MAX_PAYLOAD_BYTES, dtype=tt.int8)  # More pulls than a socket queues.
    x[0].item()
    start()
    y = x.to(devices[1])
    with pytest.raises(tt.WorkerLostError):
        y[0].item()
    del x, y
    gc.collect()
    tt.ones(1, device=devices[1]).item()
    time.sleep(PAUSE)
    end()
    eventually(lambda: devices[0].memory().allocated <= before)


def test_a_source_does_not_wait_for_a_destination_that_waits_for_a_frozen_one(devices, trio):
    x = tt.arange(LARGE, device=devices[2])
    x[:1].to(devices[1]).item()
    trio[0].freeze()
    first, second = tt.arange(9).to(devices[1]), x.to(devices[1])
    assert x[5].item() == 5
    trio[0].thaw()
    assert is_a_count(first)
    assert is_a_count(second)


@pytest.mark.parametrize("victim", [0, 1])
def test_the_first_transfer_gives_up_as_soon_as_any(trio, victim):
    with connect(*trio[:2], timeout=1.5) as cluster:
        x = tt.ones(4)
        x[0].item()
        trio[victim].freeze()
        with raises_within(1.5 + 1.5, tt.WorkerLostError, trio[victim].address):
            x.to(cluster.devices[1]).numpy()


def test_moving_a_tensor_that_was_never_allocated_fails_at_once(trio):
    with connect(*trio[:2]) as cluster:
        vast = tt.zeros(10**6, 10**6), tt.zeros(1).expand(10**6, 10**6)
        for x in vast:  # The source has failed, or the destination will.
            with pytest.raises(tt.OutOfMemoryError):
                x.to(cluster.devices[1]).sum().item()
        assert cluster.stats().bytes_sent < 8 * MiB


def test_a_thread_that_waits_for_one_worker_holds_up_no_copy_between_others(trio, threads):
    with connect(*trio, timeout=60) as cluster:
        x, (_, near, far) = tt.ones(4), cluster.devices
        tt.fetch(x.to(near), x.to(far))
        trio[2].freeze()
        tt.tensor(np.ones(limits.WINDOW_BYTES - MiB // 64, np.int8), device=far)
        is_over = threading.Event()
        flood = threads.submit(lambda: all(x.to(far) is not None for _ in iter(is_over.is_set, 1)))
        try:
            eventually(lambda: not far._link.channel.session.has_room())
            assert threads.submit(lambda: x.to(near).tolist()).result(10) == [1] * 4
        finally:
            is_over.set()
            trio[2].thaw()
        assert flood.result()


def test_a_signal_handler_never_waits_for_a_copy_that_the_code_under_it_holds_back(trio):
    source = """
        import signal, sys, teletensor as tt
        cluster = tt.connect(*sys.argv[1:], timeout=300)
        x, refusals = tt.ones(1), []

        def handler(*_):
            try:
                assert moved.item() == 1
            except RuntimeError as error:
                refusals.append(str(error)[:16])

        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "post":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, handler)
        while not refusals:  # Now and then, the source has already been told of the copy.
            moved = x.to(cluster.devices[1])
            sys.setprofile(interrupt)
            doubled = x + x
        print(*refusals, moved.item(), doubled.item())
    """
    with running(source, trio[0], trio[0].address, trio[1].address) as program:
        assert program.stdout.readline() == "a signal handler 1.0 2.0\n"


def test_a_signal_handler_that_moves_tensors_is_served_or_refused(trio):
    source = """
        import signal, sys, threading, teletensor as tt
        cluster = tt.connect(*sys.argv[1:], timeout=30)
        x, outcomes = tt.ones(30, device=cluster.sharded()), []

        def handler(*_):
            try:
                outcomes.append(x.sum().item())
            except RuntimeError as error:
                outcomes.append(str(error)[:16])
            signal.setitimer(signal.ITIMER_REAL, 3e-3)

        def work():
            while len(outcomes) < 20 or len(set(outcomes)) < 2:
                [x.sum() for _ in range(3)][-1].item()

        x.sum().item()
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
        rival = threading.Thread(target=work)
        rival.start()
        work()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(sorted(map(str, set(outcomes))))
    """
    with running(source, trio[0], trio[0].address, trio[1].address) as program:
        assert program.stdout.readline() == "['30.0', 'a signal handler']\n"
