"""Numbering, acknowledgements, flow control and turns, on the worker's core with no sockets."""

from collections import defaultdict

import numpy as np
import pytest

from teletensor._client.session import Session
from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cpu.backend import NumpyBackend
from teletensor_worker.server.core import Core, Delivery
from teletensor_worker.server.terms import Policy

CHUNK = Layout.contiguous(dtypes.uint8, (limits.MAX_PAYLOAD_BYTES,))
ZEROS = codec.pack(m.Signature("zeros", (), None, {"shape": CHUNK.shape, "dtype": CHUNK.dtype}))
A, B = b"a" * 16, b"b" * 16


class Bench:
    def __init__(self):
        self.sent = defaultdict(list)
        self.gone = set()
        self.core = Core(NumpyBackend(), Policy(memory_limit=2**30), self._deliver)

    def _deliver(self, route, frame):
        if route in self.gone:
            return Delivery.GONE
        self.sent[route].append(codec.decode_to_master(frame)[0])
        return Delivery.SENT

    def hello(self, route, key=None, ack=0, lease=60.0):
        self.core.receive(route, codec.encode(m.Hello((1, 1), key or route, None, ack, lease)))
        return self.sent[route][-1]

    def command(self, route, seq, request, ack=0):
        self.core.receive(route, codec.encode(m.Command(seq, ack, True, (), request)))

    def work(self):
        order = []
        while job := self.core.take():
            self.core.finish(job, job.run())
            order.append(job.session.route)
        return order

    def replied(self, route):
        return [message.seq for message in self.sent[route] if isinstance(message, m.Reply)]


@pytest.fixture
def bench():
    bench = Bench()
    bench.hello(A)
    bench.hello(B)
    return bench


def test_repeats_and_commands_after_a_gap_are_dropped(bench):
    for seq in (1, 1, 3, 2, 1, 3):
        bench.command(A, seq, m.Noop())
    bench.work()
    assert bench.replied(A) == [1, 2, 3]


def test_a_new_connection_gets_the_replies_that_were_not_acknowledged(bench):
    for seq in (1, 2, 3):
        bench.command(A, seq, m.Noop())
    bench.work()
    again = b"c" * 16
    bench.hello(again, key=A, ack=1)
    bench.command(A, 4, m.Noop())
    assert bench.work() == []
    assert bench.sent[again][0].received == 3
    assert bench.replied(again) == [2, 3]


def test_clients_take_turns(bench):
    for route in (A, B):
        for seq in (1, 2, 3):
            bench.command(route, seq, m.Noop())
    assert bench.work() == [A, B] * 3


def test_a_client_that_does_not_acknowledge_parks_only_itself(bench):
    bench.command(A, 1, m.Call(ZEROS, (), (1,), 0))
    for seq in range(2, 13):
        bench.command(A, seq, m.Read(1, CHUNK))
    bench.work()
    bench.command(B, 1, m.Noop())
    assert bench.work() == [B]
    assert bench.replied(A)[-1] == 1 + limits.WINDOW_BYTES // limits.MAX_PAYLOAD_BYTES
    bench.core.receive(A, codec.encode(m.Ack(9)))
    bench.work()
    assert bench.replied(A) == list(range(1, 13))


def test_a_client_that_overruns_the_window_loses_its_session(bench):
    for seq in range(1, 10):
        command = codec.encode(m.Command(seq, 0, False, (), m.Write(1, CHUNK)))
        bench.core.receive(A, command + bytes(limits.MAX_PAYLOAD_BYTES))
    assert bench.sent[A][-1].code == "protocol"
    assert bench.work() == []


@pytest.mark.parametrize("together", [2, 3, 64])
def test_batches_that_the_master_has_room_for_do_not_overrun_it(bench, together, monkeypatch):
    monkeypatch.setattr(limits, "WINDOW_BYTES", 1 << 18)
    master = Session()
    while master.has_room():
        batch = [master.append(m.Noop(), None, None) for _ in range(together) if master.has_room()]
        bench.core.receive(A, codec.join(batch))
    assert not bench.core.monitor.totals.commands
    bench.work()
    assert bench.core.monitor.totals.commands == master.take_ack() > 900


def test_a_client_reaches_only_its_own_ids(bench):
    bench.command(A, 1, m.Call(ZEROS, (), (1,), 0))
    bench.command(B, 1, m.Read(1, CHUNK))
    bench.work()
    assert bench.sent[B][-1].result.kind == "invalid"


