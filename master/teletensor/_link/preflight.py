"""Finds out what is at an address, since ZeroMQ reports every kind of trouble as silence.

A ZeroMQ peer starts with a 64-byte greeting that names its security mechanism, and libzmq sends it
however busy the worker is.
"""

import socket
import time

from teletensor._errors import AuthenticationError, ConnectError
from teletensor_protocol.address import Address

_GREETING = b"\xff" + bytes(7) + b"\x01\x7f" + b"\x03\x01"  # ZMTP 3.1, up to the mechanism.
_REFUSED_SECONDS = 3.0  # How long a closed port is taken for a worker that is still starting.


def _mechanism(connection: socket.socket) -> bytes | None:
    connection.sendall(_GREETING)
    with connection.makefile("rb") as stream:
        greeting = stream.read(32)
    if len(greeting) < 32:
        raise ConnectionResetError("the connection was closed at once, as by a tunnel to nowhere")
    return greeting[12:].rstrip(b"\0") if greeting[0] == 0xFF and greeting[9] & 1 else None


def check(address: Address, *, has_token: bool, timeout: float) -> Address:
    """Raises unless a worker seems to be there. Returns the numeric address that answered."""
    started = time.monotonic()
    while True:
        try:
            with socket.create_connection(address, min(timeout, 3600)) as connection:
                found = Address(*connection.getpeername()[:2])
                mechanism = _mechanism(connection)
            break
        except (OSError, UnicodeError) as error:
            waited = time.monotonic() - started
            if not isinstance(error, ConnectionError) or waited > min(timeout, _REFUSED_SECONDS):
                raise ConnectError(
                    f"cannot reach a worker at {address}: {error}. Check the address, and that "
                    "teletensor-worker runs there with a --bind that this machine can reach"
                ) from None
            time.sleep(0.1)
    if mechanism not in (b"CURVE", b"NULL"):
        raise ConnectError(f"what listens at {address} is not a teletensor worker; check the port")
    if mechanism == b"CURVE" and not has_token:
        raise AuthenticationError(
            f"the worker at {address} wants a token. Pass token= (without insecure=True), set "
            "TELETENSOR_TOKEN, or copy the worker's ~/.config/teletensor/token to this machine"
        )
    if mechanism == b"NULL" and has_token:
        raise AuthenticationError(
            f"the worker at {address} runs with --insecure and cannot prove who it is. Restart it "
            "with a token, or pass insecure=True"
        )
    return found
