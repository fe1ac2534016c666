"""The options that say which workers to use, and how to reach them."""

import argparse
import os
from typing import Protocol

from teletensor._cluster.connect import WORKERS_VARIABLE
from teletensor_protocol.address import Address

THIS_MACHINE = Address.parse("127.0.0.1")  # Where a worker listens unless it is told otherwise.

_MAX_SECONDS = 86_400


class Commands(Protocol):
    """What `add_subparsers` returns."""

    def add_parser(self, name: str, *, help: str, description: str) -> argparse.ArgumentParser: ...


def seconds(text: str) -> float:
    if not 0 < float(text) <= _MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and {_MAX_SECONDS} seconds")
    return float(text)


def address_list(text: str) -> str:
    try:
        addresses([text])
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_connection(parser: argparse.ArgumentParser, *, timeout: float) -> None:
    add = parser.add_argument_group("workers").add_argument
    add(
        "-w",
        "--workers",
        type=address_list,
        action="append",
        default=[],
        metavar="HOST:PORT,...",
        help=f"default: ${WORKERS_VARIABLE}",
    )
    add("--insecure", action="store_true", help="for workers that have no token")
    add(
        "--timeout",
        type=seconds,
        default=timeout,
        metavar="SECONDS",
        help="how long to wait for a worker that does not answer (default: %(default)g)",
    )


def addresses(given: list[str]) -> list[Address]:
    """Those given, else those in the environment. Each string may hold several."""
    texts = ",".join(given or [os.environ.get(WORKERS_VARIABLE, "")]).split(",")
    return list(dict.fromkeys(Address.parse(text) for text in texts if text.strip()))
