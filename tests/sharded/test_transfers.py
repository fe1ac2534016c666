"""Data goes from worker to worker, and not through the master."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq

import teletensor as tt
from teletensor._client.passage import Negotiation
from teletensor_protocol import auth, codec, limits
from teletensor_protocol import messages as m
from tests.support.arrays import assert_same
from tests.support.proxy import Proxy
from tests.support.workers import TOKEN, Worker, freeze, pid_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LARGE = 2 * limits.WINDOW_BYTES // 8  # As int64, more than a source will hold for a receiver.


def connect(*started, **options):
    return tt.connect(*(worker.address for worker in started), **{"token": TOKEN} | options)


def traffic(cluster):
    return cluster.stats().bytes_sent + cluster.stats().bytes_received


def is_a_count(x):
    return (x == tt.arange(len(x), device=x.device)).all().item()


def free_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{reserved.getsockname()[1]}"


def test_a_copy_neither_waits_nor_passes_the_master_nor_sees_later_writes(five):
    source, destination = five.devices[:2]
    x = tt.arange(LARGE, device=source)
    before, round_trips = traffic(five), five.stats().round_trips
    y = x.to(destination)
    x.fill_(-1)
    del x
    assert five.stats().round_trips == round_trips
    assert is_a_count(y)
    assert traffic(five) - before < 100_000


def test_a_strided_view_arrives_in_order(five):
    array = np.arange(1_200_000, dtype=np.int32).reshape(1000, 1200)
    x = tt.tensor(array, device=five.devices[0])
    assert_same(x[::-1, 1:].T.to(five.devices[1]), array[::-1, 1:].T)


def test_a_failure_reaches_the_receiver_and_is_raised_once(five):
    first, second, third = five.devices[:3]
    bad = tt.ones(3, device=first).index_select(0, tt.tensor([9], device=first))
    x = tt.ones(1, device=third)
    x += bad.to(second).to(third)
    with pytest.raises(IndexError, match=f"index_select failed on {first.address}: index 9"):
        x.numpy()
    five.synchronize()
    assert x.item() == 1


def test_workers_with_different_tokens(workers, tmp_path):
    (tmp_path / "other").write_text("another token for tests")
    a, b = workers.start(), workers.start("--token-file", tmp_path / "other", token=False)
    with connect(a, b, token={a.address: TOKEN, b.address: "another token for tests"}) as cluster:
        x = tt.arange(500_000).to(cluster.devices[1]).to(cluster.devices[0])
        assert is_a_count(x)
        assert traffic(cluster) < 100_000


def test_a_guest_gets_no_session_and_no_chunk_without_its_ticket(workers):
    worker = workers.start()
    with worker.connect() as cluster, zmq.Context() as context, context.socket(zmq.DEALER) as guest:
        link, x = cluster.devices[0]._link, tt.tensor([7], dtype=tt.uint8)
        ticket, name = m.Ticket(1, b"s" * 16), auth.public_name(link.channel.session.key)
        link.submit(
            link.channel.session, m.Offer(x._data.storage.id, x._data.layout, ticket, b"us", 9.0)
        )
        cluster.synchronize()
        guest.linger, guest.rcvtimeo, guest.routing_id = 0, 10_000, b"g" * 16
        guest.curve_serverkey = auth.derive_keys(TOKEN).worker_public
        guest.curve_secretkey = link.channel.welcome.guest_key
        guest.curve_publickey = zmq.curve_public(link.channel.welcome.guest_key)
        guest.connect(worker.address)

        def pull(ticket, taken=0):
            guest.send(codec.encode(m.Pull(name, b"us", taken, (), 9.0)))
            guest.send(codec.encode(m.Pull(name, b"us", taken, (ticket,), 9.0)))
            while isinstance((answer := codec.decode_to_master(guest.recv()))[0], m.Progress):
                pass
            return answer

        guest.send(codec.encode(m.Hello(limits.VERSIONS, b"k" * 16, None, 0, 9.0)))
        assert isinstance(pull(ticket._replace(secret=b"x" * 16))[0].result, m.Failure)
        assert pull(ticket) == (m.Chunk(1, m.Data(tt.uint8)), b"\x07")
        assert isinstance(pull(ticket, taken=1)[0].result, m.Failure)


def test_opposite_transfers_by_two_clients_and_their_threads_do_not_deadlock(workers):
    a, b = workers.start(), workers.start()
    together = threading.Barrier(4)

    def there_and_back(source, destination):
        x = tt.arange(LARGE * 3 // 4, device=source)
        together.wait()
        return is_a_count(x.to(destination).to(source))

    with connect(a, b) as one, connect(b, a) as other, ThreadPoolExecutor(4) as pool:
        ways = [cluster.devices[::step] for cluster in (one, other) for step in (1, -1)]
        assert all(pool.map(there_and_back, *zip(*ways, strict=True)))


def test_behind_tunnels_the_master_relays_and_warns_once(workers):
    lonely = workers.start("--advertise", free_address())
    misleading = workers.start("--advertise", lonely.address)
    with connect(lonely, misleading) as cluster:
        with pytest.warns(RuntimeWarning, match="--advertise") as caught:
            x = tt.arange(1000).to(cluster.devices[1]).to(cluster.devices[0])
        assert [warning.filename for warning in caught] == [__file__]
        assert is_a_count(x)
        cluster.synchronize()


@pytest.mark.parametrize("by_passage", [False, True])
def test_a_connection_between_workers_may_drop_in_mid_transfer(workers, by_passage, monkeypatch):
    if not by_passage:
        monkeypatch.setattr(Negotiation, "chunk_bytes", lambda self: 0)
    address = free_address()
    with Proxy(address) as proxy:
        source = workers.start("--advertise", proxy.address, bind=address)
        with connect(source, workers.start()) as cluster:
            dropped = threading.Event()
            proxy.after(2000 if by_passage else 5_000_000, lambda: (proxy.drop(), dropped.set()))
            assert is_a_count(tt.arange(LARGE // 4).to(cluster.devices[1]))
            assert dropped.is_set()


@pytest.mark.parametrize("fault", [Worker.kill, Worker.freeze])
@pytest.mark.parametrize("victim", ["source", "destination"])
def test_a_worker_lost_in_a_transfer_does_not_hold_up_the_other(workers, victim, fault):
    started = {"source": workers.start(), "destination": workers.start()}
    with connect(*started.values(), timeout=1) as cluster:
        source, destination = cluster.devices
        x = tt.arange(LARGE, device=source)
        x[:1].to(destination).item()
        started["destination"].freeze()
        y = x.to(destination)
        fault(started[victim])
        if victim == "source":
            started["destination"].thaw()
        began = time.monotonic()
        with pytest.raises(tt.WorkerLostError, match=started[victim].address):
            y.sum().item()
        assert time.monotonic() - began < 1 + 2
        assert is_a_count(x if victim == "destination" else tt.arange(9, device=destination))


def test_a_local_source_that_exits_is_missed_at_once():
    with tt.local(2, backend="numpy") as cluster:
        x = tt.ones(4)
        x.to(cluster.devices[1]).numpy()
        freeze(source := pid_of(x.device))
        y = x.to(cluster.devices[1])
        os.kill(source, signal.SIGKILL)
        began = time.monotonic()
        with pytest.raises(tt.WorkerLostError, match=x.device.address):
            y.numpy()
        assert time.monotonic() - began < 2
