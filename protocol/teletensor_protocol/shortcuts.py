"""Parses the few messages that small ops are made of, three times as fast as the schema does.

Each function returns what the schema would, or None to leave the header to the schema.
"""

from teletensor_protocol import dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.programs import RunProgram

_new = tuple.__new__  # Makes a record in half the time that calling its class takes.
_DATA = {name: m.Data(dtype) for name, dtype in dtypes.BY_NAME.items()}
_SYNCHRONIZE, _DONE = m.Synchronize(), m.Done()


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
        case ("reply", seq, ("data", name)) if (
            type(seq) is int and type(name) is str and name in _DATA
        ):
            return _new(m.Reply, (seq, _DATA[name]))
        case ("reply", seq, ("done",)) if type(seq) is int:
            return _new(m.Reply, (seq, _DONE))
        case ("reply", seq, ("scalar", "int64", bits)) if type(seq) is int and type(bits) is bytes:
            return _new(m.Reply, (seq, _new(m.Scalar, (dtypes.int64, bits))))
    return None
