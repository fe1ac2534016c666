"""Moves bulk data in chunks, with a bounded number of them in flight."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from teletensor._base import host
from teletensor._base.errors import Error, ProtocolError, RemoteError
from teletensor._client import aside, shared
from teletensor._client.session import Pending
from teletensor._client.view import StorageView
from teletensor_protocol import codec, copying
from teletensor_protocol import messages as m
from teletensor_protocol.blocks import blocks
from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.schema import MalformedError

T = TypeVar("T")

# A tensor, and the array that it is to be filled from or read into.
Pair: TypeAlias = "tuple[StorageView, HostArray]"
# A part of such a pair, and the shared memory that it is to go through, if any.
Chunk: TypeAlias = "tuple[StorageView, HostArray, shared.Slot | None]"
# For a chunk's reply, or with None, for room to ask for it.
Wait: TypeAlias = "tuple[StorageView, Pending | None]"

SMALL_BYTES = 1 << 16  # Up to here, neither chunks nor shared memory are worth their cost.
_CHUNK_BYTES = 1 << 20
_LONGEST_BYTES = max(_CHUNK_BYTES, shared.SLOT_BYTES)  # Of the chunks that we write.
_FAST_BYTES_PER_SECOND = 200e6
_READ_AHEAD_BYTES = 16 << 20
_ASIDE_BYTES = 8 << 20  # Worth a thread, from which chunks can be sent with no copy.


def _cut(tensor: StorageView, array: HostArray, nbytes: int) -> Iterator[Pair]:
    for key in blocks(array.shape, nbytes // tensor.layout.dtype.itemsize):
        yield tensor.index(key), array[key]


def _chunks(tensor: StorageView, array: HostArray, *, reading: bool = False) -> Iterable[Chunk]:
    if tensor.layout.nbytes <= SMALL_BYTES:
        return [(tensor, array, None)]  # Even if it is empty: it may have an error to raise.
    copying.keep_freed_chunks()
    if memory := tensor.storage.session.shared:
        return _in_slots(tensor, array, memory)
    # With encryption, longer chunks would have the two ends take turns.
    if reading and not tensor.device._link.target.keys:
        return _lengthening(tensor, array)
    return _for_socket(tensor, array)


def _for_socket(
    tensor: StorageView, array: HostArray, nbytes: int = _CHUNK_BYTES
) -> Iterator[Chunk]:
    for chunk, part in _cut(tensor, array, min(nbytes, tensor.device._welcome.limits.payload)):
        yield chunk, part, None


def _in_slots(
    tensor: StorageView, array: HostArray, memory: shared.SharedMemory
) -> Iterator[Chunk]:
    for chunk, part in _cut(tensor, array, shared.SLOT_BYTES):
        slot = memory.lease(chunk.layout.nbytes)
        yield from [(chunk, part, slot)] if slot else _for_socket(chunk, part)


def _lengthening(tensor: StorageView, array: HostArray) -> Iterator[Chunk]:
    """Long chunks cost less, but each must arrive within the timeout. So they wait for proof."""
    asked, start = 0, time.monotonic()
    for chunk, part, _ in _for_socket(tensor, array, 2 * _CHUNK_BYTES):
        is_fast = asked - _READ_AHEAD_BYTES > _FAST_BYTES_PER_SECOND * (time.monotonic() - start)
        yield from [(chunk, part, None)] if is_fast else _for_socket(chunk, part)
        asked += part.nbytes


def _interleave(streams: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for turn in itertools.zip_longest(*streams) for item in turn if item is not None)


def write(pairs: Sequence[Pair]) -> None:
    """Fills each tensor from its array. Returns once the arrays are no longer needed."""
    steps = _interleave(itertools.starmap(_writing, pairs))
    by_socket = sum(x.layout.nbytes for x, _ in pairs if not x.storage.session.shared)
    if by_socket >= _ASIDE_BYTES and aside.is_interruptible():
        aside.exhaust(steps)
    else:
        for _ in steps:
            pass


def _writing(tensor: StorageView, array: HostArray) -> Iterator[StorageView]:
    link, session, number = tensor.device._link, tensor.storage.session, tensor.storage.id
    left = tensor.layout.nbytes
    for chunk, values, slot in _chunks(tensor, array) if left else ():
        layout = chunk.layout
        values = host.convert(values, layout.dtype)
        left -= values.nbytes
        if slot:
            copying.copy(codec.decode_array(slot.data, layout.dtype, layout.shape), values, slot)
            link.submit(session, m.SharedWrite(number, layout, slot.offset), slot)
        else:
            # A chunk may have to be sent again, so it needs a copy of its own. Unless a window's
            # worth is to follow before the last chunk, which cannot be sent until this has run.
            payload = codec.encode_array(values, copy=left < session.window + _LONGEST_BYTES)
            link.submit(session, m.Write(number, layout), payload)
        yield chunk


def write_from(tensor: StorageView, fill: Callable[[HostArray], object]) -> Pending:
    """Has `fill` put a few MiB of values straight where they are sent from. The reply is `Done`."""
    link, session, number = tensor.device._link, tensor.storage.session, tensor.storage.id
    layout = tensor.layout
    copying.keep_freed_chunks()
    memory = session.shared if layout.nbytes > SMALL_BYTES else None
    if memory and (slot := memory.lease(layout.nbytes)):
        fill(codec.decode_array(slot.data, layout.dtype, layout.shape))
        pending = link.expect()
        link.submit(session, m.SharedWrite(number, layout, slot.offset), slot, pending)
        return pending
    fill(array := np.empty(layout.shape, layout.dtype))
    chunks, pending = list(_for_socket(tensor, array)), link.expect()
    for count, (chunk, values, _) in enumerate(chunks, 1):
        payload, reply = codec.encode_array(values, copy=False), count == len(chunks)
        link.submit(session, m.Write(number, chunk.layout), payload, pending if reply else None)
    return pending


def read_small(tensor: StorageView) -> HostArray:
    """The short way, for at most SMALL_BYTES."""
    device, session, link = tensor.device, tensor.storage.session, tensor.device._link
    pending = Pending(link.channel.clock)
    link.submit(session, tuple.__new__(m.Read, (tensor.storage.id, tensor.layout)), None, pending)
    link.round_trips += 1
    out = np.empty(tensor.layout.shape, tensor.layout.dtype)  # While the worker is busy.
    place = codec.encode_array(out, copy=False)
    assert isinstance(place, memoryview)
    data, payload = device._receive(session, pending, m.Data)
    if data.dtype is not out.dtype or len(payload) != len(place):
        return _values(tensor, data, payload).copy()
    place[:] = payload
    return out


def _values(tensor: StorageView, data: m.Data, payload: Frame) -> HostArray:
    dtype, _, shape, _ = tensor.layout
    try:
        if data.dtype != dtype:
            raise MalformedError(f"expected {dtype}, not {data.dtype}")
        return codec.decode_array(payload, dtype, shape)
    except MalformedError as error:
        raise ProtocolError(f"{tensor.device.address} sent the wrong data: {error}") from None


class _Read:
    """A chunk on its way into `out`."""

    def __init__(self, chunk: StorageView, out: HostArray, slot: shared.Slot | None) -> None:
        self.chunk, self.out, self._slot = chunk, out, slot
        link, storage = chunk.device._link, chunk.storage
        self.pending = link.expect()
        self.pending.slot = slot
        request: m.Request = m.Read(storage.id, chunk.layout)
        if self._slot:
            request = m.SharedRead(storage.id, chunk.layout, self._slot.offset)
        elif out.nbytes >= codec.BULK_BYTES and out.flags.c_contiguous:
            self.pending.into = codec.encode_array(out, copy=False)
        link.submit(storage.session, request, self._slot, self.pending)

    def collect(self) -> Iterator[Wait]:
        chunk = self.chunk
        yield chunk, self.pending
        data, payload = chunk.device._receive(chunk.storage.session, self.pending, m.Data)
        values = _values(chunk, data, self._slot.data if self._slot else payload)
        if payload is not self.pending.into:
            copying.copy(self.out, values, self._slot)


def _downloading(pairs: Sequence[Pair]) -> Iterator[Wait]:
    """It waits by itself, but says beforehand what for, so that a task can await that instead."""
    if pairs:
        pairs[0][0].device._link.round_trips += 1
    asked: deque[_Read] = deque()
    ahead = 0
    try:
        for chunk, out, slot in _interleave(_chunks(*pair, reading=True) for pair in pairs):
            yield chunk, None
            asked.append(_Read(chunk, out, slot))
            ahead += out.nbytes
            while ahead > _READ_AHEAD_BYTES:
                ahead -= asked[0].out.nbytes
                yield from asked.popleft().collect()
        while asked:
            yield from asked.popleft().collect()
    except RemoteError:
        for read in asked:  # One op may have failed on many shards, and is to be raised once.
            with contextlib.suppress(Error):
                yield from read.collect()
        raise


def download(pairs: Sequence[Pair]) -> None:
    """Fills each array from its tensor, from all of their workers at once, in one round trip."""
    for _ in _downloading(pairs):
        pass


async def download_async(pairs: Sequence[Pair]) -> None:
    import asyncio

    for step, (chunk, pending) in enumerate(_downloading(pairs), 1):
        await chunk.device._link.wait_async(chunk.storage.session, pending)
        if pending is not None or step % 64 == 0:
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
