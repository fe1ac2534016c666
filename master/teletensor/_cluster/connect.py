"""Attaching to workers that are already running."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from teletensor._base import sites
from teletensor._base.args import as_float, as_int
from teletensor._base.errors import AuthenticationError, ConnectError
from teletensor._client import aside
from teletensor._client.channel import Target
from teletensor._cluster.cluster import Cluster
from teletensor._core.attach import attach
from teletensor._core.device import Device
from teletensor_protocol import auth, imports
from teletensor_protocol.address import Address

if TYPE_CHECKING:
    from teletensor._client import preflight
    from teletensor._client.preflight import Absent
else:
    preflight = imports.Deferred("teletensor._client.preflight")

WORKERS_VARIABLE = "TELETENSOR_WORKERS"


def connect(
    *addresses: str,
    token: str | Mapping[str, str] | None = None,
    insecure: bool = False,
    timeout: float = 10.0,
    lease: float = 300.0,
    min_workers: int | None = None,
) -> Cluster:
    """Attaches to running workers, which become the default cluster.

    Args:
        addresses: Each is `host`, `host:port` or `tcp://host:port`. With none, the comma-separated
            `TELETENSOR_WORKERS`. A host name that resolves to several workers attaches to them
            all, in the order of their IP addresses. No worker is attached twice.
        token: One for all workers, or a mapping from address to token. The default is
            `TELETENSOR_TOKEN`, else the contents of the file `TELETENSOR_TOKEN_FILE`, else those of
            `~/.config/teletensor/token`.
        insecure: Use no token and no encryption, for workers started with `--insecure`.
        timeout: How many seconds a call waits for an unreachable worker. It does not limit an op.
        lease: How many seconds workers keep our tensors while our connection is gone.
        min_workers: Go on, with a warning, without the workers that cannot be reached, if at least
            this many answer. By default every one must.
    """
    timeout, lease = as_float(timeout, "timeout"), as_float(lease, "lease")
    if not timeout > 0 or not lease >= 0:
        raise ValueError(f"connect: timeout must be > 0 and lease >= 0, not {timeout} and {lease}")
    if insecure and token is not None:
        raise ValueError("connect: pass a token or insecure=True, not both")
    if min_workers is not None and as_int(min_workers, "min_workers") < 1:
        raise ValueError(f"connect: min_workers must be at least 1, not {min_workers}")
    absent: Absent | None = None if min_workers is None else {}
    tokens = {name: None if insecure else _token_for(name, token) for name in _parse(addresses)}
    found = _find_workers(tokens, timeout, absent)
    targets: dict[str, Target] = {}
    for name, secret in tokens.items():
        keys = None if secret is None else auth.derive_keys(secret)
        for address, endpoint, numeric in _routes(name, found[name]):
            target = Target(str(endpoint), keys, timeout, lease, numeric=str(numeric))
            targets.setdefault(str(address), target)
    return attach(targets, partial(_cluster, min_workers or 0, absent, tokens.values()), absent)


def _find_workers(
    tokens: dict[Address, str | None], timeout: float, absent: "Absent | None"
) -> dict[Address, list[Address]]:
    """Behind all names at once. It waits aside, since Ctrl-C can jam the lock of a future."""
    search = partial(preflight.find_workers, timeout=timeout, absent=absent)
    found: dict[Address, list[Address]] = {}

    def gather() -> Iterator[Address]:
        searches = {
            name: preflight.in_background(partial(search, name, has_token=secret is not None))
            for name, secret in tokens.items()
        }
        for name, each in searches.items():
            found[name] = each.result()
            yield name

    aside.exhaust(gather())
    return found


def _cluster(
    least: int, absent: "Absent | None", tokens: Iterable[str | None], devices: list[Device]
) -> Cluster:
    reasons = "".join(f"\n{error}" for error in (absent or {}).values())
    if len(devices) < least:
        raise ConnectError(
            f"connect: {len(devices)} worker(s) answered, and min_workers is {least}{reasons}"
        )
    if absent:
        message = f"connect: going on with {len(devices)} worker(s), without {', '.join(absent)}"
        warnings.warn(message + reasons, RuntimeWarning, stacklevel=sites.depth())
    for warning in filter(None, {token and auth.weakness(token) for token in tokens}):
        warnings.warn(warning, stacklevel=sites.depth())
    return Cluster(devices, absent=list(absent or ()))


def _routes(name: Address, found: list[Address]) -> Iterator[tuple[Address, Address, Address]]:
    """What to call each worker that was found, where to connect to it, and where that is now.

    A name that stands for one machine is kept, and over IPv4 it is looked up again for each new
    connection, which follows a worker that moves. Several machines are told apart by number.
    """
    one_machine = len({address.is_ipv6 for address in found}) == len(found)
    for address in found:
        if one_machine and address == found[0]:
            yield name, address if address.is_ipv6 else name, address
        else:
            yield address, address, address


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
        try:
            return auth.find_token()
        except (OSError, ValueError) as error:
            raise AuthenticationError(f"cannot get the token: {error}") from None
    if not isinstance(token, str):
        raise TypeError(f"connect: a token must be a string, not {type(token).__name__}")
    return auth.clean(token) or None
