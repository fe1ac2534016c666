"""Messages to frames and back.

A frame is a 4-byte header length, the header in msgpack, and raw data. One message is always one
ZeroMQ frame, so an interrupted sender can never leave half of one behind.
"""

import math
import struct
import sys
import typing
from typing import Any, TypeAlias

import msgpack
import numpy as np
import numpy.typing as npt

from teletensor_protocol import dtypes, limits, schema
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Shape
from teletensor_protocol.schema import MalformedError

if sys.byteorder != "little":
    raise ImportError("teletensor needs a little-endian machine")

Frame: TypeAlias = bytes | memoryview
HostArray: TypeAlias = npt.NDArray[Any]

_LENGTH = struct.Struct("<I")
_SHORT_BYTES = 512  # So few can announce less than a megabyte.
_TAGS = {
    record: schema.tag(record)
    for union in (m.ToWorker, m.ToMaster, m.Request, m.Result)
    for record in typing.get_args(union)
}
_parse_to_worker = schema.parser(m.ToWorker)
_parse_to_master = schema.parser(m.ToMaster)
_parse_signature = schema.parser(m.Signature)


def pack(value: object) -> bytes:
    packer = msgpack.Packer(default=dtypes.NAMES.__getitem__, buf_size=512)  # type: ignore[call-arg]
    return packer.pack(value)


def unpack(data: Frame) -> Any:
    # msgpack allocates an array at the length that it announces, and arrays nest. So long data is
    # first walked without building anything, which finds lengths that nothing backs up.
    longest = min(len(data), limits.MAX_LIST_LENGTH)
    try:
        if longest > _SHORT_BYTES:
            walker = msgpack.Unpacker(max_buffer_size=len(data))
            walker.feed(data)
            walker.skip()
        return msgpack.unpackb(data, use_list=False, max_array_len=longest, max_map_len=64)
    except (ValueError, msgpack.UnpackException) as error:
        raise MalformedError(f"bad msgpack: {str(error) or type(error).__name__}") from None


def encode(message: m.ToWorker | m.ToMaster, payload: HostArray | None = None) -> Frame:
    """The frame owns a row-major copy of `payload`, which may have any strides."""
    fields: tuple[Any, ...] = message
    if type(message) is m.Command or type(message) is m.Reply or type(message) is m.Chunk:
        body = message[-1]
        fields = (*message[:-1], (_TAGS[type(body)], *body))
    header = pack((_TAGS[type(message)], *fields))
    if len(header) > limits.MAX_HEADER_BYTES:
        raise ValueError(f"a message of {len(header)} bytes is over {limits.MAX_HEADER_BYTES}")
    head = _LENGTH.pack(len(header)) + header
    if payload is None:
        return head
    if payload.nbytes < 1 << 14:
        return head + payload.tobytes()
    frame = np.empty(len(head) + payload.nbytes, np.uint8)
    frame.data[: len(head)] = head
    np.ndarray(payload.shape, payload.dtype, frame, len(head))[...] = payload
    return frame.data


def _split(frame: Frame) -> tuple[Any, Frame]:
    if len(frame) < _LENGTH.size:
        raise MalformedError("a frame is shorter than its length field")
    (length,) = _LENGTH.unpack_from(frame)
    end = _LENGTH.size + length
    if length > limits.MAX_HEADER_BYTES or not 0 <= len(frame) - end <= limits.MAX_PAYLOAD_BYTES:
        raise MalformedError(f"a header of {length} bytes does not fit a frame of {len(frame)}")
    return unpack(frame[_LENGTH.size : end]), frame[end:]


def decode_to_worker(frame: Frame) -> tuple[m.ToWorker, Frame]:
    """Returns the message and its payload, or raises MalformedError."""
    header, payload = _split(frame)
    message = _parse_to_worker(header)
    if type(message) is m.Hello and len(message.session) > limits.MAX_SECRET_BYTES:
        # Any answer to a hello repeats its key, and must fit in a header too.
        raise MalformedError(f"a session key has at most {limits.MAX_SECRET_BYTES} bytes")
    return message, payload


def decode_to_master(frame: Frame) -> tuple[m.ToMaster, Frame]:
    """Returns the message and its payload, or raises MalformedError."""
    header, payload = _split(frame)
    return _parse_to_master(header), payload


def decode_signature(data: bytes) -> m.Signature:
    return typing.cast(m.Signature, _parse_signature(unpack(data)))


def decode_array(data: Frame, dtype: dtypes.DType, shape: Shape) -> HostArray:
    """A payload, or a scalar's bits, as an array that shares its memory."""
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise MalformedError(f"{len(data)} bytes are not {dtype} of shape {shape}")
    return np.ndarray(shape, dtype, data)
