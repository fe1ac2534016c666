"""Parses the few messages that small ops are made of, three times as fast as the schema does.

Each function returns what the schema would, or None to leave the header to the schema.
"""

from typing import Any

from teletensor_protocol import dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout

_new = tuple.__new__  # Makes a record in half the time that calling its class takes.
_DATA = {name: m.Data(dtype) for name, dtype in dtypes.BY_NAME.items()}


def command(header: Any) -> m.Command | None:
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
        case _:
            return None
    for number in integers:
        if type(number) is not int:
            return None
    return _new(m.Command, (seq, ack, wants, freed, request)) if type(wants) is bool else None


def reply(header: Any) -> m.Reply | None:
    match header:
        case ("reply", seq, ("data", name)) if (
            type(seq) is int and type(name) is str and name in _DATA
        ):
            return _new(m.Reply, (seq, _DATA[name]))
    return None
