"""The few messages that small ops are made of, several times as fast as the schema has them.

Each function returns what the schema would, or None to leave the message to the schema.
"""

import msgpack

from teletensor_protocol import dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.programs import RunProgram

_new = tuple.__new__  # Makes a record in half the time that calling its class takes.
_DATA = {name: m.Data(dtype) for name, dtype in dtypes.BY_NAME.items()}
_SYNCHRONIZE, _DONE = m.Synchronize(), m.Done()


def _around_number(*result: str) -> tuple[bytes, bytes]:
    """A reply's frame before and after its number, which takes 8 bytes however small it is."""
    before, after = b"\x93\xa5reply\xcf", msgpack.packb(result)
    return (len(before) + 8 + len(after)).to_bytes(4, "little") + before, after


_AROUND_NUMBER: dict[m.Done | m.Data, tuple[bytes, bytes]] = {
    _DONE: _around_number("done"),
    **{data: _around_number("data", name) for name, data in _DATA.items()},
}
_RESULTS = {before + after: result for result, (before, after) in _AROUND_NUMBER.items()}


def encode_plain_reply(seq: int, result: m.Done | m.Data, payload: bytes | memoryview) -> bytes:
    before, after = _AROUND_NUMBER[result]
    return b"".join((before, seq.to_bytes(8), after, payload))


def decode_plain_reply(frame: bytes) -> tuple[m.Reply, bytes] | None:
    """It knows only what `encode_plain_reply` makes. It also returns the payload."""
    end = frame[0] + 4 if frame else 0
    if (result := _RESULTS.get(frame[:12] + frame[20:end])) is None:
        return None
    return _new(m.Reply, (int.from_bytes(frame[12:20]), result)), frame[end:]


def command(header: object) -> m.Command | None:
    request: m.Request
    match header:
        case ("command", seq, ack, wants, freed, ("call", signature, inputs, outputs, site)) if (
            type(freed) is type(inputs) is type(outputs) is tuple and type(signature) is bytes
        ):
            for operand in inputs:
                if type(operand) is not int and type(operand) is not bytes:
                    return None
            integers = (seq, ack, site, *freed, *outputs)
            request = _new(m.Call, (signature, inputs, outputs, site))
        case (
            "command",
            seq,
            ack,
            wants,
            freed,
            ("read", storage, (name, offset, shape, strides)),
        ) if (
            type(freed) is type(shape) is type(strides) is tuple
            and type(name) is str
            and name in _DATA
        ):
            integers = (seq, ack, storage, offset, *freed, *shape, *strides)
            layout = _new(Layout, (dtypes.BY_NAME[name], offset, shape, strides))
            request = _new(m.Read, (storage, layout))
        case ("command", seq, ack, wants, freed, ("runprogram", *fields)) if len(fields) == 7:
            program, inputs, offsets, numbers, seed, outputs, site = fields
            if not type(freed) is type(inputs) is type(offsets) is type(outputs) is tuple:
                return None
            if type(numbers) is not bytes:
                return None
            integers = (seq, ack, program, seed, site, *freed, *inputs, *offsets, *outputs)
            request = _new(RunProgram, fields)
        case ("command", seq, ack, wants, freed, ("synchronize",)) if type(freed) is tuple:
            integers, request = (seq, ack, *freed), _SYNCHRONIZE
        case _:
            return None
    for number in integers:
        if type(number) is not int:
            return None
    return _new(m.Command, (seq, ack, wants, freed, request)) if type(wants) is bool else None


def reply(header: object) -> m.Reply | None:
    match header:
        case ("reply", seq, ("scalar", "int64", bits)) if type(seq) is int and type(bits) is bytes:
            return _new(m.Reply, (seq, _new(m.Scalar, (dtypes.int64, bits))))
    return None
