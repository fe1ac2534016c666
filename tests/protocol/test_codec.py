import random
import struct
import types
import typing

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teletensor_protocol import codec, dtypes, limits, schema, shortcuts
from teletensor_protocol import messages as m
from teletensor_protocol.schema import MalformedError
from tests.fuzz.values import damaged
from tests.support.properties import seeded

DTYPES = st.sampled_from(dtypes.ALL)


def values_of(annotation):
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is int:
        return st.integers(-(2**63), 2**64 - 1)
    if annotation is float:
        return st.floats(allow_nan=False)
    if origin is np.dtype:
        return DTYPES
    if origin is tuple and args[-1] is Ellipsis:
        return st.lists(values_of(args[0]), max_size=4).map(tuple)
    if origin is tuple:
        return st.tuples(*map(values_of, args))
    if origin in (types.UnionType, typing.Union):
        return st.one_of(*map(values_of, args))
    if hasattr(annotation, "_fields"):
        return st.builds(annotation, *map(values_of, typing.get_type_hints(annotation).values()))
    return st.from_type(annotation)


def frame_of(header):
    packed = msgpack.packb(header)
    return struct.pack("<I", len(packed)) + packed


@seeded
@given(values_of(m.ToWorker), values_of(m.ToMaster))
def test_every_message_comes_back_with_its_types(down, up):
    assert repr(codec.decode_to_worker(codec.encode(down))) == repr((down, b""))
    assert repr(codec.decode_to_master(codec.encode(up))) == repr((up, b""))


@seeded
@given(DTYPES, st.binary(min_size=16, max_size=16))
def test_scalars_keep_their_dtype_and_bits(dtype, bits):
    scalar = m.Scalar(dtype, bits[: dtype.itemsize])
    reply, _ = codec.decode_to_master(codec.encode(m.Reply(1, scalar)))
    value = codec.decode_array(reply.result.bits, reply.result.dtype, ())
    assert (value.dtype, value.tobytes()) == (dtype, bits[: dtype.itemsize])


@seeded
@given(DTYPES, st.sampled_from([0, 3, 200]), st.sampled_from([1, -1, 2]))
def test_payloads_are_row_major_copies(dtype, size, step):
    array = (np.arange(size * 300) % 100).astype(dtype).reshape(size, 300).T[::step]
    head, expected = codec.encode(m.Reply(1, m.Data(dtype))), array.tobytes()
    frame = codec.attach(head, codec.encode_array(array, copy=True))
    array[...] = 0
    assert bytes(codec.decode_to_master(frame)[1]) == expected


@seeded
@given(values_of(m.ToWorker), st.data())
def test_a_damaged_frame_decodes_or_is_malformed(message, data):
    frame = bytearray(codec.encode(message))
    frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    try:
        decoded, _ = codec.decode_to_worker(bytes(frame))
    except MalformedError:
        return
    assert repr(codec.decode_to_worker(codec.encode(decoded))[0]) == repr(decoded)


@pytest.mark.parametrize(
    "usual",
    [
        ("command", 2, 1, False, (7,), ("call", b"signature", (1, b"bits"), (8,), 3)),
        ("command", 2, 1, True, (7,), ("read", 1, ("int8", 0, (2, 3), (3, 1)))),
        ("command", 2, 1, False, (7,), ("runprogram", 5, (1, 2), (0, 4), b"bits", 9, (8,), 3)),
        ("command", 2, 1, True, (7,), ("synchronize",)),
        ("reply", 2, ("scalar", "int64", bytes(8))),
    ],
)
def test_the_shortcuts_agree_with_the_schema(usual):
    rng, taken = random.Random(0), 0
    shortcut, parse = getattr(shortcuts, usual[0]), schema.parser(m.Command | m.Reply)
    for _ in range(1000):
        header = damaged(usual, rng)
        if (message := shortcut(header)) is not None:
            assert repr(message) == repr(parse(header))
            taken += 1
    assert 100 < taken < 900


@pytest.mark.parametrize("seq", [1, 300, 2**40])
@pytest.mark.parametrize("result", [m.Done(), *map(m.Data, dtypes.NAMES)], ids=str)
def test_a_plain_reply_is_msgpack_like_any_other(seq, result):
    frame, expected = codec.encode_reply(seq, result, b"data"), (m.Reply(seq, result), b"data")
    assert repr(shortcuts.decode_plain_reply(frame)) == repr(expected)
    assert codec.split(frame) == codec.split(codec.encode(m.Reply(seq, result)) + b"data")
    assert not any(shortcuts.decode_plain_reply(frame[:cut]) for cut in range(len(frame) - 4))


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        b"\xff\xff\xff\xff",
        frame_of(["dance"]),
        frame_of([[]]),
        frame_of({"ack": 1}),
        frame_of(["ack"]),
        frame_of(["ack", 1.0]),
        frame_of(["ack", True]),
        frame_of(["command", 1, 0, False, [], ["read", 1, ["object", 0, [], []]]]),
        frame_of(["command", 1, 0, False, [0] * (limits.MAX_LIST_LENGTH + 1), ["noop"]]),
        frame_of(["ack", 1]) + bytes(limits.MAX_PAYLOAD_BYTES + 1),
        frame_of(["batch", [["bye"]]]),
        frame_of(["batch", [["batch", []]]]),
        codec.Bulk(frame_of(["ack", 1]) + b"one", b"two"),
        codec.Bulk(frame_of(["ack", 1]), bytes(limits.MAX_PAYLOAD_BYTES + 1)),
    ],
    ids=lambda frame: repr(getattr(frame, "head", frame)[:30]),
)
def test_malformed_frames(frame):
    with pytest.raises(MalformedError):
        codec.decode_to_worker(frame)
