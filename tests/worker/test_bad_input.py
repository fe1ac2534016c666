"""What the worker does with messages that no master would send. tests/fuzz looks for more."""

import logging
import struct
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
import zmq

import teletensor as tt
from teletensor_protocol import auth, codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from tests.fuzz.rig import Client, Rig, frame_of
from tests.support.workers import TOKEN, eventually

FOUR = Layout.contiguous(dtypes.float32, (4,))
EVERYTHING = {"dims": (0,), "keepdim": False, "dtype": dtypes.float64}


@pytest.fixture
def rig():
    """Afterwards, the bystander's tensors must be intact and all other memory freed."""
    with Rig() as rig:
        yield rig
    assert not rig.findings


@pytest.fixture
def client(rig):
    return Client(rig, b"c" * 16)


def repeated(dtype, *shape):
    return Layout(dtype, 0, shape, (0,) * len(shape))


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


MALFORMED = {
    "empty": b"",
    "not msgpack": struct.pack("<I", 1) + b"\xc1",
    "unknown message": frame_of(("dance",)),
    "wrong type": frame_of(("ack", "1")),
    "header over the limit": frame_of(("ack", 1, bytes(limits.MAX_HEADER_BYTES))),
    "payload over the limit": frame_of(("ack", 1), bytes(limits.MAX_PAYLOAD_BYTES + 1)),
    "too deep": struct.pack("<I", 5001) + b"\x91" * 5000 + b"\x01",
    # To quote either of these in the answer would take more than a header can hold.
    "wide quotation": frame_of(("ack", ((((((b"\xff" * 9,) * 6,) * 6,) * 6,) * 6,) * 6,) * 6)),
    "long key": frame_of(("hello", (9, 9), bytes(limits.MAX_HEADER_BYTES - 30), None, 0, 0)),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_message_ends_only_its_senders_session(rig, client, name):
    client.upload(np.ones(4, np.float32))
    (closed,) = client.send(MALFORMED[name])
    assert closed.code == "protocol"
    assert len(closed.reason) < 1000
    (closed,) = client.send(MALFORMED[name])  # And now that it has no session.
    assert closed.code == "protocol"


@pytest.mark.parametrize("padding", [0, limits.MAX_LIST_LENGTH])
def test_arrays_that_are_announced_and_never_sent_take_no_memory(client, padding):
    header = (b"\xdd" + struct.pack(">I", limits.MAX_LIST_LENGTH)) * 1000 + bytes(padding)
    assert peak_bytes(lambda: client.send(struct.pack("<I", len(header)) + header)) < 4 << 20


@pytest.mark.parametrize(
    "layout",
    [
        FOUR._replace(offset=1),
        FOUR._replace(offset=-1),
        FOUR._replace(strides=(-1,)),
        FOUR._replace(strides=(2**62,)),  # In bytes, this wraps round to 0 in an int64.
        FOUR._replace(offset=2**64 - 1),
        FOUR._replace(shape=(-4,)),
        FOUR._replace(strides=()),
        FOUR._replace(dtype=dtypes.float64),
        repeated(dtypes.float32, *[1] * (limits.MAX_RANK + 1)),
        repeated(dtypes.float32, 2**32, 2**32),
    ],
    ids=lambda layout: str(layout[:3])[:50] + str(layout.strides[:1]),
)
def test_a_view_outside_its_storage_is_refused_wherever_it_appears(client, layout):
    x, y, z = (client.upload(np.ones(4, np.float32)) for _ in range(3))
    fill = {"shape": layout.shape, "dtype": layout.dtype}
    results = [
        client.ask(m.Read(x, layout)),
        client.call("neg", [layout], {}, [x]),
        client.call("copy", [dtypes.bool_], fill, [b"\1"], target=(layout, y)),
        client.ask(m.Write(z, layout), bytes(16)),
    ]
    assert [result.kind for result in results] == ["invalid"] * 4


def test_another_clients_ids_do_not_exist(rig, client):
    theirs = rig.bystanders_storage
    client.ask(m.Noop(), freed=(theirs,))
    results = [
        client.ask(m.Read(theirs, FOUR)),
        client.ask(m.Write(theirs, FOUR), bytes(16)),
        client.ask(m.Resize(theirs, 1000)),
        client.call("neg", [FOUR], {}, [theirs], target=(FOUR, theirs)),
    ]
    assert {result.message for result in results} == {f"this client has no storage {theirs}"}


def test_bad_calls_fail_and_the_session_goes_on(client):
    x = client.upload(np.ones(4, np.float32))
    many = limits.MAX_OPERANDS + 1
    results = {
        "the name of an op": client.call("__import__", [FOUR], {}, [x]),
        "attributes": client.call("neg", [FOUR], {"out": 1}, [x]),
        "not as many": client.call("neg", [FOUR], {}, []),
        "needs a storage id": client.call("neg", [FOUR], {}, [b"1234"]),
        "3 bytes are not": client.call("add", [FOUR, dtypes.float32], {}, [x, b"123"]),
        "at most 1024": client.call("cat", [FOUR] * many, {"dim": 0}, [x] * many),
        "a chunk has at most": client.ask(m.Read(x, repeated(dtypes.float32, 2**40))),
        "bad msgpack": client.ask(m.Call(b"\xc1", (), (), 0)),
    }
    for reason, result in results.items():
        assert (result.kind, reason in result.message) == ("invalid", True), result
    assert client.download(x, FOUR).tolist() == [1] * 4


def test_text_from_a_client_stays_on_one_line_of_the_log(client, caplog):
    caplog.set_level(logging.DEBUG)
    forged = "a\nCRITICAL \r\x1b[2J\u2028"
    client.call(forged, [], {}, [])
    client.call("zeros", [], {forged: 1}, [])
    client.send(frame_of((forged * 1000,)))
    quoting = [record.getMessage() for record in caplog.records if "CRITI" in record.getMessage()]
    assert len(quoting) == 3
    assert all(line.isprintable() and len(line) < 1000 for line in quoting)


def test_sizes_over_the_limits_are_refused_before_anything_is_allocated(client):
    x = client.upload(np.ones(4, np.float32))

    def ask_too_much():
        results = [
            client.call("zeros", [], {"shape": (2**30,), "dtype": dtypes.uint8}, []),
            client.ask(m.Resize(x, 2**30)),
            client.ask(m.Resize(x, 2**64 - 1)),
            # One element, seen 2**60 times, would take the worker centuries to add up.
            client.call("sum", [repeated(dtypes.float32, 2**60)], EVERYTHING, [x]),
        ]
        assert [result.kind for result in results] == ["memory"] * 4

    assert peak_bytes(ask_too_much) < 1 << 20


def test_an_op_with_nothing_to_write_takes_no_time_however_long_its_other_dimensions(client):
    x = client.upload(np.ones(4, np.float32))
    empty = repeated(dtypes.float32, 2**50, 0)
    assert client.call("topk", [empty], {"k": 1, "dim": 0, "largest": True}, [x]) == m.Done()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap scratch memory")
def test_scratch_that_the_machine_cannot_give_is_an_error(rig, client):
    """The system would grant these 128 MiB, and kill the worker once it touched them."""
    rig.backend.total_memory = psutil.Process().memory_info().rss + (128 << 20)
    x = client.upload(np.ones(4, np.float32))
    operands = [repeated(dtypes.int8, 2**25), repeated(dtypes.int16, 2**25)]
    assert client.call("matmul", operands, {}, [x, x]) == m.Done()
    # A product goes in parts, but the mode of a line takes a sorted copy of it.
    failure = client.call("mode", [repeated(dtypes.float64, 2**24)], {}, [x])
    assert (failure.kind, "scratch memory" in failure.message) == ("memory", True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap scratch memory")
def test_small_operands_that_multiply_into_huge_scratch_are_capped_too(client):
    x = client.upload(np.zeros(4, np.float32))
    operands = [repeated(dtypes.int8, 30_000, 2), dtypes.bool_, repeated(dtypes.int8, 100_000)]
    attrs = {"dim": 1, "combine": "multiply", "from_end": False}
    assert client.call("index_put", operands, attrs, [x, b"\1", x]).kind == "memory"


def test_a_size_of_minus_one_is_not_taken_for_one_that_depends_on_the_data(client):
    x = client.upload(np.zeros(4, np.float32))
    operands = [repeated(dtypes.float64, 1, 1), repeated(dtypes.int64, 0, 0)]
    assert client.call("sparse_take", operands, {"shape": (-1, 0)}, [x, x]).kind == "invalid"


def test_no_client_reads_what_another_left_in_freed_memory(workers, backend):
    worker = workers.start(backend=backend)
    sizes = [24, 1000, 100_000, 3_000_000]
    with worker.connect() as theirs, worker.connect() as ours:
        for size in sizes:
            for fresh in (tt.empty, lambda n, dtype: tt.empty(1, dtype=dtype).resize_(n)):
                tt.full((size,), 255, dtype=tt.uint8, device=theirs.devices[0])
                assert theirs.devices[0].memory().allocated == 0
                assert not fresh(size, dtype=tt.uint8).numpy().any()
                ours.synchronize()


@pytest.mark.parametrize(
    "parts", [[b"\0" * (limits.MAX_FRAME_BYTES + 1)], [b"a", b"b"]], ids=["oversized", "multipart"]
)
def test_a_frame_that_is_not_one_message_never_disturbs_the_others(workers, parts):
    worker = workers.start()
    with worker.connect(), zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        x = tt.arange(3)
        socket.linger = 0
        for option, value in auth.derive_keys(TOKEN).client_options().items():
            socket.set(option, value)
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
            socket.connect(worker.address)
            socket.send_multipart(parts)
            eventually(lambda: hang_ups.poll(0) or socket.poll(0))
            if len(parts) > 1:
                assert codec.decode_to_master(socket.recv())[0].code == "protocol"
            else:
                assert hang_ups.poll(0)
            socket.disable_monitor()
        assert x.tolist() == [0, 1, 2]
