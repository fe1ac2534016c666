"""Finds out what is behind a name, since ZeroMQ reports every kind of trouble as silence.

A ZeroMQ peer starts with a 64-byte greeting that names its security mechanism, and libzmq sends it
however busy the worker is.

A name may stand for several workers, and each of them must answer: a cluster that is quietly short
of one is worse than an error. But a name often lists the same machines under both IPv4 and IPv6,
while workers listen on one of the two. So one family that answers in full excuses the other.
"""

import encodings.idna  # noqa: F401 (a lookup needs it; see teletensor_protocol.imports)
import errno
import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TypeVar

from teletensor._base.errors import AuthenticationError, ConnectError
from teletensor._client.contexts import shortage
from teletensor_protocol.address import Address

T = TypeVar("T")

_GREETING = b"\xff" + bytes(7) + b"\x01\x7f" + b"\x03\x01"  # ZMTP 3.1, up to the mechanism.
_REFUSED_SECONDS = 3.0  # How long a closed port is taken for a worker that is still starting.
_STRAGGLER_SECONDS = 0.25  # How long a silent address is waited for, once it is excused.

Absent = dict[str, str]  # Workers that could not be reached, and why.
_Probes = dict[Address, Future[bytes | None]]


def in_background(function: Callable[[], T]) -> Future[T]:
    """An executor would make the interpreter's exit wait for a host that never answers."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="teletensor-preflight", daemon=True).start()
    return future


def find_workers(
    name: Address, *, has_token: bool, timeout: float, absent: Absent | None = None
) -> list[Address]:
    """The numeric addresses of `name` at which workers seem to be, in order.

    Raises if one is missing, unless that can be noted in `absent`.
    """
    started = time.monotonic()
    probes: _Probes = {}
    try:
        addresses = _resolve(name)
    except ConnectError as error:
        if absent is None:
            raise
        absent[str(name)] = str(error)
        return []
    while True:
        for address in addresses:
            if address not in probes or probes[address].exception():
                probes[address] = in_background(partial(_mechanism, address, timeout))
        while pending := [probe for probe in probes.values() if not probe.done()]:
            patience = _STRAGGLER_SECONDS if _suffices(probes, _answered(probes)) else None
            if not wait(pending, patience, FIRST_COMPLETED).done:
                break
        found = _answered(probes)
        if _suffices(probes, found):
            break
        errors = {at: probes[at].exception() for at in addresses if at not in found}
        starting = any(isinstance(error, ConnectionError) for error in errors.values())
        if not starting or time.monotonic() - started > min(timeout, _REFUSED_SECONDS):
            for address, cause in errors.items():
                where = _describe(name, address)
                if absent is None:
                    raise _unreachable(where, cause)
                absent[where] = str(_unreachable(where, cause))
            break
        time.sleep(0.1)
    for address in found:
        _check_access(_describe(name, address), probes[address].result(), has_token)
    return found


def _resolve(name: Address) -> list[Address]:
    """Sorted, since name servers shuffle their answers."""
    try:
        entries = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _unreachable(str(name), error) from None
    hosts = {ipaddress.ip_address(entry[4][0]) for entry in entries}
    return [Address(str(ip), name.port) for ip in sorted(hosts, key=lambda ip: (ip.version, ip))]


def _mechanism(address: Address, timeout: float) -> bytes | None:
    with socket.create_connection(address, min(timeout, 3600)) as connection:
        connection.sendall(_GREETING)
        with connection.makefile("rb") as stream:
            greeting = stream.read(32)
    if len(greeting) < 32:
        raise ConnectionResetError("the connection was closed at once, as by a tunnel to nowhere")
    return greeting[12:].rstrip(b"\0") if greeting[0] == 0xFF and greeting[9] & 1 else None


def _answered(probes: _Probes) -> list[Address]:
    return [at for at, probe in probes.items() if probe.done() and not probe.exception()]


def _suffices(probes: _Probes, answered: list[Address]) -> bool:
    """Whether one family has answered in full, and can stand for the whole of the other."""
    four, six = ({at for at in probes if at.is_ipv6 == is_ipv6} for is_ipv6 in (False, True))
    return any(
        family
        and family.issubset(answered)
        and (len(family) >= len(other) or other.isdisjoint(answered))
        for family, other in ((four, six), (six, four))
    )


def _describe(name: Address, address: Address) -> str:
    return str(name) if name == address else f"{name} ({address.host})"


def _unreachable(where: str, error: BaseException | None) -> ConnectError:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return shortage(error)
    return ConnectError(
        f"cannot reach a worker at {where}: {error}. Check the address, and that "
        "teletensor-worker runs there with a --bind that this machine can reach"
    )


def _check_access(where: str, mechanism: bytes | None, has_token: bool) -> None:
    if mechanism not in (b"CURVE", b"NULL"):
        raise ConnectError(f"what listens at {where} is not a teletensor worker; check the port")
    if mechanism == b"CURVE" and not has_token:
        raise AuthenticationError(
            f"the worker at {where} wants a token. Pass token= (without insecure=True), set "
            "TELETENSOR_TOKEN, or copy the worker's ~/.config/teletensor/token to this machine"
        )
    if mechanism == b"NULL" and has_token:
        raise AuthenticationError(
            f"the worker at {where} runs with --insecure and cannot prove who it is. Restart it "
            "with a token, or pass insecure=True"
        )
