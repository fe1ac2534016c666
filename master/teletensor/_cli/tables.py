"""What `teletensor status` draws. All text goes in as `Text`, so that none is taken for markup."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from teletensor._cli.wording import explain, printable
from teletensor._status.copies import shortages
from teletensor._status.observer import WorkerStatus
from teletensor_protocol.limits import format_size

Row: TypeAlias = list[str | Text]

_STYLES = {"up": "green", "busy": "yellow", "down": "bold red"}
_NUMBERS = {"MEMORY", "LIMIT", "CLIENTS", "NAMES", "UPTIME", "STORAGES", "QUEUED", "SIZE"}
_NUMBERS |= {"COPIES", "REPLICAS"}
_UNWRAPPED = 10_000  # A width at which each row is one line, for grep.
_NARROWEST = 80  # With less room, folding would leave columns of one letter, or none.


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit by itself, with the status that stands for a worker that is down."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


@contextlib.contextmanager
def screen(*, redrawn: bool) -> Iterator[Callable[[list[WorkerStatus]], None]]:
    """A function that shows one look. If `redrawn`, each takes the place of the last."""
    console = _Console()
    if not console.is_terminal or (console.width < _NARROWEST and not redrawn):
        console = _Console(width=_UNWRAPPED)
    if not redrawn:
        yield lambda workers: console.print(Group(*_parts(workers)))
    elif console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda workers: live.update(_dated(workers), refresh=True)
    else:
        yield lambda workers: console.print(_dated(workers), Text())


def _dated(workers: list[WorkerStatus]) -> Group:
    return Group(Text(time.strftime("%Y-%m-%d %H:%M:%S"), "dim"), *_parts(workers))


def _parts(workers: list[WorkerStatus]) -> Iterator[RenderableType]:
    headings = "WORKER STATE DEVICE MEMORY LIMIT CLIENTS NAMES UPTIME"
    yield _table(headings, [_worker(each) for each in workers])
    for part in (
        _table("WORKER CLIENT MEMORY STORAGES QUEUED CONNECTION", _gather(_clients, workers)),
        _table("WORKER PUBLISHED SIZE", _gather(_published, workers)),
        _table("SHORT COPIES REPLICAS", [[*map(str, each)] for each in shortages(workers)]),
    ):
        if part.rows:
            yield from (Text(), part)
    if notes := [Text(f"{_name(each)}: {_note(each)}") for each in workers if not each.report]:
        yield from (Text(), *notes)


def _gather(
    rows: Callable[[WorkerStatus], Iterator[Row]], workers: list[WorkerStatus]
) -> list[Row]:
    return [[_name(each), *row] for each in workers for row in rows(each)]


def _table(headings: str, rows: list[Row]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings.split():
        table.add_column(
            heading,
            justify="right" if heading in _NUMBERS else "left",
            no_wrap=heading not in ("WORKER", "DEVICE", "PUBLISHED", "SHORT", "CONNECTION"),
            overflow="fold",
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    return table


def _name(worker: WorkerStatus) -> str:
    return worker.address.removeprefix("tcp://")


def _worker(worker: WorkerStatus) -> Row:
    figures = ["-"] * 5
    if report := worker.report:
        figures = [
            format_size(report.allocated),
            format_size(report.limit),
            str(len(report.clients)),
            str(report.published_count),
            _duration(report.uptime),
        ]
    state = Text(worker.state, _STYLES[worker.state])
    return [_name(worker), state, worker.hardware or "-", *figures]


def _clients(worker: WorkerStatus) -> Iterator[Row]:
    for client in worker.report.clients if worker.report else ():
        left = client.lease_left
        connection = "open" if left is None else f"gone, kept for {_duration(left)}"
        counts = str(client.storages), str(client.queued)
        yield [client.name, format_size(client.allocated), *counts, connection]


def _published(worker: WorkerStatus) -> Iterator[Row]:
    if report := worker.report:
        for name, nbytes in report.published:
            yield [name, format_size(nbytes)]
        if more := report.published_count - len(report.published):
            rest = report.published_bytes - sum(each.nbytes for each in report.published)
            yield [f"({more} more)", format_size(rest)]


def _note(worker: WorkerStatus) -> str:
    if worker.error is None:
        return "it greeted us, but gave no figures in time"
    return explain(worker.error)


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
