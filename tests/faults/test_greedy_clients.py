"""Clients that stop reading or send too fast hold up nobody, and memory stays bounded."""

import itertools
import time

import numpy as np
import psutil
import pytest
import zmq

import teletensor as tt
from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from tests.faults.rig import MiB, connect, raw_client, start_rigged
from tests.support.workers import eventually

CHUNK = Layout.contiguous(dtypes.uint8, (limits.MAX_PAYLOAD_BYTES,))
ZEROS = codec.pack(m.Signature("zeros", (), None, {"shape": CHUNK.shape, "dtype": CHUNK.dtype}))


def growth_of(pid=None):
    process = psutil.Process(pid)
    before = process.memory_info().rss
    return lambda: process.memory_info().rss - before


@pytest.mark.parametrize("acknowledges", [False, True])
def test_a_client_that_asks_for_4_gib_and_reads_none(worker, acknowledges):
    with connect(worker, timeout=10), raw_client(worker) as greedy:
        growth = growth_of(worker.process.pid)
        greedy.send(codec.encode(m.Command(1, 0, False, (), m.Call(ZEROS, (), (1,), 0))))
        for seq in range(2, 1026):
            greedy.send(codec.encode(m.Command(seq, 0, True, (), m.Read(1, CHUNK))))
        x = tt.zeros(1)
        for count in range(1, 200):  # Each gives the greedy client a turn too.
            if acknowledges:  # What it has not read.
                greedy.send(codec.encode(m.Ack(1026)))
            assert x.add_(1).item() == count
        assert growth() < (320 if acknowledges else 64) * MiB


def test_a_master_that_outruns_the_worker_is_made_to_wait(rigged, gate, threads):
    def send_until_told():
        while not enough:
            x.add_(np.ones(MiB, np.int8))
            sent.append(None)

    with connect(rigged, timeout=10) as cluster:
        x, enough, sent = tt.zeros(MiB, dtype=tt.int8), False, []
        growths = growth_of(rigged.process.pid), growth_of()
        -x[:1]
        with open(gate, "w"):
            sending = threads.submit(send_until_told)
            link = cluster.devices[0]._link
            eventually(
                lambda: link.channel.session.cost_in_flight >= limits.WINDOW_BYTES, seconds=60
            )
            time.sleep(0.3)
            enough = True
            assert not sending.done()
            assert cluster.stats().bytes_sent < limits.WINDOW_BYTES + 2 * MiB
            assert max(growth() for growth in growths) < 160 * MiB
            connect(rigged, timeout=10).close()
        sending.result()
        assert x[-1].item() == np.int64(len(sent)).astype(np.int8)


def test_a_client_that_ignores_the_window_loses_its_session(rigged, gate, threads):
    def flood():
        with raw_client(rigged) as greedy:
            for seq in itertools.takewhile(lambda _: not enough, itertools.count(1)):
                greedy.send(codec.encode(m.Command(seq, 0, False, (), m.Noop())) + bytes(MiB))

    with connect(rigged, timeout=10):
        x, enough, growth = -tt.zeros(1), False, growth_of(rigged.process.pid)
        try:
            with open(gate, "w"):
                flooding = threads.submit(flood)
                eventually(lambda: "than the window allows" in rigged.log(), seconds=30)
            for count in range(1, 20):
                assert x.add_(1).item() == count
                assert growth() < 160 * MiB
        finally:
            enough = True
        flooding.result()


def test_a_flood_that_the_worker_cannot_even_discard_is_held_back(workers, gate):
    worker = start_rigged(workers, gate, "--insecure", token=False)
    frame = codec.encode(m.Command(1, 0, False, (), m.Noop())) + bytes(100)
    with tt.connect(worker.address, insecure=True):
        x, growth = 0 - tt.ones(1), growth_of(worker.process.pid)  # Holds the interpreter.
        with open(gate, "w"), zmq.Context() as context, context.socket(zmq.DEALER) as greedy:
            greedy.linger, greedy.sndtimeo = 0, 500
            greedy.connect(worker.address)
            with pytest.raises(zmq.Again):
                for _ in range(1_000_000):
                    greedy.send(frame)
            assert growth() < 160 * MiB
        assert x.item() == -1
