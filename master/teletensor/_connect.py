"""Attaching to workers that are already running."""

import os
from collections.abc import Iterable, Mapping

from teletensor._args import as_float
from teletensor._cluster import WORKERS_VARIABLE, Cluster
from teletensor._device import Device
from teletensor._link import preflight
from teletensor._link.link import Link, Target
from teletensor_protocol import auth
from teletensor_protocol.address import Address


def connect(
    *addresses: str,
    token: str | Mapping[str, str] | None = None,
    insecure: bool = False,
    timeout: float = 10.0,
    lease: float = 300.0,
) -> Cluster:
    """Attaches to running workers, which become the default cluster.

    Args:
        addresses: Each is `host`, `host:port` or `tcp://host:port`. With none, the comma-separated
            `TELETENSOR_WORKERS`.
        token: One for all workers, or a mapping from address to token. The default is
            `TELETENSOR_TOKEN`, else the contents of `~/.config/teletensor/token`.
        insecure: Use no token and no encryption, for workers started with `--insecure`.
        timeout: How many seconds a call waits for an unreachable worker. It does not limit an op.
        lease: How many seconds workers keep our tensors while our connection is gone.
    """
    if not as_float(timeout, "timeout") > 0 or not as_float(lease, "lease") >= 0:
        raise ValueError(f"connect: timeout must be > 0 and lease >= 0, not {timeout} and {lease}")
    if insecure and token is not None:
        raise ValueError("connect: pass a token or insecure=True, not both")
    targets = {}
    for address in _parse(addresses):
        secret = None if insecure else _token_for(address, token)
        found = preflight.check(address, has_token=secret is not None, timeout=timeout)
        keys = None if secret is None else auth.derive_keys(secret)
        endpoint = str(found if found.is_ipv6 else address)
        targets[str(address)] = Target(endpoint, keys, float(timeout), float(lease))
    return Cluster(attach(targets))


def attach(targets: Mapping[str, Target]) -> list[Device]:
    """Greets all workers at once. If one fails, lets go of them all."""
    links: dict[str, Link] = {}
    try:
        for address, target in targets.items():
            links[address] = Link(target)
        for link in links.values():
            link.live_session()
    except BaseException:
        for link in links.values():
            link.close()
            link.join()
        raise
    return [Device(link, address) for address, link in links.items()]


def _parse(addresses: Iterable[object]) -> list[Address]:
    texts = []
    for given in addresses or [os.environ.get(WORKERS_VARIABLE, "")]:
        if not isinstance(given, str):
            raise TypeError(f"connect: an address must be a string, not {type(given).__name__}")
        texts += [text for text in given.split(",") if text.strip()]
    if not texts:
        raise ValueError(f"connect: give a worker's address, or set {WORKERS_VARIABLE}")
    return list(dict.fromkeys(map(Address.parse, texts)))


def _token_for(address: Address, token: str | Mapping[str, str] | None) -> str | None:
    if isinstance(token, Mapping):
        token = {Address.parse(text): secret for text, secret in token.items()}.get(address)
    if token is None:
        return auth.find_token()
    if not isinstance(token, str):
        raise TypeError(f"connect: a token must be a string, not {type(token).__name__}")
    return token.strip() or None
