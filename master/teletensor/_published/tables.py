"""Changes to a table's rows: finds the keys, and sends each copy of each part its own edit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import numpy as np

from teletensor._client import transfers
from teletensor._client.borrowed import Borrowed
from teletensor._client.session import Storage
from teletensor._core import dense
from teletensor._core.dense import Dense
from teletensor._core.dispatch import wrap
from teletensor._core.tensor import Tensor
from teletensor._published import stripes
from teletensor._published.committing import Draft, bring_in, check_version
from teletensor._published.names import as_count, check_name
from teletensor._published.reading import HeldVersion, hold
from teletensor._published.rows import Columns, Values
from teletensor._published.stripes import Move, Rows
from teletensor._published.survey import NameSurvey, await_certainty
from teletensor._published.turns import Turn, in_turn
from teletensor._published.workers import Workers, raise_first
from teletensor._sharded import moving
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import published as p

if TYPE_CHECKING:
    from teletensor._core.device import Device

# A move for each stripe, and the given rows by column, or None if rows move within the table.
_Plan: TypeAlias = "tuple[list[Move], list[Values] | None]"


def append(devices: Sequence[Device], name: str, rows: object, if_version: int | None) -> int:
    def plan(table: _Table) -> _Plan:
        values = table.columns.rows(devices, rows)
        return stripes.appending(table.stripes, len(values[0])), values

    return _change("append", devices, name, if_version, plan)


def upsert(
    devices: Sequence[Device], name: str, rows: object, key: str, if_version: int | None
) -> int:
    def plan(table: _Table) -> _Plan:
        column, values = table.columns.key_column(key), table.columns.rows(devices, rows)
        keys = table.columns.keys(key, values[column])
        return stripes.upserting(table.stripes, len(keys), *table.find(column, keys)), values

    return _change("upsert", devices, name, if_version, plan)


def delete(
    devices: Sequence[Device], name: str, keys: object, key: str, if_version: int | None
) -> int:
    keys = list(keys) if isinstance(keys, Iterator) else keys  # We may have to start again.

    def plan(table: _Table) -> _Plan:
        _, rows = table.find(table.columns.key_column(key), table.columns.keys(key, keys))
        return stripes.deleting(table.stripes, rows), None

    return _change("delete", devices, name, if_version, plan)


def _change(
    call: str,
    devices: Sequence[Device],
    name: str,
    if_version: int | None,
    plan: Callable[[_Table], _Plan],
) -> int:
    check_name(call, name)
    wanted = None if if_version is None else as_count(call, "if_version", if_version)
    workers = Workers(call, devices, all_needed=False)

    def write(turn: Turn) -> int | None:
        held = hold(workers, name)
        if held.shortage and workers.wait_for_skipped():
            return None
        raise_first([held.shortage])
        if held.survey.doubtful:
            turn.leave()
            await_certainty(workers, name)
            return None
        check_version(workers, name, held.committed.version.number, wanted)
        table = _Table(workers, held)
        moves, values = plan(table)
        count = sum(len(move.positions) for move in moves)
        turn.allow_for(count * table.row_bytes * held.contents.replicas)
        return bring_in(workers, held.survey, table.draft(moves, values))

    return in_turn(workers, name, write)


class _Edit(NamedTuple):
    """It keeps its tensors alive until it has been staged."""

    length: int
    positions: Dense | None
    rows: Dense | None

    def on_the_wire(self) -> p.Edit:
        given = (self.positions, self.rows)
        return p.Edit(self.length, *(None if each is None else _part(each) for each in given))


class _Table:
    """A version of which we hold every copy."""

    def __init__(self, workers: Workers, held: HeldVersion) -> None:
        self._workers, self._held, items = workers, held, held.contents.items
        self._holders = [held.committed.by_rank[r] for r in range(held.committed.version.holders)]
        workers.require_tables(self._holders)
        layouts = {item.key: item.layout for item in items}
        self.columns = Columns(workers.call, held.survey.name, layouts)
        self.row_bytes = sum(_with_length(item.layout, 1).nbytes for item in items)
        self._parts = [
            [held.parts[p.Place(at, part, 0)] for part in range(len(item.ranks))]
            for at, item in enumerate(items)
        ]
        # Each column's cut along its rows. Parts of any other cut have all the rows.
        self._cuts = [
            [part.layout.shape[0] for part in (parts if item.dim == 0 else parts[:1])]
            for item, parts in zip(items, self._parts, strict=True)
        ]
        self.stripes = stripes.stripes_of(self._cuts)

    def find(self, column: int, keys: HostArray) -> tuple[Rows, Rows]:
        """Positions in `keys`, and the rows that have them, which rise."""
        workers, parts = self._workers, self._parts[column]
        devices = list(dict.fromkeys(part.device for part in parts))
        uploads = dense.upload([(device, keys) for device in devices], keys.dtype)
        sent = {each.device: _part(each) for each in uploads}
        storages = [Storage(part.storage.session) for part in parts]
        asking = {
            at: (part.device, p.FindKeys(part.storage.id, sent[part.device], storages[at].id))
            for at, part in enumerate(parts)
        }
        found = [np.empty((2, 0), np.int64) for _ in parts]
        while asking:
            answers = workers.exchange(asking.values())
            raise_first(answers)
            for at, answer in zip(list(asking), answers, strict=True):
                if type(answer) is p.KeysFound:
                    found[at] = np.empty((2, answer.pairs), np.int64)
                    del asking[at]
        transfers.download(
            [
                (Dense(part.device, storage, Layout.contiguous(dtypes.int64, pairs.shape)), pairs)
                for part, storage, pairs in zip(parts, storages, found, strict=True)
                if pairs.size
            ]
        )
        starts = itertools.accumulate(self._cuts[column], initial=0)
        rows = [pairs[1] + start for pairs, start in zip(found, starts, strict=False)]
        return np.concatenate([pairs[0] for pairs in found]), np.concatenate(rows)

    def draft(self, moves: list[Move], values: list[Values] | None) -> Draft:
        held, length = self._held, sum(move.length for move in moves)
        edits = {
            p.Place(column, part, replica): edit
            for column in range(len(self._parts))
            for part, own in enumerate(
                self._edits(column, moves, values[column] if values else None)
            )
            for replica, edit in enumerate(own)
        }
        name, base = held.survey.name, held.committed.version.id
        places = {self._holders[rank]: own for rank, own in held.contents.places().items()}

        def stage(device: Device, id: bytes) -> p.StageChange:
            own = tuple(edits[place].on_the_wire() for place in places[device])
            return p.StageChange(name, id, base, own)

        def fits(survey: NameSurvey) -> bool:
            current = survey.current
            return current is not None and current.version.id == base and not survey.doubtful

        items = (
            item._replace(layout=_with_length(item.layout, length)) for item in held.contents.items
        )
        addresses = tuple(device.address for device in self._holders)
        contents = held.contents._replace(items=tuple(items), addresses=addresses)
        return Draft(contents, self._holders, stage, fits)

    def _edits(
        self, column: int, moves: list[Move], values: Values | None
    ) -> Iterator[list[_Edit]]:
        """For each of a column's parts, those of its copies."""
        cut, dim, start = self._cuts[column], self._held.contents.items[column].dim, 0
        has_whole_stripes = len(moves) == len(cut)
        moves = moves if has_whole_stripes else stripes.for_parts(moves[0], cut)
        for part, first in enumerate(self._parts[column]):
            move, copies = moves[part if dim == 0 else 0], self._held.copies(column, part)
            devices, own = [copy.device for copy in copies], values
            if dim and values is not None:
                stop = start + first.layout.shape[dim]
                own, start = values[(*[slice(None)] * dim, slice(start, stop))], stop
            replaced = move.positions[move.positions < first.layout.shape[0]]
            nothing: Sequence[Dense | None] = [None] * len(copies)
            positions = _spread(replaced, devices) if len(replaced) else nothing
            if not len(move.sources):
                rows = nothing
            elif own is not None:
                rows = _spread(_picked(own, move.sources), devices)
            elif has_whole_stripes:
                rows = [_dense(_picked(wrap(copy), move.sources)) for copy in copies]
            else:
                rows = _spread(self._moved(column, move.sources, first.device), devices)
            yield [_Edit(move.length, *pair) for pair in zip(positions, rows, strict=True)]

    def _moved(self, column: int, rows: Rows, device: Device) -> Values:
        """Rows near the table's end, which may lie on other workers."""
        whole = self._held.tensor(self._workers.devices, column)
        return _picked(moving.on(whole[int(rows[0]) : int(rows[-1]) + 1], device), rows - rows[0])


