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

from teletensor._base import striding
from teletensor._base.errors import Error, RemoteError, RemoteFileNotFoundError, RemoteValueError
from teletensor._client import transfers
from teletensor._core.backing import Backing
from teletensor._core.dense import Dense
from teletensor._core.device import Device
from teletensor._core.dispatch import placement, wrap
from teletensor._files.handle import Handle
from teletensor._files.parts import BLOCK_BYTES
from teletensor._files.pipeline import Pipeline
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
        with Pipeline(progress) as pipeline:
            for section in sections:
                if isinstance(section.content, bytes):
                    _write_header(first, section, section.content, pipeline)
                else:
                    _write_tensor(handles, section, tensors[section.content], pipeline)
        transfers.wait_for_all(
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


def _write_header(handle: Handle, section: Section, header: bytes, pipeline: Pipeline) -> None:
    for at in range(0, len(header), _HEADER_BYTES):
        data = header[at : at + _HEADER_BYTES]
        request = files.WriteFileHeader(handle.number, section.member, section.offset + at, data)
        pipeline.ask(handle.device, handle.session, request)


def _write_tensor(
    handles: Mapping[Device, Handle], section: Section, data: Backing, pipeline: Pipeline
) -> None:
    def steps(run: Backing, offset: int) -> Iterator[None]:
        dtype, _, shape, _ = run.layout
        for turn, key in enumerate(striding.blocks(shape, BLOCK_BYTES // dtype.itemsize)):
            block = run.index(key)
            # A zip archive has one writer. Otherwise those who have parts of a block take turns.
            holders = list(handles)[:1] if section.member else [p.device for p in block.parts]
            handle = handles[cast(Device, holders[turn % len(holders)])]
            whole = cast(Dense, cuts.on(wrap(block), handle.device)._data)
            request = files.WriteFile(
                handle.number, section.member, offset, whole.storage.id, whole.layout
            )
            pipeline.ask(handle.device, handle.session, request, block.nbytes)
            offset += block.nbytes
            yield

    streams, offset = [], section.offset
    for run in data.parts if data.sharded_dim == 0 and not section.member else [data]:
        streams.append(steps(run, offset))
        offset += run.nbytes
    pipeline.take_turns(streams, len(handles))
