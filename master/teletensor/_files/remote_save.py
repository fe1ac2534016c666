"""Saves to the workers' own disks.

The first worker creates a draft under a random name. The others look for that name, which is how we
know that they share its folder. Each writes whole runs of the file, and the first commits last.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

from teletensor._base.errors import Error, RemoteError, RemoteFileNotFoundError, RemoteValueError
from teletensor._client import transfers
from teletensor._core.backing import Backing
from teletensor._core.dense import Dense
from teletensor._core.device import Device
from teletensor._core.dispatch import placement, wrap
from teletensor._files.handle import Handle, check_format, is_first_release
from teletensor._files.parts import BLOCK_BYTES, content_of
from teletensor._files.pipeline import Pipeline
from teletensor._files.progress import Progress
from teletensor._sharded import moving
from teletensor_protocol import messages as m
from teletensor_protocol.blocks import blocks, runs
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Section
from teletensor_protocol.messages import files

_HEADER_BYTES = 1 << 19  # For one message.
_COMMIT_SECONDS = 0.25


def save(
    path: str,
    format: str,
    sections: Iterable[Section],
    tensors: Mapping[str, Backing],
    progress: Progress,
) -> None:
    parts = [part for data in tensors.values() for part in cast("Sequence[Dense]", data.parts)]
    sessions = {part.device: part.storage.session for part in parts}
    devices = list(sessions) or [cast(Device, placement(None))]
    if format == common.PARQUET:  # The master encodes it, so one worker will do.
        del devices[1:]
    check_format(devices, path)
    handles = {device: Handle(device, sessions.get(device)) for device in devices}
    first, *others = handles.values()
    try:
        _begin(path, _size(sections, tensors), first, others)
        with Pipeline(progress) as pipeline:
            for section in sections:
                if isinstance(section.content, bytes):
                    _write_header(first, section, section.content, pipeline)
                else:
                    data = content_of(section.content, tensors)
                    _write_tensor(handles, section, data, format == common.NPZ, pipeline)
        transfers.wait_for_all(
            [each.send(files.CommitFile(each.number), m.Done) for each in others]
        )
        _commit(first)
    except BaseException as error:
        for handle in handles.values():
            handle.close()
        if isinstance(error, RemoteError):  # They are answering, so see the draft gone first.
            with contextlib.suppress(Error):
                first.ask(m.Noop(), m.Done)
        raise


def _commit(creator: Handle) -> None:
    """Whatever this raises, the file does not change afterwards.

    The worker commits only within some time of its last answer, which was no later than our getting
    that answer. So once that time has passed here, a request that is still under way is harmless.
    """
    device = creator.device
    if is_first_release(device):
        creator.ask(files.CommitFile(creator.number), m.Done)
        return
    seconds = deadline = 0.0
    try:
        while not device._ask_count(creator.session, files.CommitFile(creator.number, seconds)):
            seconds = max(2 * seconds, _COMMIT_SECONDS)  # The link is slow, or the worker busy.
            deadline = time.monotonic() + seconds
    except RemoteError:
        raise
    except BaseException:
        time.sleep(max(deadline - time.monotonic(), 0))
        raise


def _size(sections: Iterable[Section], tensors: Mapping[str, Backing]) -> int:
    """Of a plain file whose sections are all known beforehand, and otherwise 0."""
    ends = (
        offset
        + (len(content) if isinstance(content, bytes) else content_of(content, tensors).nbytes)
        for member, offset, content in (sections if isinstance(sections, list) else ())
        if not member
    )
    return max(ends, default=0)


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
    for run in runs(len(header), _HEADER_BYTES):
        offset = section.offset + run.start
        request = files.WriteFileHeader(handle.number, section.member, offset, header[run])
        pipeline.ask(handle.device, handle.session, request)


def _write_tensor(
    handles: Mapping[Device, Handle],
    section: Section,
    data: Backing,
    is_zip: bool,
    pipeline: Pipeline,
) -> None:
    def steps(run: Backing, offset: int) -> Iterator[None]:
        dtype, _, shape, _ = run.layout
        for turn, key in enumerate(blocks(shape, BLOCK_BYTES // dtype.itemsize)):
            block = run.index(key)
            # A zip archive has one writer. Otherwise those who have parts of a block take turns.
            holders = list(handles)[:1] if is_zip else [p.device for p in block.parts]
            handle = handles[cast(Device, holders[turn % len(holders)])]
            whole = cast(Dense, moving.on(wrap(block), handle.device)._data)
            request = files.WriteFile(
                handle.number, section.member, offset, whole.storage.id, whole.layout
            )
            pipeline.ask(handle.device, handle.session, request, block.nbytes)
            offset += block.nbytes
            yield

    streams, offset = [], section.offset
    for run in data.parts if data.sharded_dim == 0 and not is_zip else [data]:
        streams.append(steps(run, offset))
        offset += run.nbytes
    pipeline.take_turns(streams, len(handles))