def _picked(values: Values, rows: Rows) -> Values:
    """What was published is copied, since a view would keep a table from changing in place."""
    if len(rows) != rows[-1] - rows[0] + 1 or (np.diff(rows) != 1).any():
        return values[rows]
    run = values[int(rows[0]) : int(rows[-1]) + 1]
    if isinstance(run, Tensor):
        storages = (cast(Dense, part).storage for part in run._data.parts)
        return run.clone() if any(type(each) is Borrowed for each in storages) else run
    return run


def _spread(values: Values, devices: Sequence[Device]) -> list[Dense]:
    """Only a little is sent to each worker from here. More goes from worker to worker."""
    if not isinstance(values, Tensor):
        direct = devices if values.nbytes <= transfers.SMALL_BYTES else devices[:1]
        uploads = dense.upload([(device, values) for device in direct], values.dtype)
        if len(uploads) == len(devices):
            return uploads
        values = wrap(uploads[0])
    first = moving.on(values, devices[0])
    return [_dense(moving.on(first, device)) for device in devices]


def _dense(tensor: Values) -> Dense:
    return cast(Dense, cast(Tensor, tensor)._data)


def _part(data: Dense) -> p.Part:
    return p.Part(data.storage.id, data.layout)


def _with_length(layout: Layout, length: int) -> Layout:
    return Layout.contiguous(layout.dtype, (length, *layout.shape[1:]))
