"""A set of workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from teletensor import _published
from teletensor._base.errors import Error
from teletensor._client.exchange import Exchange
from teletensor._client.session import Session
from teletensor._core import defaults
from teletensor._core.backing import Placement
from teletensor._core.device import Device
from teletensor._core.tensor import Tensor
from teletensor._published import Published
from teletensor._sharded.joining import sharded
from teletensor._status.notebook import cluster_html
from teletensor_protocol import messages as m


class Stats(NamedTuple):
    """Running totals over the workers. One wait, for any number of them, is one round trip."""

    round_trips: int
    bytes_sent: int
    bytes_received: int


class Cluster:
    """Workers that this process is attached to. Get one from `tt.local` or `tt.connect`.

    The newest open cluster is the default, and its first device is where tensors go by default.
    """

    def __init__(self, devices: Sequence[Device], stop: Callable[[], None] | None = None) -> None:
        self._devices = tuple(devices)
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
        self._devices[0]._link.round_trips += 1
        for device, session, pending in asked:
            try:
                device._link.submit(session, m.Synchronize(), None, pending)
            except Error as error:
                lost[session] = error
        for device, session, pending in asked:
            try:
                if session not in lost:
                    device._link.wait(session, pending)
            except Error as error:
                lost[session] = error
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
        self, name: str, tensor_or_dict: Tensor | Mapping[str, Tensor], *, overwrite: bool = False
    ) -> None:
        """Makes a read-only snapshot that outlives this client, and that any client can `get`.

        It costs no memory until the source is written to. Workers that have a `--state-dir` have
        it on disk by the time this returns.

        Raises ValueError if the name is taken, unless `overwrite` is set.
        """
        _published.publish(self._devices, name, tensor_or_dict, overwrite)

    def get(self, name: str) -> Any:
        """The tensor, or the dict of them, that is published under `name`. Nothing is copied.

        It is read-only, and keeps its values if the name is replaced or unpublished.

        Raises KeyError if there is no such name, and WorkerLostError if a part of it is on none of
        this cluster's workers.
        """
        return _published.get(self._devices, name)

    def unpublish(self, name: str) -> None:
        """Removes a name. Its memory is freed once no client holds its tensors.

        Raises KeyError if there is no such name.
        """
        _published.unpublish(self._devices, name)

    def published(self) -> dict[str, Published]:
        """Each published name, in order, with its `version`, `shapes` and `dtypes`."""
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
        return cluster_html(self.devices, is_open=self in defaults.open_clusters())

    def __repr__(self) -> str:
        return f"Cluster({self.devices}{'' if self in defaults.open_clusters() else ', closed'})"
