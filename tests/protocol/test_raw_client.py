"""A client written from docs/protocol.md, with only pyzmq and msgpack."""

import hashlib
import os
import struct

import msgpack
import pytest
import zmq
from zmq.utils import z85

from tests.support.workers import TOKEN


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, message, payload=b"", apart=False):
        header = msgpack.packb(message)
        frame = struct.pack("<I", len(header)) + header
        self.socket.send_multipart([frame, payload] if apart else [frame + payload])

    def receive(self):
        while True:
            frame = b"".join(self.socket.recv_multipart())
            end = 4 + struct.unpack_from("<I", frame)[0]
            message = msgpack.unpackb(frame[4:end])
            if message[0] != "progress":
                return message, frame[end:]


@pytest.fixture
def client(workers, backend):
    address = workers.start(backend=backend).address
    keys = hashlib.pbkdf2_hmac("sha256", TOKEN.encode(), b"teletensor curve 1", 20_000, 64)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 60_000
        socket.routing_id = b"c" + os.urandom(16)
        socket.curve_serverkey = zmq.curve_public(z85.encode(keys[:32]))
        socket.curve_secretkey = z85.encode(keys[32:])
        socket.curve_publickey = zmq.curve_public(z85.encode(keys[32:]))
        socket.connect(address)
        yield Client(socket)


def call(op, layouts, attrs, inputs, outputs, target=None):
    return ["call", msgpack.packb([op, layouts, target, attrs]), inputs, outputs, 0]


def test_a_short_exchange(client):
    session = os.urandom(16)
    client.send(["hello", [1, 1], session, None, 0, 60.0])
    (name, version, key, _, received, lease, limits, ops, *_), _ = client.receive()
    assert (name, version, key, received, lease) == ("welcome", 1, session, 0, 60)
    assert limits == [1 << 20, 4 << 20, 32 << 20]
    assert "nonzero" in ops

    matrix = ["float32", 0, [2, 2], [2, 1]]
    zeros = call("zeros", [], {"shape": [2, 2], "dtype": "float32"}, [], [1])
    client.send(["command", 1, 0, False, [], zeros])
    client.send(["command", 2, 0, False, [], ["write", 1, matrix]], struct.pack("<4f", 2, 1, 2, 2))
    less_one = call("sub", [matrix, "int64"], {}, [1, struct.pack("<q", 1)], [1], target=matrix)
    for _ in range(2):  # The repeat is dropped.
        client.send(["command", 3, 0, False, [], less_one])
    client.send(["command", 4, 0, True, [], call("nonzero", [matrix], {}, [1], [2])])
    assert client.receive() == (["reply", 4, ["scalar", "int64", struct.pack("<q", 3)]], b"")

    client.send(["command", 5, 4, True, [], ["read", 2, ["int64", 0, [3, 2], [2, 1]]]])
    rows = struct.pack("<6q", 0, 0, 1, 0, 1, 1)
    assert client.receive() == (["reply", 5, ["data", "int64"]], rows)

    client.send(["command", 6, 5, True, [2], ["resize", 1, 64]])
    assert client.receive() == (["reply", 6, ["scalar", "int64", struct.pack("<q", 64)]], b"")

    client.send(["command", 7, 6, True, [], ["read", 1, ["float32", 0, [17], [1]]]])
    (_, seq, (result, _, _, op, kind, *_)), _ = client.receive()
    assert (seq, result, op, kind) == (7, "failure", "read", "invalid")

    client.send(["command", 8, 7, True, [], ["memory"]])
    assert client.receive()[0][2][:2] == ["usage", 64]
    client.send(["bye"])
    assert client.receive()[0][:3] == ["closed", session, "bye"]


def test_the_version_is_checked_at_hello(client):
    client.send(["hello", [7, 9], os.urandom(16), None, 0, 60.0, "a field from the future"])
    (name, _, code, reason), _ = client.receive()
    assert (name, code) == ("closed", "version")
    assert "7 to 9" in reason


def test_a_batch_and_long_payloads(client):
    client.send(["hello", [1, 1], os.urandom(16), None, 0, 60.0])
    client.receive()
    size = 1 << 16
    view, data = ["uint8", 0, [size], [1]], os.urandom(size)
    zeros = call("zeros", [], {"shape": [size], "dtype": "uint8"}, [], [1])
    first, second = ["command", 1, 0, False, [], zeros], ["command", 2, 0, True, [], ["noop"]]
    client.send(["batch", [first, first, ["ack", 0], second]])
    assert client.receive() == (["reply", 2, ["done"]], b"")
    client.send(["command", 3, 2, False, [], ["write", 1, view]], data, apart=True)
    client.send(["command", 4, 2, True, [], ["read", 1, view]])
    assert client.receive() == (["reply", 4, ["data", "uint8"]], data)
