"""Messages to frames and back.

A frame is a 4-byte header length, the header in msgpack, and raw data. Long data travels as a
second frame instead, so that neither end has to copy it in order to join or to part the two.
"""

import math
import operator
import struct
import sys
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgpack
import numpy as np
import numpy.typing as npt

from teletensor_protocol import capabilities, dtypes, limits, schema, shortcuts
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Shape
from teletensor_protocol.schema import MalformedError

if sys.byteorder != "little":
    raise ImportError("teletensor needs a little-endian machine")

Frame: TypeAlias = bytes | memoryview
Header: TypeAlias = Any  # As it comes from msgpack, with nothing checked.
HostArray: TypeAlias = npt.NDArray[Any]


@dataclass(slots=True)
class Bulk:
    """A message in two frames."""

    head: Frame
    payload: Frame

    def __len__(self) -> int:
        return len(self.head) + len(self.payload)


Packet: TypeAlias = Frame | Bulk

BULK_BYTES = 1 << 16  # A shorter payload is cheaper to copy than to send apart.
_LENGTH = struct.Struct("<I")
_BATCH_START = b"\x92\xa5batch\xdd"  # In msgpack: ["batch", [ with a 32-bit length to follow.
_SHORT_BYTES = 512  # So few can announce less than a megabyte.
BATCH_OVERHEAD = _LENGTH.size + len(_BATCH_START) + 4  # What a batch has besides its messages.
_header_of = operator.itemgetter(slice(_LENGTH.size, None))
_TAGS = {
    record: schema.tag(record)
    for union in (m.ToWorker, m.ToMaster, m.Request, m.Result)
    for record in typing.get_args(union)
}
_idle_packers: list[msgpack.Packer] = []  # They are slow to make, and not for two threads at once.
_parse_to_worker = schema.parser(m.ToWorker)
_parse_to_master = schema.parser(m.ToMaster)
_parse_batched = schema.parser(m.Command | m.Ack)
_parse_signature = schema.parser(m.Signature)


def _new_packer() -> msgpack.Packer:
    return msgpack.Packer(default=dtypes.NAMES.__getitem__, buf_size=512)  # type: ignore[call-arg]


def pack(value: object) -> bytes:
    return _new_packer().pack(value)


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


def _frame(fields: tuple[object, ...]) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = _new_packer()
    header = packer.pack(fields)
    _idle_packers.append(packer)
    if (length := len(header)) > limits.MAX_HEADER_BYTES:
        raise ValueError(f"a message of {length} bytes is over {limits.MAX_HEADER_BYTES}")
    return _LENGTH.pack(length) + header


def encode(message: m.ToWorker | m.ToMaster) -> bytes:
    if type(message) is m.Batch:
        return join([encode(each) for each in message.messages])
    fields: tuple[Any, ...] = message
    if type(message) is m.Reply or type(message) is m.Command or type(message) is m.Chunk:
        body = message[-1]
        fields = (*message[:-1], (_TAGS[type(body)], *body))
    return _frame((_TAGS[type(message)], *fields))


def encode_command(
    seq: int, ack: int, wants_reply: bool, freed: Sequence[int], request: m.Request
) -> bytes:
    """`encode` of a Command, in half the time."""
    return _frame(("command", seq, ack, wants_reply, freed, (_TAGS[type(request)], *request)))


def encode_commands(first: int, ack: int, requests: Sequence[m.Request]) -> list[bytes]:
    """For a run that wants no replies and frees nothing. The caller checks their lengths."""
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = _new_packer()
    frames = []
    for seq, request in enumerate(requests, first):
        header = packer.pack(("command", seq, ack, False, (), (_TAGS[type(request)], *request)))
        frames.append(_LENGTH.pack(len(header)) + header)
    _idle_packers.append(packer)
    return frames


def encode_reply(seq: int, result: m.Result, payload: Frame) -> Packet:
    """As good as `attach` to the `encode` of a Reply, in less time."""
    if type(result) is not m.Data and type(result) is not m.Done:
        return attach(_frame(("reply", seq, (_TAGS[type(result)], *result))), payload)
    if len(payload) < BULK_BYTES:
        return shortcuts.encode_plain_reply(seq, result, payload)
    return Bulk(shortcuts.encode_plain_reply(seq, result, b""), payload)


