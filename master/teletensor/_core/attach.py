"""Greets workers, and makes a Device of each."""

from collections.abc import Mapping

from teletensor._client.channel import Target
from teletensor._client.link import Link
from teletensor._core.device import Device


def attach(targets: Mapping[str, Target]) -> list[Device]:
    """Greets all workers at once. If one fails, lets go of them all.

    A worker that answers at several addresses is kept once, under the first of them.
    """
    links: dict[str, Link] = {}
    kept: dict[bytes | None, str] = {}
    try:
        for address, target in targets.items():
            links[address] = Link(target)
        for address, link in links.items():
            kept.setdefault(link.live_session().incarnation, address)
    except BaseException:
        _drop(list(links.values()))
        raise
    _drop([link for address, link in links.items() if address not in kept.values()])
    return [Device(links[address], address) for address in kept.values()]


def _drop(links: list[Link]) -> None:
    for link in links:
        link.close()
    for link in links:
        link.join()
