"""Small messages to a local worker go beside its ZeroMQ connection, and stay in order with it."""

import asyncio
import select
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor_protocol import messages as m
from teletensor_protocol import polling
from tests.support.workers import freeze, pid_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(autouse=True, params=[False, True], ids=["few cores", "spare cores"])
def cores(request, monkeypatch):
    monkeypatch.setattr(polling, "HAS_SPARE_CORES", request.param)


@pytest.fixture
def by_connection(device, monkeypatch):
    """The sizes of the commands that have not taken the lane."""
    connection, sent = device._link.channel.connection, []
    send = connection.send

    def spy(packet):
        if b"command" in bytes(getattr(packet, "head", packet)[:32]):
            sent.append(len(packet))
        send(packet)

    monkeypatch.setattr(connection, "send", spy)
    return sent


def test_small_ops_and_reads_take_it(device, by_connection):
    x = tt.zeros(3)
    for count in range(1, 50):
        assert x.add_(1).sum().item() == 3 * count
    assert asyncio.run(tt.fetch_async(x))[0].tolist() == [49] * 3
    assert not by_connection


def test_a_reply_counts_once_although_it_comes_two_ways(cluster):
    x = tt.ones(1000)
    cluster.synchronize()
    before = cluster.stats().bytes_received
    for _ in range(100):
        assert x.numpy().all()
    assert 100 * x.nbytes < cluster.stats().bytes_received - before < 110 * x.nbytes


def test_threads_that_wait_together_each_get_their_own_reply(device):
    def count(step):
        x = tt.zeros(1, device=device)
        return [x.add_(step).item() for _ in range(200)]

    with ThreadPoolExecutor(4) as pool:
        for step, counted in enumerate(pool.map(count, range(1, 5)), 1):
            assert counted == list(range(step, 201 * step, step))


def test_a_result_takes_the_place_of_a_freed_tensor_only_if_nobody_needs_that(cluster, device):
    x, before = tt.ones(100), device.memory().allocated
    y = x + 1
    cluster.publish("kept", y)
    del y
    y = x + 2
    del y
    assert not tt.zeros(100).any()
    assert (cluster.get("kept") == 2).all()
    cluster.unpublish("kept")
    assert device.memory().allocated == before


def test_a_reply_may_overtake_a_second_welcome(device):
    """A hello follows each Ctrl-C, and each long silence."""
    x, link = tt.ones(1, device=device), device._link
    channel, pending = link.channel, link.expect()
    assert x.item() == 1
    with link._lock:
        link._pump()
        channel._send_hello()
        assert channel.connection.socket.poll(10_000)
        channel.post(m.Synchronize(), None, pending)
        channel.flush()
        assert select.select([channel.lane.fd], [], [], 10)[0]
        link._pump()
    assert pending.is_answered()
    assert all(x.item() == 1 for _ in range(100))


def test_commands_stay_in_order_when_some_do_not_fit(device, by_connection):
    total, expected = tt.zeros(1, dtype=tt.int64), np.zeros(1, np.int64)
    for turn in range(60):
        data = np.full(8192 if turn % 3 else 2, turn)  # 64 KiB, which with its header is too long.
        total.mul_(3).add_(tt.tensor(data)[-1])
        expected = expected * 3 + turn
        if turn % 7 == 0:
            assert total.item() == expected[0]
    assert total.item() == expected[0]
    assert by_connection


def test_commands_overflow_from_it_while_the_worker_is_frozen(device, by_connection):
    worker = psutil.Process(pid_of(device))
    x = tt.zeros(1, dtype=tt.int64)
    freeze(worker.pid)
    try:
        for _ in range(6000):
            x += 1
    finally:
        worker.resume()
    assert x.item() == 6000
    assert by_connection
    by_connection.clear()
    assert x.add_(1).item() == 6001
    assert not by_connection


def test_a_second_session_on_the_worker_leaves_it_alone(cluster):
    x = tt.ones(1)
    assert "up" in cluster._repr_html_()
    assert (x + 1).item() == 2
