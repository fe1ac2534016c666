"""Moves bulk data in chunks, with a bounded number of them in flight."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from teletensor import _host, _strides
from teletensor._backing import Backing, Key
from teletensor._errors import ProtocolError
from teletensor._link.session import Pending
from teletensor_protocol import codec
from teletensor_protocol import messages as m
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import creation
from teletensor_protocol.schema import MalformedError

if TYPE_CHECKING:
    from teletensor._dense import Dense
    from teletensor._device import Device

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20
_READ_AHEAD_BYTES = 16 << 20
_RELAY_BYTES = 32 << 20


def _chunks(tensor: Dense) -> Iterator[Key]:
    dtype, _, shape, _ = tensor.layout
    chunk_bytes = min(_CHUNK_BYTES, tensor.device._welcome.limits.payload)
    return _strides.blocks(shape, chunk_bytes // dtype.itemsize)


def _blank(device: Device, shape: Shape, dtype: DType) -> Dense:
    return cast("Dense", device._create(creation.zeros, (), {"shape": shape, "dtype": dtype})[0])


def _write(tensor: Dense, data: HostArray) -> None:
    storage = tensor.storage
    for key in _chunks(tensor):
        chunk = _host.convert(data[(*key, ...)], tensor.layout.dtype)
        request = m.Write(storage.id, _strides.index(tensor.layout, key))
        tensor.device._link.submit(storage.session, request, chunk)


def upload(device: Device, data: HostArray, dtype: DType) -> Dense:
    """Always into a new storage, so that an upload which is cut short has no effect."""
    tensor = _blank(device, data.shape, dtype)
    _write(tensor, data)
    return tensor


def relay(device: Device, source: Backing) -> Dense:
    """Copies between workers by way of the master, a part at a time."""
    dtype, _, shape, _ = source.layout
    tensor = _blank(device, shape, dtype)
    for key in _strides.blocks(shape, _RELAY_BYTES // dtype.itemsize):
        _write(tensor.index(key), source.index(key).read())
    return tensor


def _reads(tensor: Dense, out: HostArray) -> Iterator[tuple[Dense, HostArray]]:
    if out.nbytes <= _CHUNK_BYTES // 16:
        yield tensor, out  # Even if it is empty: it may have an error to raise.
    else:
        yield from ((tensor.index(key), out[key]) for key in _chunks(tensor))


def _interleave(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    return (item for turn in itertools.zip_longest(*streams) for item in turn if item is not None)


def download(tensors: Sequence[Dense]) -> list[HostArray]:
    """Reads from all of the tensors' workers at once, in one round trip to each."""
    arrays = [np.empty(tensor.layout.shape, tensor.layout.dtype) for tensor in tensors]
    for link in {tensor.device._link for tensor in tensors}:
        link.round_trips += 1
    asked: deque[tuple[Dense, HostArray, Pending]] = deque()
    ahead = 0
    for part, out in _interleave(map(_reads, tensors, arrays)):
        request = m.Read(part.storage.id, part.layout)
        asked.append((part, out, part.device._send(part.storage.session, request)))
        ahead += out.nbytes
        while ahead > _READ_AHEAD_BYTES:
            ahead -= _collect(*asked.popleft())
    while asked:
        _collect(*asked.popleft())
    return arrays


def _collect(part: Dense, out: HostArray, pending: Pending) -> int:
    device = part.device
    data, payload = device._receive(part.storage.session, pending, m.Data)
    try:
        if data.dtype != out.dtype:
            raise MalformedError(f"expected {out.dtype}, not {data.dtype}")
        out[...] = codec.decode_array(payload, out.dtype, out.shape)
    except MalformedError as error:
        raise ProtocolError(f"{device.address} sent the wrong data: {error}") from None
    return out.nbytes
