"""A version that this worker has committed, and how those on disk are found at the start."""

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from teletensor_protocol.messages import published as p
from teletensor_protocol.messages.status import Replication
from teletensor_worker.errors import FileError
from teletensor_worker.services.published import records
from teletensor_worker.services.published.disk import Files, RecordFile, StateDir
from teletensor_worker.services.published.snapshot import Snapshot

log = logging.getLogger(__name__)

_MAX_DAMAGE_CHARS = 1000


@dataclass(slots=True, eq=False)
class Entry:
    commitment: p.Commitment
    contents: p.Contents
    snapshot: Snapshot
    file: RecordFile | None
    strays: list[Files] = field(default_factory=list)  # What a damaged record may have led to.

    @property
    def version(self) -> p.Version:
        return self.commitment.version

    def replication(self, name: str) -> Replication:
        number, _, members, holders, _ = self.version
        owners = tuple(sorted(self.contents.owners()))
        return Replication(
            name, number, members[:holders], owners, not self.commitment.is_unreadable
        )

    def remove_files(self) -> None:
        """Frees its room on the disk at once. What is in memory can still be used."""
        if self.file:
            self.file.remove()
            self.file = None
        for files in filter(None, [self.snapshot.files, *self.strays]):
            files.remove(wait=True)

    def destroy(self) -> None:
        if self.file:
            self.file.remove()
        self.snapshot.destroy()
        while self.strays:
            self.strays.pop().drop()


class Restored(NamedTuple):
    key: str
    name: str  # Empty if the record is damaged.
    entry: Entry


def restore(disk: StateDir) -> list[Restored]:
    """Reads the records alone, oldest first. Data is loaded when a client first asks for it."""
    shared: dict[tuple[str, bytes], Files] = {}
    found = [_restore(disk, file, shared) for file in sorted(disk.found, key=lambda f: f.number)]
    damaged = {each.key for each in found if not each.name}
    for (key, _), files in shared.items():
        if key not in damaged:
            files.trim_log()
        elif files.log.is_ours:
            files.log_end = max(files.log_end, files.log.path.stat().st_size)
    disk.sweep(shared.values())
    return found


def _restore(disk: StateDir, file: RecordFile, shared: dict[tuple[str, bytes], Files]) -> Restored:
    key = file.key
    try:
        record = file.read()
    except FileError as error:
        log.error("%s", error)
        version = p.Version(file.number, file.id, (), 0, sweeps=False)
        commitment = p.Commitment(version, 0, file.is_settled, str(error)[:_MAX_DAMAGE_CHARS])
        strays = [shared.setdefault((key, each.id), each).hold() for each in disk.files_under(key)]
        return Restored(key, "", Entry(commitment, p.Contents((), ()), Snapshot(()), file, strays))

    snapshot, history, is_unreadable = Snapshot(()), record.history, False
    if record.data:
        base = history.base if history else file.id
        files = shared.setdefault((key, base), disk.files(key, base, exist=True)).hold()
        files.log_end = max(files.log_end, history.end if history else 0)
        snapshot = Snapshot((), files, record.data, history)
        try:
            files.data.check_size(record.data.nbytes)
        except FileError as error:
            log.error("%s", error)
            is_unreadable = True
    name, version, rank, contents = records.to_wire(record)
    commitment = p.Commitment(version, rank, file.is_settled, "", is_unreadable)
    return Restored(key, name, Entry(commitment, contents, snapshot, file))
