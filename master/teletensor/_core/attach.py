"""Greets workers, and makes a Device of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import zmq

from teletensor._base.errors import ConnectError
from teletensor._client import aside
from teletensor._client.channel import Target
from teletensor._client.contexts import shortage
from teletensor._client.link import Link
from teletensor._core.device import Device

if TYPE_CHECKING:
    from teletensor._client.preflight import Absent

T = TypeVar("T")

_import_ops: Callable[[], object]


def set_op_importer(importer: Callable[[], object]) -> None:
    global _import_ops
    _import_ops = importer


def import_ops() -> None:
    """Gives Tensor its methods. It takes a while, which is best spent while workers start."""
    _import_ops()


def attach(
    targets: Mapping[str, Target], take: Callable[[list[Device]], T], absent: Absent | None = None
) -> T:
    """Greets all workers at once, and hands them to `take`. On any error, lets go of them all.

    A worker that answers at several addresses is kept once, under the first of them. With
    `absent`, one that does not answer is noted there and left out.
    """
    import_ops()
    links: dict[str, Link] = {}
    kept: dict[bytes | None, str] = {}
    try:
        aside.complete(lambda: links.update((at, Link(target)) for at, target in targets.items()))
        for address, link in links.items():
            try:
                kept.setdefault(link.live_session(started=0).incarnation, address)
            except ConnectError as error:
                if absent is None:
                    raise
                absent[address] = str(error)
        _drop([link for address, link in links.items() if address not in kept.values()])
        return take([Device(links[address], address) for address in kept.values()])
    except BaseException as error:
        _drop(list(links.values()))
        if isinstance(error, OSError | zmq.ZMQError):
            raise shortage(error) from None
        raise


def _drop(links: list[Link]) -> None:
    for link in links:
        link.close()
    for link in links:
        link.join()
