"""Loads files from the workers' own disks.

A shard's worker reads its elements itself if it has the file. Otherwise one that does reads them,
a block at a time, and hands them over as in any copy between workers.
"""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from teletensor._base import striding
from teletensor._base.errors import RemoteFileNotFoundError
from teletensor._client import transfers
from teletensor._core import dense
from teletensor._core.backing import Placement
from teletensor._core.dense import Dense
from teletensor._core.device import Device
from teletensor._core.dispatch import wrap
from teletensor._files.handle import Handle, check_format
from teletensor._files.parts import BLOCK_BYTES, File, Task, no_match
from teletensor._files.pipeline import Pipeline
from teletensor._sharded.placement import ShardedDevice
from teletensor_protocol.formats import common, patterns
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import files


class FileSource:
    """The files of one load, on the workers of its placement."""

    def __init__(self, placement: Placement) -> None:
        self._devices = (
            placement.devices if isinstance(placement, ShardedDevice) else [cast(Device, placement)]
        )
        self._handles: dict[tuple[Device, Device], Handle] = {}  # By who reads, and for whom.

    def close(self) -> None:
        for handle in self._handles.values():
            handle.close()

    def describe(self, given: Sequence[str]) -> list[File]:
        return [self._describe(path) for each in given for path in self._expand(each)]

    def fill(self, tasks: Sequence[Task], pipeline: Pipeline) -> None:
        by_owner = defaultdict(list)
        for task in tasks:
            for share in task.shares:
                by_owner[share.target.device].append(task._replace(shares=[share]))
        streams = [self._steps(owner, own, pipeline) for owner, own in by_owner.items()]
        pipeline.take_turns(streams, len(streams))

    def _handle(self, reader: Device, owner: Device) -> Handle:
        if (reader, owner) not in self._handles:
            self._handles[reader, owner] = Handle(reader)
        return self._handles[reader, owner]

    def _expand(self, pattern: str) -> list[str]:
        if not patterns.is_pattern(pattern):
            return [pattern]
        paths: set[str] = set()
        for device in self._devices:
            found = files.FoundFiles((b"",), more=True)
            while found.more:
                request = files.FindFiles(os.fsencode(pattern), found.paths[-1])
                found = self._handle(device, device).ask(request, files.FoundFiles)
                paths.update(map(os.fsdecode, found.paths))
        if not paths:
            raise self._missing(f"{no_match(pattern)} {pattern!r}")
        return [pattern] if pattern in paths else sorted(paths)

    def _missing(self, what: str) -> Exception:
        workers = " or ".join(device.address for device in self._devices)
        return RemoteFileNotFoundError(f"load: {what} under the --data-dir of {workers}")

    def _describe(self, path: str) -> File:
        check_format(self._devices, path)
        handles = [self._handle(device, device) for device in self._devices]
        asked = [
            handle.send(
                files.OpenFile(handle.number, os.fsencode(path), b"", 0), files.FileContents
            )
            for handle in handles
        ]
        answers = transfers.wait_for_all(functools.partial(_unless_missing, each) for each in asked)
        found = {handle: got for handle, got in zip(handles, answers, strict=True) if got}
        if not found and common.format_of(path) is None:
            raise ValueError(f"{path}: {common.UNKNOWN_FORMAT}")
        if not found:
            raise self._missing(f"there is no file {path!r}")
        first, (stamp, digest, total, tensors) = next(iter(found.items()))
        for handle, contents in found.items():
            if contents.digest != digest:
                for each in (first, handle):  # It may be one file that has just been replaced.
                    again = files.OpenFile(each.number, os.fsencode(path), found[each].stamp, 0)
                    each.ask(again, files.FileContents)
                raise ValueError(
                    f"{path} is one file on {first.device.address} and another on "
                    f"{handle.device.address}; part files need names of their own"
                )
        while len(tensors) < total:
            request = files.OpenFile(first.number, os.fsencode(path), stamp, len(tensors))
            tensors += first.ask(request, files.FileContents).tensors
        stamps: dict[Device | None, bytes] = {h.device: c.stamp for h, c in found.items()}
        return File(path, {stored.name: stored for stored in tensors}, stamps)

    def _steps(self, owner: Device, tasks: list[Task], pipeline: Pipeline) -> Iterator[None]:
        """Asks for one more block of `owner`'s shards at each step."""
        opened = None
        for task in tasks:
            path, tensors, stamps = task.file
            reader = owner if owner in stamps else cast(Device, next(iter(stamps)))
            handle, name = self._handle(reader, owner), task.stored.name
            if opened is not task.file:
                opened = task.file
                again = files.OpenFile(
                    handle.number, os.fsencode(path), stamps[reader], len(tensors)
                )
                pipeline.ask(reader, handle.session, again, 0, files.FileContents)
            left = task.shares[0].target.nbytes
            for block, (meeting,) in task.blocks(BLOCK_BYTES):
                if meeting is not None:
                    target, key = meeting
                    _read(handle, name, striding.index(block, key), target, pipeline)
                    left -= target.nbytes
                    yield
                elif task.stored.compressed:
                    pipeline.ask(
                        reader, handle.session, files.SkipFile(handle.number, name, block.offset)
                    )
                    yield
                if not left:
                    break


def _unless_missing(answer: Callable[[], files.FileContents]) -> files.FileContents | None:
    try:
        return answer()
    except RemoteFileNotFoundError:
        return None


def _read(handle: Handle, name: str, source: Layout, target: Dense, pipeline: Pipeline) -> None:
    is_near = handle.device is target.device
    place = target if is_near else dense.blank(handle.device, source.shape, source.dtype)
    request = files.ReadFile(handle.number, name, source, place.storage.id, place.layout)
    pipeline.ask(handle.device, place.storage.session, request, target.nbytes if is_near else 0)
    if not is_near:
        wrap(target).copy_(wrap(target.device._adopt(place)))
        pipeline.follow(target)
