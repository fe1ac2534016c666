"""Moves bulk data in chunks, with a bounded number of them in flight."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

from teletensor import _host, _strides
from teletensor._errors import Error, ProtocolError, RemoteError
from teletensor._link import aside, shared
from teletensor._link.session import Pending
from teletensor_protocol import codec, copying
from teletensor_protocol import messages as m
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import creation
from teletensor_protocol.schema import MalformedError

if TYPE_CHECKING:
    from teletensor._backing import Backing
    from teletensor._dense import Dense
    from teletensor._device import Device

T = TypeVar("T")

# A tensor, and the array that it is to be filled from or read into.
Pair: TypeAlias = "tuple[Dense, HostArray]"
# A part of such a pair, and the shared memory that it is to go through, if any.
Chunk: TypeAlias = "tuple[Dense, HostArray, shared.Slot | None]"

SMALL_BYTES = 1 << 16  # Up to here, neither chunks nor shared memory are worth their cost.
_CHUNK_BYTES = 1 << 20
_FAST_BYTES_PER_SECOND = 200e6
_READ_AHEAD_BYTES = 16 << 20
_ASIDE_BYTES = 8 << 20  # Worth a thread, from which chunks can be sent with no copy.
_RELAY_BYTES = 32 << 20


def _cut(tensor: Dense, array: HostArray, nbytes: int) -> Iterator[Pair]:
    for key in _strides.blocks(array.shape, nbytes // tensor.layout.dtype.itemsize):
        yield tensor.index(key), array[key]


def _chunks(tensor: Dense, array: HostArray, fast_bytes: int = _CHUNK_BYTES) -> Iterator[Chunk]:
    """Chunks grow to `fast_bytes` once they are taken so fast that the timeout is no concern."""
    if tensor.layout.nbytes <= SMALL_BYTES:
        yield tensor, array, None  # Even if it is empty: it may have an error to raise.
        return
    copying.keep_freed_chunks()
    session, limit = tensor.storage.session, tensor.device._welcome.limits.payload
    memory = session.shared
    carried, start = -session.window, time.monotonic()
    for chunk, part in _cut(tensor, array, shared.SLOT_BYTES if memory else min(fast_bytes, limit)):
        if memory and (slot := memory.lease(chunk.layout.nbytes)):
            yield chunk, part, slot
        elif not memory and carried > _FAST_BYTES_PER_SECOND * (time.monotonic() - start):
            yield chunk, part, None
        else:
            yield from ((*pair, None) for pair in _cut(chunk, part, min(_CHUNK_BYTES, limit)))
        carried += chunk.layout.nbytes


def _chunks_to_read(tensor: Dense, array: HostArray) -> Iterator[Chunk]:
    """Longer ones cost us less. With encryption they would have the two ends take turns."""
    return _chunks(tensor, array, _CHUNK_BYTES * (1 if tensor.device._link.target.keys else 2))


def _interleave(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    return (item for turn in itertools.zip_longest(*streams) for item in turn if item is not None)


def blank(device: Device, shape: Shape, dtype: DType) -> Dense:
    return cast("Dense", device._create(creation.zeros, (), {"shape": shape, "dtype": dtype})[0])


def upload(parts: Sequence[tuple[Device, HostArray]], dtype: DType) -> list[Dense]:
    """To all of the devices at once, and into new storages: if cut short, it has no effect."""
    pairs = [(blank(device, data.shape, dtype), data) for device, data in parts]
    write(pairs)
    return [tensor for tensor, _ in pairs]


def write(pairs: Sequence[Pair]) -> None:
    """Fills each tensor from its array. Returns once the arrays are no longer needed."""
    steps = _interleave(itertools.starmap(_writing, pairs))
    by_socket = sum(x.layout.nbytes for x, _ in pairs if not x.storage.session.shared)
    if by_socket >= _ASIDE_BYTES and aside.is_interruptible():
        aside.exhaust(steps)
    else:
        for _ in steps:
            pass


def _writing(tensor: Dense, array: HostArray) -> Iterator[Dense]:
    link, session, number = tensor.device._link, tensor.storage.session, tensor.storage.id
    left = tensor.layout.nbytes
    for chunk, values, slot in _chunks(tensor, array) if left else ():
        layout = chunk.layout
        values = _host.convert(values, layout.dtype)
        left -= values.nbytes
        if slot:
            copying.copy(codec.decode_array(slot.data, layout.dtype, layout.shape), values, slot)
            link.submit(session, m.SharedWrite(number, layout, slot.offset), slot)
        else:
            # A chunk may have to be sent again, so it needs a copy of its own. Unless a window's
            # worth is to follow: it will then have run before the last of those can be sent.
            payload = codec.encode_array(values, copy=left < session.window)
            link.submit(session, m.Write(number, layout), payload)
        yield chunk


def relay(device: Device, source: Backing) -> Dense:
    """Copies between workers by way of the master, a part at a time."""
    dtype, _, shape, _ = source.layout
    tensor = blank(device, shape, dtype)
    for key in _strides.blocks(shape, _RELAY_BYTES // dtype.itemsize):
        write([(tensor.index(key), source.index(key).read())])
    return tensor


def read_small(tensor: Dense) -> HostArray:
    """The short way, for at most SMALL_BYTES."""
    device, storage = tensor.device, tensor.storage
    pending = device._send(storage.session, m.Read(storage.id, tensor.layout))
    device._link.round_trips += 1
    return _values(tensor, *device._receive(storage.session, pending, m.Data)).copy()


def _values(tensor: Dense, data: m.Data, payload: Frame) -> HostArray:
    dtype, _, shape, _ = tensor.layout
    try:
        if data.dtype != dtype:
            raise MalformedError(f"expected {dtype}, not {data.dtype}")
        return codec.decode_array(payload, dtype, shape)
    except MalformedError as error:
        raise ProtocolError(f"{tensor.device.address} sent the wrong data: {error}") from None


class _Read:
    """A chunk on its way into `out`."""

    def __init__(self, chunk: Dense, out: HostArray, slot: shared.Slot | None) -> None:
        self.chunk, self.out, self._slot = chunk, out, slot
        link, storage = chunk.device._link, chunk.storage
        self.pending = link.expect()
        request: m.Request = m.Read(storage.id, chunk.layout)
        if self._slot:
            request = m.SharedRead(storage.id, chunk.layout, self._slot.offset)
        elif out.nbytes >= codec.BULK_BYTES and out.flags.c_contiguous:
            self.pending.into = codec.encode_array(out, copy=False)
        link.submit(storage.session, request, self._slot, self.pending)

    def collect(self) -> None:
        chunk = self.chunk
        data, payload = chunk.device._receive(chunk.storage.session, self.pending, m.Data)
        values = _values(chunk, data, self._slot.data if self._slot else payload)
        if payload is not self.pending.into:
            copying.copy(self.out, values, self._slot)


def _downloading(pairs: Sequence[Pair]) -> Iterator[tuple[Dense, Pending | None]]:
    """Says what it is about to wait for: a chunk's reply, or with None, room to ask for it."""
    if pairs:
        pairs[0][0].device._link.round_trips += 1
    asked: deque[_Read] = deque()
    ahead = 0
    for chunk, out, slot in _interleave(itertools.starmap(_chunks_to_read, pairs)):
        yield chunk, None
        asked.append(_Read(chunk, out, slot))
        ahead += out.nbytes
        while ahead > _READ_AHEAD_BYTES:
            yield asked[0].chunk, asked[0].pending
            ahead -= asked[0].out.nbytes
            asked.popleft().collect()
    for read in asked:
        yield read.chunk, read.pending
    wait_for_all(read.collect for read in asked)


def download(pairs: Sequence[Pair]) -> None:
    """Fills each array from its tensor, from all of their workers at once, in one round trip."""
    for _ in _downloading(pairs):
        pass


async def download_async(pairs: Sequence[Pair]) -> None:
    import asyncio

    for chunk, pending in _downloading(pairs):
        await chunk.device._link.wait_async(chunk.storage.session, pending)
        if pending is not None:
            await asyncio.sleep(0)  # Other tasks get their turn even if we never have to wait.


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
