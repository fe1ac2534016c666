"""Asks a worker whether it is serving: `python -m teletensor_worker.health [HOST:PORT]`.

The question is a hello that resumes a session from a worker that never was. To turn it down, the
worker must accept our token and have its core answer, which it does while an op runs too. No
session is opened, so the check holds no memory, takes no client's place and writes no log line.

An op that holds the worker's interpreter keeps that answer back. libzmq's own thread still greets a
connection, and ends one that has the wrong token. A frozen process does neither.
"""

import argparse
import contextlib
import secrets
import socket
import sys
import time

import zmq

from teletensor_protocol import auth, codec, limits, sockets
from teletensor_protocol import messages as m
from teletensor_protocol.address import Address

_PATIENCE = 1.0  # For the core's answer, before we look for other signs of life.
_GRACE_MILLISECONDS = 250
_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED


def is_serving(address: Address, keys: auth.Keys | None, timeout: float) -> bool:
    deadline, endpoint = time.monotonic() + timeout, str(address)
    options = sockets.client_options(endpoint, timeout) | (keys.client_options() if keys else {})
    hello = m.Hello(limits.VERSIONS, secrets.token_bytes(limits.SECRET_BYTES), b"nobody", 0, 0.0)
    with zmq.Context() as context:
        events = _ENDED | zmq.EVENT_CONNECTED
        ours = sockets.Monitored(context.socket(zmq.DEALER), endpoint, options, events)
        with contextlib.closing(ours):
            ours.socket.send(codec.encode(hello))
            seen: list[int] = []
            while (left := deadline - time.monotonic()) > 0:
                if ours.socket.poll(int(min(left, timeout / 4, _PATIENCE) * 1000) + 1):
                    answer, _ = codec.decode_to_master(ours.socket.recv())
                    return isinstance(answer, m.Closed) and answer.code == "restarted"
                # Once it has greeted a later connection, it has had its chance to end ours.
                is_alive = _greets(address, left / 2) and not ours.socket.poll(_GRACE_MILLISECONDS)
                seen += [event for event, _ in ours.events()]
                if is_alive and seen == [zmq.EVENT_CONNECTED]:
                    return True
    return False


def _greets(address: Address, timeout: float) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(address, timeout) as connection:
        return connection.recv(1) == b"\xff"  # How a ZMTP greeting starts.
    return False


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m teletensor_worker.health",
        description="Exit with 0 if a worker is serving, and with 1 if not.",
    )
    parser.add_argument("address", nargs="?", default="127.0.0.1", metavar="HOST:PORT")
    parser.add_argument("--timeout", type=float, default=5.0, metavar="SECONDS")
    parser.add_argument("--insecure", action="store_true", help="for a worker with no token")
    args = parser.parse_args()
    try:
        address = Address.parse(args.address)
        token = None if args.insecure else auth.find_token()
        if token is None and not args.insecure:
            sys.exit(f"no token: set {auth.TOKEN_VARIABLE} or {auth.TOKEN_FILE_VARIABLE}")
        keys = None if token is None else auth.derive_keys(token)
        if not is_serving(address, keys, max(args.timeout, 0)):
            sys.exit(f"no worker with this token answered at {address} in {args.timeout:g} s")
    except (OSError, ValueError, zmq.ZMQError) as error:
        sys.exit(f"cannot check {args.address}: {error}")


if __name__ == "__main__":
    main()
