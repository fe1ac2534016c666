"""Moves bulk data in chunks, with a bounded number of them in flight."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from teletensor import _host, _strides
from teletensor._errors import Error, ProtocolError, RemoteError
from teletensor._link.session import Pending
from teletensor._strides import Key
from teletensor_protocol import codec
from teletensor_protocol import messages as m
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import creation
from teletensor_protocol.schema import MalformedError

if TYPE_CHECKING:
    from teletensor._backing import Backing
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


def blank(device: Device, shape: Shape, dtype: DType) -> Dense:
    return cast("Dense", device._create(creation.zeros, (), {"shape": shape, "dtype": dtype})[0])


def _write(pairs: Sequence[tuple[Dense, HostArray]]) -> None:
    streams = (zip(itertools.repeat(pair), _chunks(pair[0])) for pair in pairs)
    for (tensor, data), key in _interleave(streams):
        chunk = _host.convert(data[(*key, ...)], tensor.layout.dtype)
        request = m.Write(tensor.storage.id, _strides.index(tensor.layout, key))
        tensor.device._link.submit(tensor.storage.session, request, chunk)


def upload(parts: Sequence[tuple[Device, HostArray]], dtype: DType) -> list[Dense]:
    """To all of the devices at once, and into new storages: if cut short, it has no effect."""
    pairs = [(blank(device, data.shape, dtype), data) for device, data in parts]
    _write(pairs)
    return [tensor for tensor, _ in pairs]


def relay(device: Device, source: Backing) -> Dense:
    """Copies between workers by way of the master, a part at a time."""
    dtype, _, shape, _ = source.layout
    tensor = blank(device, shape, dtype)
    for key in _strides.blocks(shape, _RELAY_BYTES // dtype.itemsize):
        _write([(tensor.index(key), source.index(key).read())])
    return tensor


def _reads(tensor: Dense, out: HostArray) -> Iterator[tuple[Dense, HostArray]]:
    if out.nbytes <= _CHUNK_BYTES // 16:
        yield tensor, out  # Even if it is empty: it may have an error to raise.
    else:
        yield from ((tensor.index(key), out[key]) for key in _chunks(tensor))


def _interleave(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    return (item for turn in itertools.zip_longest(*streams) for item in turn if item is not None)


def download(pairs: Sequence[tuple[Dense, HostArray]]) -> None:
    """Fills each array from its tensor, from all of their workers at once, in one round trip."""
    pairs[0][0].device._link.round_trips += 1
    asked: deque[Callable[[], int]] = deque()
    ahead = 0
    for part, out in _interleave(itertools.starmap(_reads, pairs)):
        pending = part.device._send(part.storage.session, m.Read(part.storage.id, part.layout))
        asked.append(functools.partial(_collect, part, out, pending))
        ahead += out.nbytes
        while ahead > _READ_AHEAD_BYTES:
            ahead -= asked.popleft()()
    wait_for_all(asked)


def wait_for_all(waits: Iterable[Callable[[], T]]) -> list[T]:
    """Raises the first failure only after the rest, since one op may have failed on many shards."""
    results, remaining = [], iter(waits)
    try:
        for wait in remaining:
            results.append(wait())
    except RemoteError:
        for wait in remaining:
            with contextlib.suppress(Error):
                wait()
        raise
    return results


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