def join(frames: Sequence[bytes]) -> bytes:
    """`encode` of a Batch, from its encoded messages, which have no payloads."""
    header = b"".join([_BATCH_START, len(frames).to_bytes(4, "big"), *map(_header_of, frames)])
    return _LENGTH.pack(len(header)) + header


def encode_array(array: HostArray, *, copy: bool) -> Frame:
    """The elements in row-major order. Without `copy` it shares their memory where it can."""
    if copy and array.nbytes < BULK_BYTES:
        return array.tobytes()
    return np.array(array, copy=copy or None, order="C").reshape(-1).view(np.uint8).data


def attach(head: bytes, payload: Frame) -> Packet:
    """Gives an encoded message its payload, which must not change afterwards."""
    return head + payload if len(payload) < BULK_BYTES else Bulk(head, payload)


def split(packet: Packet) -> tuple[Header, Frame]:
    """The header and the payload. Raises MalformedError."""
    if isinstance(packet, Bulk):
        header, rest = split(packet.head)
        if rest or len(packet.payload) > limits.MAX_PAYLOAD_BYTES:
            raise MalformedError("a message has two payloads, or one that is too long")
        return header, packet.payload
    size = len(packet)
    if size < 4:
        raise MalformedError("a frame is shorter than its length field")
    end = 4 + _LENGTH.unpack_from(packet)[0]
    if end <= size <= _SHORT_BYTES:  # The usual case, for which msgpack's own limits will do.
        try:
            return msgpack.unpackb(packet[4:end], use_list=False, max_map_len=64), packet[end:]
        except (ValueError, msgpack.UnpackException):
            pass
    if end - 4 > limits.MAX_HEADER_BYTES or not 0 <= size - end <= limits.MAX_PAYLOAD_BYTES:
        raise MalformedError(f"a header of {end - 4} bytes does not fit a frame of {size}")
    return unpack(packet[4:end]), packet[end:]


def _known(header: Header) -> Header:
    """Puts `Unknown` in the place of a request that we lack."""
    match header:
        case ("command", seq, ack, wants_reply, freed, (str(name), *_), *_) if (
            name not in capabilities.REQUESTS and name != "unknown"
        ):
            return "command", seq, ack, wants_reply, freed, ("unknown", name)
    return header


def decode_to_worker(packet: Packet) -> tuple[m.ToWorker, Frame]:
    """Returns the message and its payload, or raises MalformedError."""
    header, payload = split(packet)
    return parse_to_worker(header), payload


def parse_to_worker(header: Header) -> m.ToWorker:
    match header:
        case ("batch", tuple(parts)):
            return m.Batch(
                tuple([shortcuts.command(p) or _parse_batched(_known(p)) for p in parts])
            )
    message: m.ToWorker = shortcuts.command(header) or _parse_to_worker(_known(header))
    if type(message) is m.Hello and len(message.session) > limits.MAX_SECRET_BYTES:
        # Any answer to a hello repeats its key, and must fit in a header too.
        raise MalformedError(f"a session key has at most {limits.MAX_SECRET_BYTES} bytes")
    return message


def parse_command(header: Header) -> m.Command:
    """For a header that starts with "command"."""
    return shortcuts.command(header) or _parse_batched(_known(header))


def decode_to_master(packet: Packet) -> tuple[m.ToMaster, Frame]:
    """Returns the message and its payload, or raises MalformedError."""
    if type(packet) is bytes and (plain := shortcuts.decode_plain_reply(packet)):
        return plain
    header, payload = split(packet)
    return shortcuts.reply(header) or _parse_to_master(header), payload


def decode_signature(data: bytes) -> m.Signature:
    return typing.cast(m.Signature, _parse_signature(unpack(data)))


def decode_array(data: Frame, dtype: dtypes.DType, shape: Shape) -> HostArray:
    """A payload, or a scalar's bits, as an array that shares its memory."""
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise MalformedError(f"{len(data)} bytes are not {dtype} of shape {shape}")
    return np.ndarray(shape, dtype, data)
