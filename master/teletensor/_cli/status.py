"""`teletensor status`"""

import argparse
import contextlib
import json
import math
import socket
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager
from functools import partial
from ipaddress import ip_address
from typing import Any

import teletensor as tt
from teletensor._cli import options
from teletensor._cli.wording import explain
from teletensor._client.preflight import in_background
from teletensor._status.copies import shortages
from teletensor._status.observer import Observer, WorkerStatus, look_at
from teletensor_protocol.address import Address
from teletensor_protocol.messages.status import Report


def add_to(commands: options.Commands) -> None:
    parser = commands.add_parser(
        "status",
        help="show each worker's GPU, memory, clients and published tensors",
        description="Shows each worker's GPU, memory, clients and published tensors. "
        "Exits with 1 if one is down.",
    )
    add = parser.add_argument
    add(
        "addresses",
        type=options.address_list,
        nargs="*",
        metavar="HOST:PORT",
        help="the same as --workers; with none anywhere, the default port of this machine",
    )
    add("--json", action="store_true", help="print JSON; with --watch, one line for each look")
    add("--watch", action="store_true", help="look again and again, until Ctrl-C")
    add(
        "--interval",
        type=options.seconds,
        default=2.0,
        metavar="SECONDS",
        help="the pause between looks (default: %(default)g)",
    )
    options.add_connection(parser, timeout=2.0)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    with contextlib.closing(_looks(args)) as looks, _display(args) as show:
        for workers in looks:
            show(workers)
    down = sum(each.state == "down" for each in workers)
    if down:
        verb = "is" if down == 1 else "are"
        print(f"teletensor: {down} of {len(workers)} workers {verb} down", file=sys.stderr)
    return 1 if down else 0


def _display(
    args: argparse.Namespace,
) -> AbstractContextManager[Callable[[list[WorkerStatus]], None]]:
    if args.json:
        return contextlib.nullcontext(partial(_print_json, indent=None if args.watch else 2))
    from teletensor._cli import tables

    return tables.screen(redrawn=args.watch)


def _looks(args: argparse.Namespace) -> Generator[list[WorkerStatus], None, None]:
    names = options.addresses(args.addresses + args.workers) or [options.THIS_MACHINE]
    observers: dict[Address, Observer] = {}  # One that has left its name stays, and shows as down.
    clusters: list[tt.Cluster] = []

    def attach(address: Address) -> tt.Device:
        cluster = tt.connect(str(address), insecure=args.insecure, timeout=args.timeout, lease=0)
        clusters.append(cluster)
        return cluster.devices[0]

    try:
        while True:
            for address in _workers_behind(names, args.timeout):
                if address not in observers:
                    attaching = partial(attach, address)
                    observers[address] = Observer(str(address), attaching, args.timeout)
            yield look_at(observers.values())
            if not args.watch:
                return
            time.sleep(args.interval)
    finally:
        for observer in observers.values():
            observer.close()  # All say goodbye at once, and are then waited for.
        for cluster in clusters:
            cluster.close()


def _workers_behind(names: list[Address], timeout: float) -> Iterator[Address]:
    """A name for several machines gives way to their addresses, so that each can be down alone."""
    searches = {
        name: in_background(partial(socket.getaddrinfo, *name, type=socket.SOCK_STREAM))
        for name in names
    }
    wait(searches.values(), timeout)
    for name, search in searches.items():
        entries = search.result() if search.done() and not search.exception() else []
        found = {ip_address(entry[4][0]) for entry in entries}
        family = max(([ip for ip in found if ip.version == v] for v in (4, 6)), key=len)
        if len(family) > 1:
            yield from (Address(str(ip), name.port) for ip in sorted(family, key=int))
        else:
            yield name


def _print_json(workers: list[WorkerStatus], indent: int | None) -> None:
    short = [each._asdict() for each in shortages(workers)]
    look = {"workers": list(map(_as_json, workers)), "short_of_copies": short}
    print(json.dumps(look, indent=indent), flush=True)


def _as_json(worker: WorkerStatus) -> dict[str, Any]:
    """Every worker has every key, with null for what is not known."""
    figures: dict[str, Any] = dict.fromkeys(Report._fields)
    if report := worker.report:
        clients = [client._asdict() for client in report.clients]
        for client in clients:
            if client["lease_left"] == math.inf:  # JSON has no infinity.
                client["lease_left"] = sys.float_info.max
        published = [each._asdict() for each in report.published]
        figures = report._asdict() | {"clients": clients, "published": published}
    del figures["worker"], figures["replicated"]  # These serve only to find the shortages.
    return {
        "address": worker.address,
        "state": worker.state,
        "error": worker.error and explain(worker.error),
        "backend": worker.backend,
        "hardware": worker.hardware,
        **figures,
    }
