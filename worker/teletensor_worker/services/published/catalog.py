"""The versions that this worker has committed, by name.

A worker never learns by itself whether the other members have committed a version, so it keeps
every version until a client settles a later one or drops it.
"""

import logging
import secrets
from dataclasses import dataclass
from pathlib import Path

from teletensor_protocol import codec, limits
from teletensor_protocol.messages import published as p
from teletensor_protocol.messages.status import Replication
from teletensor_worker.errors import FileError, InvalidError, NoRoomError
from teletensor_worker.executor.plan import Planner
from teletensor_worker.runtime.memory import Allocator, Budget
from teletensor_worker.services.published import records
from teletensor_worker.services.published.changelog import Change
from teletensor_worker.services.published.disk import DiskFullError, RecordFile, StateDir, key_of
from teletensor_worker.services.published.entries import Entry, restore
from teletensor_worker.services.published.loader import Loader
from teletensor_worker.services.published.revisions import Heap, Revision
from teletensor_worker.services.published.snapshot import Snapshot
from teletensor_worker.services.published.turns import Turns

log = logging.getLogger(__name__)

_MAX_NAMES = 1 << 16
_MAX_LISTED = 32  # Commitments under one name. With a page, they must fit in a header.
_PAGE_BYTES = 256 << 10


@dataclass(slots=True)
class Claim:
    number: int
    id: bytes
    owner: object  # The session that may commit it, or None.


