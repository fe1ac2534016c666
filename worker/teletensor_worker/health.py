"""Asks a worker whether it is serving: `python -m teletensor_worker.health [HOST:PORT]`.

The question is a hello that resumes a session from a worker that never was. To turn it down, the
worker must accept our token and have its core answer, which it does while an op runs too. No
session is opened, so the check holds no memory, takes no client's place and writes no log line.
"""

import argparse
import secrets
import sys

import zmq

from teletensor_protocol import auth, codec, limits, sockets
from teletensor_protocol import messages as m
from teletensor_protocol.address import Address


def is_serving(address: Address, keys: auth.Keys | None, timeout: float) -> bool:
    key = secrets.token_bytes(limits.SECRET_BYTES)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        options = sockets.client_options(str(address), timeout)
        sockets.configure(socket, options | (keys.client_options() if keys else {}))
        socket.connect(str(address))
        socket.send(codec.encode(m.Hello(limits.VERSIONS, key, b"nobody", 0, 0.0)))
        if not socket.poll(int(timeout * 1000)):
            return False
        answer, _ = codec.decode_to_master(socket.recv())
    return isinstance(answer, m.Closed) and answer.code == "restarted"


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
