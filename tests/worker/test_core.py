"""Numbering, acknowledgements, flow control and turns, on the worker's core with no sockets."""

from collections import defaultdict

import pytest

from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_worker.core import Core, Delivery, Policy
from teletensor_worker.cpu.backend import NumpyBackend

CHUNK = Layout.contiguous(dtypes.uint8, (limits.MAX_PAYLOAD_BYTES,))
ZEROS = codec.pack(m.Signature("zeros", (), None, {"shape": CHUNK.shape, "dtype": CHUNK.dtype}))
A, B = b"a" * 16, b"b" * 16


class Bench:
    def __init__(self):
        self.sent = defaultdict(list)
        self.core = Core(NumpyBackend(), Policy(memory_limit=2**30), self._deliver)

    def _deliver(self, route, frame):
        self.sent[route].append(codec.decode_to_master(frame)[0])
        return Delivery.SENT

    def hello(self, route, key=None, ack=0):
        self.core.receive(route, codec.encode(m.Hello((1, 1), key or route, None, ack, 60.0)))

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


def test_a_client_reaches_only_its_own_ids(bench):
    bench.command(A, 1, m.Call(ZEROS, (), (1,), 0))
    bench.command(B, 1, m.Read(1, CHUNK))
    bench.work()
    assert bench.sent[B][-1].result.kind == "invalid"