def test_the_lease_runs_from_when_the_client_is_gone_and_is_at_most_12_hours(bench):
    assert bench.hello(A, lease=float("inf")).lease == 12 * 3600
    bench.command(A, 1, m.Call(ZEROS, (), (1,), 0))
    bench.core.tick(0)
    bench.gone.add(A)
    for seq, (hours, allocated) in enumerate([(100, 1), (111.9, 1), (112, 0)], start=1):
        bench.core.tick(hours * 3600)
        bench.command(B, seq, m.Memory())
        bench.work()
        assert bench.sent[B][-1].result.allocated == allocated * CHUNK.nbytes


def test_only_sessions_that_are_gone_and_hold_nothing_give_up_their_place(bench):
    bench.command(A, 1, m.Call(ZEROS, (), (1,), 0))
    bench.work()
    for number in range(limits.MAX_CLIENTS - 2):
        bench.hello(b"%016d" % number)
    assert bench.hello(b"c" * 16).code == "busy"
    bench.gone = {A, B}
    bench.core.tick(0)
    assert isinstance(bench.hello(b"c" * 16), m.Welcome)
    assert bench.hello(b"d" * 16).code == "busy"
    bench.hello(b"e" * 16, key=A, ack=1)
    assert bench.sent[b"e" * 16][0].received == 1


def test_a_reply_that_finds_no_memory_is_a_failure_like_any_other(bench, monkeypatch):
    bench.command(A, 1, m.Call(ZEROS, (), (1,), 0))
    bench.work()
    bench.command(A, 2, m.Read(1, CHUNK))
    with monkeypatch.context() as patch:
        snapshot, vast = bench.core.backend.snapshot, np.broadcast_to(np.uint8(0), 2**60)
        patch.setattr(bench.core.backend, "snapshot", lambda array: snapshot(vast))
        bench.work()
    failure = bench.sent[A][-1].result
    assert failure.kind == "memory"
    assert f"uses {CHUNK.nbytes} of the {2**30} allowed" in failure.message
    bench.command(A, 3, m.Read(1, CHUNK))
    bench.work()
    assert bench.sent[A][-1].result == m.Data(CHUNK.dtype)


ONE = Layout.contiguous(dtypes.int64, (1,))
NEW = codec.pack(m.Signature("zeros", (), None, {"shape": (1,), "dtype": ONE.dtype}))
ADD = codec.pack(m.Signature("add", (ONE, ONE.dtype), ONE, {}))
INCREMENT = m.Call(ADD, (1, np.int64(1).tobytes()), (1,), 0)


def batch_of(*requests):
    """Only the last wants a reply, as with a master."""
    numbered = enumerate(requests, start=1)
    return codec.encode(
        m.Batch(tuple(m.Command(seq, 0, seq == len(requests), (), each) for seq, each in numbered))
    )


class Unlocked:
    """Stands for the daemon's lock. `meanwhile` is what its other thread does when that is free."""

    def __init__(self, meanwhile=lambda: None):
        self.release, self.acquire = meanwhile, lambda: None


def test_an_idle_worker_runs_a_batch_at_once_and_goes_on_after_a_failure(bench):
    missing = INCREMENT._replace(inputs=(7, bytes(8)), outputs=(7,))
    bench.core.receive(
        A, batch_of(m.Call(NEW, (), (1,), 0), INCREMENT, m.Read(1, ONE)), lock=Unlocked()
    )
    assert (bench.replied(A), bench.work()) == ([3], [])
    bench.core.receive(
        B, batch_of(missing, m.Call(NEW, (), (1,), 0), m.Synchronize()), lock=Unlocked()
    )
    bench.work()
    assert "no storage 7" in bench.sent[B][-1].result.message
    assert bench.core.monitor.totals.commands == 6


def test_a_batch_gives_way_to_a_client_that_comes_meanwhile_and_keeps_its_order(bench):
    def meanwhile():
        bench.command(B, 1, m.Noop())
        bench.command(A, 5, m.Noop())

    batch = batch_of(m.Call(NEW, (), (1,), 0), INCREMENT, INCREMENT, m.Read(1, ONE))
    bench.core.receive(A, batch, lock=Unlocked(meanwhile))
    assert bench.work() == [B, A, A]
    assert bench.replied(A) == [4, 5]


def test_a_malformed_command_in_a_batch_ends_the_session(bench):
    bench.core.receive(A, batch_of(m.Noop(), m.Call(NEW, (), ("one",), 0), m.Noop()))
    bench.work()
    assert bench.sent[A][-1].code == "protocol"
