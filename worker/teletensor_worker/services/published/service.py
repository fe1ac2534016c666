"""One client's requests for published tensors, and the versions that it has staged or holds."""

from teletensor_protocol import codec, limits
from teletensor_protocol import messages as m
from teletensor_protocol.messages import published as p
from teletensor_worker.errors import InvalidError, NoRoomError
from teletensor_worker.executor.service import Service
from teletensor_worker.runtime.storages import Storages
from teletensor_worker.services.published.catalog import Catalog, Claim, Entry
from teletensor_worker.services.published.snapshot import Snapshot, View

_MAX_OPEN = 1024  # Staged versions and holds.


class PublishService(Service):
    requests = p.Request

    def __init__(self, catalog: Catalog, storages: Storages) -> None:
        self._catalog = catalog
        self._storages = storages
        self._staged: dict[tuple[str, bytes], Snapshot] = {}
        self._held: dict[tuple[str, bytes], list[Entry]] = {}
        self._has_claimed = False

    def close(self) -> None:
        if self._has_claimed:
            self._catalog.withdraw_all(self)
        for name, id in [*self._staged, *self._held]:
            self._withdraw(name, id)

    def serve(self, request: p.Request) -> m.Result:
        catalog = self._catalog
        if isinstance(request, p.ListNames):
            return catalog.page(request.after)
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
                return self._borrow(entry.snapshot, storages) if entry else p.VersionOvertaken()
        return m.Done()

    def _find(self, name: str, id: bytes) -> Entry | None:
        held = (each for key, entries in self._held.items() if key[0] == name for each in entries)
        return self._catalog.find(name, id) or next((e for e in held if e.version.id == id), None)

    def _check_room(self) -> None:
        if len(self._staged) + len(self._held) >= _MAX_OPEN:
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
        views = [View(storages.allocator.share(source), part.layout) for source, part in pairs]
        self._staged[name, id] = self._catalog.draft(name, id, views)

    def _store(self, name: str, id: bytes) -> m.Result:
        snapshot = self._staged.get((name, id))
        if snapshot is None:
            raise InvalidError("this client has staged no such version")
        try:
            is_stored = snapshot.store(self._catalog.planner.backend)
        except Exception:
            self._withdraw(name, id)
            raise
        return m.Done() if is_stored else p.VersionPending()

    def _withdraw(self, name: str, id: bytes) -> None:
        self._catalog.withdraw(name, id, self)
        if snapshot := self._staged.pop((name, id), None):
            snapshot.destroy()
        for entry in self._held.pop((name, id), ()):
            entry.snapshot.destroy()

    def _commit(self, request: p.CommitVersion) -> m.Result:
        name, version, rank, contents = request
        snapshot = self._staged.get((name, version.id)) or Snapshot((), None)
        _check_members(version, rank)
        if len(codec.pack(contents)) > p.MAX_TABLE_BYTES:
            raise InvalidError(f"a version's contents take at most {p.MAX_TABLE_BYTES} bytes")
        ranks = [each for item in contents.items for each in item.ranks]
        if set(ranks) != set(range(version.holders)) or len(contents.addresses) != version.holders:
            raise InvalidError("the contents must give each holder an address and a part")
        if ranks.count(rank) != snapshot.count or not snapshot.is_stored:
            raise InvalidError("this worker's parts are not all staged and stored")
        if not self._catalog.commit(request, snapshot, self):
            return p.VersionOvertaken()
        self._staged.pop((name, version.id), None)
        return m.Done()

    def _borrow(self, snapshot: Snapshot, numbers: tuple[int, ...]) -> m.Result:
        if len(numbers) != snapshot.count:
            raise InvalidError(f"this worker has {snapshot.count} parts of the version")
        self._storages.check_unused(numbers)
        if not self._catalog.loader.step(snapshot):
            return p.VersionPending()
        for number, view in zip(numbers, snapshot.views, strict=True):
            self._storages.borrow(number, view.block)
        return p.VersionViews(tuple(view.layout for view in snapshot.views))


def _check_members(version: p.Version, rank: int) -> None:
    count = len(version.members)
    if count > p.MAX_MEMBERS or any(len(each) != p.WORKER_ID_BYTES for each in version.members):
        raise InvalidError(f"members are at most {p.MAX_MEMBERS} workers' ids")
    if not (0 <= rank < count and 0 <= version.holders <= count):
        raise InvalidError("the rank and the holders must be among the members")
