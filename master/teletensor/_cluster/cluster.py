"""A set of workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from teletensor._base.errors import Error
from teletensor._client.exchange import Exchange
from teletensor._client.session import Session
from teletensor._core import defaults
from teletensor._core.backing import Placement
from teletensor._core.device import Device
from teletensor._core.dispatch import Value
from teletensor._core.tensor import Tensor
from teletensor._sharded.joining import sharded
from teletensor_protocol import imports
from teletensor_protocol import messages as m

if TYPE_CHECKING:
    from teletensor import _published
    from teletensor._published import Published
    from teletensor._status import notebook
else:
    notebook = imports.Deferred("teletensor._status.notebook")
    _published = imports.Deferred("teletensor._published")

Rows: TypeAlias = "Value | Mapping[str, Value]"


class Stats(NamedTuple):
    """Running totals over the workers. One wait, for any number of them, is one round trip."""

    round_trips: int
    bytes_sent: int
    bytes_received: int


class Cluster:
    """Workers that this process is attached to. Get one from `tt.local` or `tt.connect`.

    The newest open cluster is the default, and its first device is where tensors go by default.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        stop: Callable[[], None] | None = None,
        absent: Sequence[str] = (),
    ) -> None:
        self._devices = tuple(devices)
        self._absent = tuple(absent)  # The workers that `connect` went on without.
        self._stop = stop
        exchange = Exchange(devices)
        for device in devices:
            device._exchange = exchange
        defaults.push(self)

    @property
    def devices(self) -> list[Device]:
        """A device for each worker, in the order in which they were given."""
        return list(self._devices)

    def sharded(self, dim: int = 0, sizes: Sequence[int] | None = None) -> Placement:
        """A placement over all of the workers, accepted wherever a device is.

        Tensors on it are cut along `dim`: evenly, or into `sizes`, one for each worker.
        """
        return sharded(self._devices, dim, sizes)

    def synchronize(self) -> None:
        """Waits for all earlier calls, on every worker that can be reached.

        Lost tensors and failed ops are each raised once, in that order, unless another call has
        raised them. After those it raises while any worker is out of reach. The error's notes name
        the other workers that are lost.
        """
        asked = [(d, d._link.session_to_synchronize(), d._link.expect()) for d in self._devices]
        known = {session for _, session, _ in asked if session.told}
        lost: dict[Session, Error] = {}
        done = 0
        self._devices[0]._link.round_trips += 1
        for device, session, pending in asked:
            try:
                device._link.submit(session, m.Synchronize(), None, pending)
            except Error as error:
                lost[session] = error
        for device, session, pending in asked:
            try:
                if session not in lost:
                    done += type(device._link.wait(session, pending)[0]) is m.Done
            except Error as error:
                lost[session] = error
        if done == len(asked):
            return
        try:
            for session, loss in lost.items():
                if session.lost and session not in known:
                    raise loss
            for device, session, pending in asked:
                if session not in lost:
                    device._receive(session, pending, m.Done)
            for loss in lost.values():
                raise loss
        except Error as raised:
            for loss in lost.values():
                if loss is not raised:
                    raised.add_note(f"Also, {loss}")
            raise

    def publish(
        self,
        name: str,
        tensor_or_dict: Tensor | Mapping[str, Tensor] | None = None,
        *,
        value: Tensor | Mapping[str, Tensor] | None = None,
        overwrite: bool = False,
        replicas: int = 1,
        if_version: int | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Makes a read-only snapshot that outlives this client, and that any client can `get`.

        It costs no memory until the source is written to. Workers that have a `--state-dir` have
        it on disk by the time this returns.

        Args:
            name: Any string of 1 to 1,024 characters.
            tensor_or_dict: A plain or sharded tensor, or a flat dict of them.
            value: Another name for `tensor_or_dict`.
            overwrite: Replace whatever has the name. Otherwise a name in use is a ValueError.
            replicas: How many workers have each part. It must not exceed the cluster's.
            if_version: Replace this version, or raise VersionConflict. 0 stands for a free name.
            metadata: A dict that JSON can hold in 64 KiB, which `published()` shows.
        """
        if (tensor_or_dict is None) == (value is None):
            raise TypeError("publish: expected one Tensor or one dict of them")
        _published.publish(
            self._devices,
            self._absent,
            name,
            tensor_or_dict if value is None else value,
            overwrite=overwrite,
            replicas=replicas,
            if_version=if_version,
            metadata=metadata,
        )

    def get(self, name: str) -> Any:
        """The tensor, or the dict of them, that is published under `name`. Nothing is copied.

        It is read-only, and keeps its values if the name is changed, replaced or unpublished. With
        replicas, it goes on working when a worker is lost.

        Raises KeyError if there is no such name, and WorkerLostError if a part of it is on none of
        the workers in reach.
        """
        return _published.get(self._devices, name)

    def append(self, name: str, rows: Rows, *, if_version: int | None = None) -> int:
        """Adds rows after those of a published table, and returns the new version's number.

        Args:
            name: A dict whose tensors share their leading dimension, or one tensor.
            rows: A dict with every column, of tensors or arrays. For one tensor, just its rows.
            if_version: Raise VersionConflict unless the table is at this version.
        """
        return _published.append(self._devices, name, rows, if_version)

    def upsert(self, name: str, rows: Rows, *, key: str, if_version: int | None = None) -> int:
        """Replaces the rows whose keys a table has, and adds the others. Returns the version.

        `key` names an integer column, and the other arguments are those of `append`. Afterwards the
        order of the rows is unspecified, but the same in every column.
        """
        return _published.upsert(self._devices, name, rows, key, if_version)

    def delete(self, name: str, keys: Value, *, key: str, if_version: int | None = None) -> int:
        """Removes every row that has one of `keys` in the column `key`. Returns the version.

        Unknown keys are no error. Afterwards the order of the rows is unspecified, but the same in
        every column.
        """
        return _published.delete(self._devices, name, keys, key, if_version)

    def rebalance(self, name: str, *, replicas: int | None = None) -> int:
        """Spreads a name evenly over exactly this cluster's workers. Returns the version.

        It needs one copy of each part in reach, and restores the others. Readers go on meanwhile.
        With no `replicas`, the name keeps as many as it has.
        """
        return _published.rebalance(self._devices, name, replicas)

    def unpublish(self, name: str) -> None:
        """Removes a name. Its memory is freed once no client holds its tensors.

        Raises KeyError if there is no such name.
        """
        _published.unpublish(self._devices, self._absent, name)

    def published(self) -> dict[str, Published]:
        """Each name that the workers in reach have, in order, with its `Published` record."""
        return _published.published(self._devices)

    def stats(self) -> Stats:
        """Running totals of `round_trips`, `bytes_sent` and `bytes_received`."""
        links = [device._link for device in self._devices]
        return Stats(*(sum(getattr(link, name) for link in links) for name in Stats._fields))

    def close(self) -> None:
        """Frees our tensors and detaches. Workers from `tt.local` are stopped."""
        for device in self._devices:
            device._link.close()
        if not defaults.discard(self):
            return
        try:
            for device in self._devices:
                device._link.join()
        finally:
            if self._stop:
                self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _repr_html_(self) -> str:
        return notebook.cluster_html(self.devices, is_open=self in defaults.open_clusters())

    def __repr__(self) -> str:
        return f"Cluster({self.devices}{'' if self in defaults.open_clusters() else ', closed'})"
