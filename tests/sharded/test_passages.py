"""Workers on one host copy through memory that they share, and others through the socket."""

import os

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor_protocol import limits
from teletensor_protocol import messages as m
from teletensor_protocol.messages import passages
from teletensor_worker.services.transfers import handover
from teletensor_worker.services.transfers.inlet import Inlet
from teletensor_worker.services.transfers.outlet import messages_of
from tests.support.arrays import assert_same
from tests.support.workers import TOKEN, eventually

LOST = passages.AwaitPassage(b"another secret")
ARRAY = np.arange(5 << 20, dtype=np.float32).reshape(1024, -1)


def ask(device, request):
    return device._ask_count(device._link.live_session(), request)


def has_passage(source, destination):
    way = source._exchange.way(tt.zeros(1, device=source)._data, destination)
    return bool(source._exchange._passages[way.receiver].chunk_bytes())


def test_any_view_arrives_whole(group, five):
    first, second = five.devices[:2]
    x = tt.tensor(ARRAY, device=first)
    moved = [x.to(second), x.T[::-2].to(second), x.to(five.sharded(1)).to(second)]
    x.zero_()
    for copy, expected in zip(moved, [ARRAY, ARRAY.T[::-2], ARRAY], strict=True):
        assert_same(copy, expected)
    assert has_passage(first, second)


def test_an_idle_cpu_worker_keeps_no_pages_for_copies(workers):
    started = [workers.start(), workers.start()]
    source = psutil.Process(started[0].process.pid)

    def resident():
        return sum(each.rss for each in source.memory_maps() if "memfd:teletensor" in each.path)

    with tt.connect(*(each.address for each in started), token=TOKEN) as cluster:
        first, second = cluster.devices
        x = tt.tensor(ARRAY, device=first)
        for _ in range(2):
            assert_same(x.to(second), ARRAY)
            assert has_passage(first, second)
            eventually(lambda: resident() == 0)


def test_the_socket_serves_where_no_passage_opens(group, five, monkeypatch):
    """As between two hosts, the source finds nobody listening."""
    first, second = five.devices[3:]
    monkeypatch.setattr(first._exchange, "_passages", {})
    monkeypatch.setattr(
        second, "_send", lambda session, _: type(first)._send(second, session, LOST)
    )
    moved = tt.tensor(ARRAY[:40], device=first).to(second)
    assert not has_passage(first, second)
    monkeypatch.undo()
    assert_same(moved, ARRAY[:40])


def test_no_passage_opens_without_the_secret(group, five):
    first, second = five.devices[2:4]
    assert ask(second, passages.AwaitPassage(b"a" * 16))
    assert not ask(first, passages.LendPassage(b"b" * 16))
    assert not ask(second, passages.EnterPassage(b"a" * 16, b"receiver"))
    assert not ask(second, passages.EnterPassage(b"b" * 16, b"receiver"))


def test_a_key_goes_to_no_other_user_and_comes_from_none(monkeypatch):
    secret, ours = os.urandom(16), os.geteuid()
    with handover.listen(secret) as listener, handover.connect(secret) as connection:
        handover.send(connection, secret, handover.Key(b"handle", []))
        monkeypatch.setattr(os, "geteuid", lambda: ours + 1)
        with pytest.raises(PermissionError):
            handover.connect(secret)
        with pytest.raises(BlockingIOError):
            handover.receive(listener, secret)


def test_a_long_chunk_that_finds_no_slot_goes_in_parts():
    class Connection:
        def __init__(self, packets):
            self.receive = lambda: packets.pop(0) if packets else None
            self.send = lambda frame: None

    payload, ticket = os.urandom(2 * limits.MAX_PAYLOAD_BYTES + 5), m.Ticket(1, b"")
    packets = messages_of(1, m.Data(tt.uint8), payload)
    source = m.Source("", "", b"", b"", b"", b"", 1.0, False)
    inlet = Inlet(source, Connection([packets[0], *packets]), {})
    inlet.want(ticket)
    inlet.receive()
    assert inlet.peek(ticket) == payload


@pytest.mark.slow
def test_a_frozen_receiver_holds_up_no_other_and_nothing_outlives_the_session(workers, backend):
    started = [workers.start(backend=backend) for _ in range(3)]
    source = psutil.Process(started[0].process.pid)
    array = np.tile(ARRAY, (6 if backend == "cupy" else 1, 1))  # More than a passage holds.
    with tt.connect(*(each.address for each in started), token=TOKEN, timeout=1) as cluster:
        first, second, third = cluster.devices
        x = tt.tensor(array, device=first)
        assert x.to(second).sum().item() == x.to(third).sum().item()
        assert has_passage(first, second)
        assert backend == "cupy" or any("memfd" in each.path for each in source.memory_maps())
        started[1].freeze()
        try:
            late = x.to(second)
            assert_same(x.to(third), array)
        finally:
            started[1].thaw()
        assert_same(late, array)
    eventually(lambda: not any("memfd" in each.path for each in source.memory_maps()))
