"""Saves to the workers' own disks.

The first worker creates a draft under a random name. The others look for that name, which is how we
know that they share its folder. Each writes whole runs of the file, and the first commits last.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from teletensor import _strides, _transfer
from teletensor._backing import Backing
from teletensor._dense import Dense
from teletensor._device import Device
from teletensor._dispatch import placement, wrap
from teletensor._errors import Error, RemoteError, RemoteFileNotFoundError, RemoteValueError
from teletensor._files.flight import Flight
from teletensor._files.handle import Handle
from teletensor._files.parts import BLOCK_BYTES
from teletensor._files.progress import Progress
from teletensor._sharded import cuts
from teletensor_protocol import messages as m
from teletensor_protocol.formats.common import Section
from teletensor_protocol.messages import files

_HEADER_BYTES = 1 << 19  # For one message.


def save(
    path: str, sections: Sequence[Section], tensors: Mapping[str, Backing], progress: Progress
) -> None:
    parts = [part for data in tensors.values() for part in cast("Sequence[Dense]", data.parts)]
    sessions = {part.device: part.storage.session for part in parts}
    devices = list(sessions) or [cast(Device, placement(None))]
    handles = {device: Handle(device, sessions.get(device)) for device in devices}
    first, *others = handles.values()
    try:
        _begin(path, _size(sections, tensors), first, others)
        with Flight(progress) as flight:
            for section in sections:
                if isinstance(section.content, bytes):
                    _write_header(first, section, section.content, flight)
                else:
                    _write_tensor(handles, section, tensors[section.content], flight)
        _transfer.wait_for_all(
            [each.send(files.CommitFile(each.number), m.Done) for each in others]
        )
        first.ask(files.CommitFile(first.number), m.Done)
    except BaseException as error:
        for handle in handles.values():
            handle.close()
        if isinstance(error, RemoteError):  # They are answering, so see the draft gone first.
            with contextlib.suppress(Error):
                first.ask(m.Noop(), m.Done)
        raise


def _size(sections: Sequence[Section], tensors: Mapping[str, Backing]) -> int:
    if not sections or sections[-1].member:
        return 0
    _, offset, last = sections[-1]
    return offset + (len(last) if isinstance(last, bytes) else tensors[last].nbytes)


def _begin(path: str, size: int, first: Handle, others: Sequence[Handle]) -> None:
    token = secrets.token_bytes(files.TOKEN_BYTES) if others else b""
    first.ask(files.CreateFile(first.number, os.fsencode(path), size, token), m.Done)
    for other in others:
        try:
            other.ask(files.JoinFile(other.number, os.fsencode(path), token), m.Done)
        except RemoteFileNotFoundError:
            raise RemoteValueError(
                f"save: {path} would hold data from several workers, so they need a shared folder, "
                f"and {other.device.address} does not see what {first.device.address} writes "
                "there. Save each of x.shards as a part file, or leave out remote=True"
            ) from None


def _write_header(handle: Handle, section: Section, header: bytes, flight: Flight) -> None:
    for at in range(0, len(header), _HEADER_BYTES):
        data = header[at : at + _HEADER_BYTES]
        request = files.WriteFileHeader(handle.number, section.member, section.offset + at, data)
        flight.ask(handle.device, handle.session, request)


def _write_tensor(
    handles: Mapping[Device, Handle], section: Section, data: Backing, flight: Flight
) -> None:
    def steps(run: Backing, offset: int) -> Iterator[None]:
        dtype, _, shape, _ = run.layout
        for turn, key in enumerate(_strides.blocks(shape, BLOCK_BYTES // dtype.itemsize)):
            block = run.index(key)
            # A zip archive has one writer. Otherwise those who have parts of a block take turns.
            holders = list(handles)[:1] if section.member else [p.device for p in block.parts]
            handle = handles[cast(Device, holders[turn % len(holders)])]
            whole = cast(Dense, cuts.on(wrap(block), handle.device)._data)
            request = files.WriteFile(
                handle.number, section.member, offset, whole.storage.id, whole.layout
            )
            flight.ask(handle.device, handle.session, request, block.nbytes)
            offset += block.nbytes
            yield

    streams, offset = [], section.offset
    for run in data.parts if data.sharded_dim == 0 and not section.member else [data]:
        streams.append(steps(run, offset))
        offset += run.nbytes
    flight.take_turns(streams, len(handles))
