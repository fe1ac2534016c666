"""One client's requests for published tensors, and the versions that it has staged or holds."""

import functools
from collections.abc import Callable

import numpy as np

from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import published as p
from teletensor_worker.backends.base import Array
from teletensor_worker.errors import InvalidError, NoRoomError
from teletensor_worker.executor.service import Service
from teletensor_worker.runtime.memory import Block
from teletensor_worker.runtime.storages import Storages
from teletensor_worker.services.published import changes
from teletensor_worker.services.published.catalog import Catalog, Claim
from teletensor_worker.services.published.changelog import Change
from teletensor_worker.services.published.entries import Entry
from teletensor_worker.services.published.keys import Integers
from teletensor_worker.services.published.revisions import Revision
from teletensor_worker.services.published.snapshot import Snapshot

_MAX_OPEN = 1024  # Staged versions, holds and turns.


class _Tie:
    """The loan of a storage that has no bytes, and exists to be freed."""

    def __init__(self, drop: Callable[[], None]) -> None:
        self.drop = drop

    def block(self) -> Block:
        raise InvalidError("the storage is no tensor")


class PublishService(Service):
    requests = p.Request

    def __init__(self, catalog: Catalog, storages: Storages) -> None:
        self._catalog = catalog
        self._storages = storages
        self._staged: dict[tuple[str, bytes], Snapshot] = {}
        self._held: dict[tuple[str, bytes], list[Entry]] = {}
        self._queued: set[tuple[str, bytes]] = set()  # For a turn.
        self._has_claimed = False

    def close(self) -> None:
        if self._has_claimed:
            self._catalog.withdraw_all(self)
        for name, id in [*self._staged, *self._held, *self._queued]:
            self._withdraw(name, id)

    def serve(self, request: p.Request) -> m.Result:
        catalog = self._catalog
        if isinstance(request, p.ListNames):
            return catalog.page(request.after)
        if isinstance(request, p.FindKeys):
            return self._find_keys(request)
        if not 0 < len(request.name) <= p.MAX_NAME_CHARS:
            raise InvalidError(f"a name has 1 to {p.MAX_NAME_CHARS} characters")
        if len(getattr(request, "id", bytes(p.ID_BYTES))) != p.ID_BYTES:
            raise InvalidError(f"a version's id has {p.ID_BYTES} bytes")
        match request:
            case p.LookUpName(name):
                return catalog.look_up(name)
            case p.HoldName(name, id):
                self._withdraw(name, id)
                self._check_room()
                self._held[name, id] = catalog.hold(name)
                return catalog.look_up(name)
            case p.StageVersion(name, id, parts):
                self._stage(name, id, parts)
                return self._store(name, id)
            case p.StoreVersion(name, id):
                return self._store(name, id)
            case p.ClaimName(name, id, number):
                if not 0 < number <= limits.MAX_BYTES:
                    raise InvalidError("a version's number is a positive int64")
                self._has_claimed = True
                is_granted = catalog.claim(name, Claim(number, id, self))
                return catalog.look_up(name) if is_granted else p.VersionOvertaken()
            case p.CommitVersion():
                return self._commit(request)
            case p.SettleVersion(name, id):
                catalog.settle(name, id)
            case p.WithdrawVersion(name, id):
                self._withdraw(name, id)
            case p.DropVersion(name, id):
                catalog.drop(name, id)
            case p.DescribeVersion(name, id):
                entry = self._find(name, id)
                return p.VersionContents(entry.contents) if entry else p.VersionOvertaken()
            case p.BorrowVersion(name, id, storages):
                entry = self._find(name, id)
                return self._borrow(name, entry, storages) if entry else p.VersionOvertaken()
            case p.TieVersion(name, id, number):
                self._storages.check_unused([number])
                self._storages.borrow(number, _Tie(functools.partial(self._withdraw, name, id)), 0)
            case p.TakeTurn(name, id, seconds):
                self._check_room()
                self._queued.add((name, id))
                ahead = catalog.turns.ask(name, id, min(p.MAX_TURN_SECONDS, seconds))
                return p.TurnAwaited(ahead) if ahead else m.Done()
            case p.StageChange():
                return self._stage_change(request)
        return m.Done()

    def _find(self, name: str, id: bytes) -> Entry | None:
        held = (each for key, entries in self._held.items() if key[0] == name for each in entries)
        return self._catalog.find(name, id) or next((e for e in held if e.version.id == id), None)

    def _check_room(self) -> None:
        if len(self._staged) + len(self._held) + len(self._queued) >= _MAX_OPEN:
            raise NoRoomError(f"a client publishes or gets at most {_MAX_OPEN} versions at a time")

    def _stage(self, name: str, id: bytes, parts: tuple[p.Part, ...]) -> None:
        if (name, id) in self._staged:
            raise InvalidError("the version's id is in use")
        if not parts or len(codec.pack(parts)) > p.MAX_TABLE_BYTES:
            raise InvalidError(f"the parts must be one or more, in {p.MAX_TABLE_BYTES} bytes")
        self._check_room()
        storages, planner = self._storages, self._catalog.planner
        sources = [storages.usable(number, planner.view(layout).needs) for number, layout in parts]
        pairs = zip(sources, parts, strict=True)
        heap, share = self._catalog.heap, storages.allocator.share
        revisions = [Revision.of(heap, share(source), part.layout) for source, part in pairs]
        self._staged[name, id] = self._catalog.draft(name, id, revisions)

    def _stage_change(self, request: p.StageChange) -> m.Result:
        name, id, base_id, edits = request
        catalog, base = self._catalog, self._catalog.find(name, base_id)
        if base is None:
            return p.VersionOvertaken()
        if (name, id) in self._staged:
            raise InvalidError("the version's id is in use")
        if not 0 < len(edits) == base.snapshot.count:
            raise InvalidError(f"this worker has {base.snapshot.count} parts of the version")
        if not base.snapshot.parts:
            raise InvalidError("the version must be borrowed first")
        self._check_room()
        parts: list[Revision] = []
        entry = []
        try:
            for at, (before, edit) in enumerate(zip(base.snapshot.parts, edits, strict=True)):
                positions = self._positions(edit.positions)
                rows = None if edit.rows is None else self._array(edit.rows)
                parts.append(changes.edit(catalog.heap, before, edit.length, positions, rows))
                if parts[-1] is not before:
                    added = range(before.layout.shape[0], edit.length)
                    entry.append(Change(at, parts[-1], positions, added))
        except Exception:
            for part in parts:
                part.drop()
            raise
        self._staged[name, id] = catalog.draft_change(name, id, parts, base.snapshot, entry)
        return self._store(name, id)

    def _positions(self, part: p.Part | None) -> Integers:
        if part is None:
            return np.empty(0, np.int64)
        if part.layout.dtype != dtypes.int64 or len(part.layout.shape) != 1:
            raise InvalidError("the positions must be a vector of int64")
        return changes.integers(self._catalog.heap, self._array(part))

    def _find_keys(self, request: p.FindKeys) -> m.Result:
        storages, heap = self._storages, self._catalog.heap
        storages.check_unused([request.storage])
        column = storages.by_id.get(request.column)
        if column is None or not isinstance(column.loan, Revision):
            raise InvalidError("the column must be a part that was borrowed")
        pairs = changes.find_keys(heap, column.loan, self._array(request.keys))
        if pairs is None:
            return p.VersionPending()
        storage = storages.by_id[request.storage] = storages.allocator.allocate(
            pairs.nbytes, zeroed=False
        )
        if pairs.size:
            out = heap.backend.viewer(Layout.contiguous(dtypes.int64, pairs.shape))(storage.buffer)
            heap.backend.upload(out, pairs)
        return p.KeysFound(pairs.shape[1])

    def _array(self, part: p.Part) -> Array:
        view = self._catalog.planner.view(part.layout)
        if part.layout.nbytes > self._catalog.heap.backend.total_memory:
            raise NoRoomError(f"the rows would take {part.layout.nbytes} bytes")
        return view.over(self._storages.usable(part.storage, view.needs).buffer)

    def _store(self, name: str, id: bytes) -> m.Result:
        snapshot = self._staged.get((name, id))
        if snapshot is None:
            raise InvalidError("this client has staged no such version")
        try:
            is_stored = snapshot.store()
        except Exception:
            self._withdraw(name, id)
            raise
        return m.Done() if is_stored else p.VersionPending()

    def _withdraw(self, name: str, id: bytes) -> None:
        self._catalog.withdraw(name, id, self)
        if (name, id) in self._queued:
            self._queued.remove((name, id))
            self._catalog.turns.leave(name, id)
        if snapshot := self._staged.pop((name, id), None):
            snapshot.destroy()
        for entry in self._held.pop((name, id), ()):
            entry.snapshot.destroy()

    def _commit(self, request: p.CommitVersion) -> m.Result:
        name, version, rank, contents = request
        snapshot = self._staged.get((name, version.id)) or Snapshot(())
        _check_members(version, rank)
        if len(codec.pack(contents)) > p.MAX_TABLE_BYTES:
            raise InvalidError(f"a version's contents take at most {p.MAX_TABLE_BYTES} bytes")
        shapes = {(len(item.spares), len({*map(len, item.replicas)})) for item in contents.items}
        if shapes - {(contents.replicas - 1, 1)}:
            raise InvalidError("every part must have as many copies")
        ranks = [each for item in contents.items for own in item.replicas for each in own]
        if set(ranks) != set(range(version.holders)) or len(contents.addresses) != version.holders:
            raise InvalidError("the contents must give each holder an address and a part")
        if ranks.count(rank) != snapshot.count or not snapshot.is_stored:
            raise InvalidError("this worker's parts are not all staged and stored")
        if not self._catalog.commit(request, snapshot, self):
            return p.VersionOvertaken()
        self._staged.pop((name, version.id), None)
        return m.Done()

    def _borrow(self, name: str, entry: Entry, numbers: tuple[int, ...]) -> m.Result:
        snapshot, rank = entry.snapshot, entry.commitment.rank
        first = sum(item.ranks.count(rank) for item in entry.contents.items)
        if len(numbers) not in (snapshot.count, first):
            raise InvalidError(f"this worker has {snapshot.count} parts of the version")
        self._storages.check_unused(numbers)
        if not self._catalog.load(name, entry):
            return p.VersionPending()
        parts = snapshot.parts[: len(numbers)]
        for number, part in zip(numbers, parts, strict=True):
            self._storages.borrow(number, part.hold(), part.layout.span()[1])
        return p.VersionViews(tuple(part.layout for part in parts))


def _check_members(version: p.Version, rank: int) -> None:
    count = len(version.members)
    if count > p.MAX_MEMBERS or any(len(each) != p.WORKER_ID_BYTES for each in version.members):
        raise InvalidError(f"members are at most {p.MAX_MEMBERS} workers' ids")
    if not (0 <= rank < count and 0 <= version.holders <= count):
        raise InvalidError("the rank and the holders must be among the members")