class Catalog:
    """One for the worker."""

    def __init__(self, planner: Planner, budget: Budget, state_dir: Path | None) -> None:
        self.planner = planner
        allocator = Allocator(planner.backend, budget, Budget("", limits.MAX_BYTES))
        self.heap = Heap(planner.backend, allocator)
        self.loader = Loader(self.heap)
        self.turns = Turns()
        self._disk = None if state_dir is None else StateDir(state_dir)
        self.id = self._disk.identity if self._disk else secrets.token_bytes(p.WORKER_ID_BYTES)
        # By key, since a damaged record does not tell its name. The oldest comes first.
        self._entries: dict[str, list[Entry]] = {}
        self._claims: dict[str, Claim] = {}
        self._names: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._replicated: dict[str, Replication] = {}
        if self._disk:
            self._restore(self._disk)

    def tidy(self) -> None:
        """For idle moments, on the serving thread."""
        self.loader.tidy()

    def summary(self) -> dict[str, int]:
        """The bytes held here under each name, in memory or still on disk. Safe on any thread."""
        return self._sizes.copy()

    def replicated(self) -> list[Replication]:
        """Safe on any thread."""
        return list(self._replicated.values())

    def look_up(self, name: str) -> p.NameList:
        return p.NameList(self.id, (self._state(name),), has_more=False)

    def page(self, after: str) -> p.NameList:
        names = sorted(name for name in self._names.values() if name > after)
        states, size = [], 0
        for name in names:
            if size >= _PAGE_BYTES:
                break
            states.append(self._state(name))
            size += len(codec.pack(states[-1]))
        return p.NameList(self.id, tuple(states), has_more=len(states) < len(names))

    def find(self, name: str, id: bytes) -> Entry | None:
        entries = self._entries.get(key_of(name), ())
        entry = next((each for each in entries if each.version.id == id), None)
        if entry and entry.commitment.damage:
            raise FileError(entry.commitment.damage)
        return entry

    def hold(self, name: str) -> list[Entry]:
        """The versions in memory, which outlast their removal. The caller must destroy them."""
        return [
            Entry(entry.commitment, entry.contents, alias, None)
            for entry in self._entries.get(key_of(name), ())
            if not entry.commitment.damage and (alias := entry.snapshot.alias())
        ]

    def load(self, name: str, entry: Entry) -> bool:
        """Returns whether all of it is in memory. If not, call it again."""
        is_unreadable = False
        try:
            return self.loader.step(entry.snapshot)
        except FileError:
            is_unreadable = True
            raise
        finally:
            if is_unreadable != entry.commitment.is_unreadable and entry.file:
                entry.commitment = entry.commitment._replace(is_unreadable=is_unreadable)
                self._note_change(key_of(name))

    def draft(self, name: str, id: bytes, parts: list[Revision]) -> Snapshot:
        """Takes over the parts."""
        if self._disk is None:
            return Snapshot(parts)
        files = self._disk.files(key_of(name), id, exist=False)
        return Snapshot(parts).writing(self.heap, files.hold())

    def draft_change(
        self, name: str, id: bytes, parts: list[Revision], base: Snapshot, entry: list[Change]
    ) -> Snapshot:
        """Likewise. An old release leaves a log alone, so the folder's format can wait."""
        return Snapshot(parts).logging(self.heap, base, entry) or self.draft(name, id, parts)

    def claim(self, name: str, claim: Claim) -> bool:
        """Ends any earlier claim. A claim is remembered after it ends, to refuse lower ones."""
        if claim.number <= self._state(name).highest:
            return False
        key = key_of(name)
        self._claims.pop(key, None)
        self._claims[key] = claim
        if len(self._claims) > _MAX_NAMES:
            del self._claims[next(iter(self._claims))]
        return True

    def withdraw(self, name: str, id: bytes, owner: object) -> None:
        claim = self._claims.get(key_of(name))
        if claim and claim.id == id and claim.owner is owner:
            claim.owner = None

    def withdraw_all(self, owner: object) -> None:
        for claim in self._claims.values():
            if claim.owner is owner:
                claim.owner = None

    def commit(self, request: p.CommitVersion, snapshot: Snapshot, owner: object) -> bool:
        """Takes over the snapshot, unless the claim has ended or this raises."""
        name, version, rank, contents = request
        key = key_of(name)
        if self._claims.get(key) != Claim(version.number, version.id, owner):
            return False
        self.withdraw(name, version.id, owner)
        if self.find(name, version.id):
            raise InvalidError("the version's id is in use")
        if key not in self._entries and len(self._entries) >= _MAX_NAMES:
            raise NoRoomError(f"a worker has at most {_MAX_NAMES} published names")
        file = self._write(self._disk, request, snapshot) if self._disk else None
        entry = Entry(p.Commitment(version, rank, False, ""), contents, snapshot, file)
        self._entries.setdefault(key, []).append(entry)
        self._names[key] = name
        self._note_change(key)
        return True

    def settle(self, name: str, id: bytes) -> None:
        if entry := self.find(name, id):
            if entry.file:
                entry.file.settle()
            entry.commitment = entry.commitment._replace(is_settled=True)
            entries = self._entries[key := key_of(name)]
            for older in entries[: entries.index(entry)]:
                self._remove(key, older)
            self._note_change(key)

    def drop(self, name: str, id: bytes) -> None:
        """Does nothing if that would bring back a version which this one has replaced."""
        if entry := self.find(name, id):
            key = key_of(name)
            if self._entries[key][0] is entry or not entry.commitment.is_settled:
                self._remove(key, entry)

    def _state(self, name: str) -> p.NameState:
        key = key_of(name)
        listed = [entry.commitment for entry in self._entries.get(key, ())]
        del listed[1 : 1 - _MAX_LISTED]
        claim = self._claims.get(key, Claim(0, b"", None))
        highest = max(claim.number, listed[-1].version.number if listed else 0)
        return p.NameState(name, highest, claim.owner is not None, tuple(listed))

    def _write(
        self, disk: StateDir, commit: p.CommitVersion, snapshot: Snapshot
    ) -> RecordFile | None:
        key, version = key_of(commit.name), commit.version
        file = disk.record_file(key, version.id, version.number)
        record = records.to_disk(commit, snapshot.index, snapshot.history)
        if snapshot.files and not snapshot.files.is_intact:
            raise FileError(f"{snapshot.files.data.path} was removed to make room; try again")
        if record.extras:
            disk.upgrade()
        try:
            file.write(record)
        except DiskFullError:
            if version.holders:
                raise
            # Unpublishing is how a full disk is emptied, so the old files go first to make room.
            # If there is still none, then nothing is left here for a record to hide.
            for entry in self._entries.get(key, ()):
                entry.remove_files()
            try:
                file.write(record)
            except DiskFullError:
                return None
        snapshot.keep()
        return file

    def _remove(self, key: str, entry: Entry) -> None:
        entry.destroy()
        self.loader.forget(entry.snapshot)
        self._entries[key].remove(entry)
        self._note_change(key)

    def _note_change(self, key: str) -> None:
        entries, name = self._entries[key], self._names.get(key, "")
        # Versions that follow from one another share their memory and their files.
        sizes = {entry.snapshot.files or entry: entry.snapshot.nbytes for entry in entries}
        if name and any(entry.snapshot.count for entry in entries):
            self._sizes[name] = sum(sizes.values())
        else:
            self._sizes.pop(name, None)
        settled = [entry for entry in entries if entry.commitment.is_settled]
        if settled and settled[-1].contents.replicas > 1:
            self._replicated[name] = settled[-1].replication(name)
        else:
            self._replicated.pop(name, None)
        if not entries:
            del self._entries[key]
            self._names.pop(key, None)

    def _restore(self, disk: StateDir) -> None:
        for key, name, entry in restore(disk):
            self._entries.setdefault(key, []).append(entry)
            if name:
                self._names[key] = name
            self._note_change(key)
        log.info("found %d published names in %s", len(self._sizes), disk.path)
