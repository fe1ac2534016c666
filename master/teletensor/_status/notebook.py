"""Clusters and tensors as HTML, for notebooks.

It has no script and no colours of its own, so it suits any theme and survives a sanitiser. All text
becomes HTML in `_tag`, which escapes it.
"""

import dataclasses
import html
from collections.abc import Iterable, Sequence

import numpy as np

from teletensor._base.errors import Error
from teletensor._core.attach import attach
from teletensor._core.device import Device
from teletensor._core.tensor import Tensor
from teletensor._ops import printing
from teletensor._sparse.backing import Sparse
from teletensor._status.observer import Observer, WorkerStatus, look_at
from teletensor_protocol.limits import format_size

_PATIENCE = 1.0  # Seconds, after which a worker is shown as busy or down.
_GAP = "\N{MIDLINE HORIZONTAL ELLIPSIS}"
_MAX_SIDE = 40  # The rows or columns of a grid. With more, a cell for each element is unreadable.


def cluster_html(devices: Sequence[Device], *, is_open: bool) -> str:
    title = f"Cluster of {len(devices)} worker{'s' * (len(devices) != 1)}"
    headings = ["Worker", "Device", "State"]
    rows = [[each.address, f"{each.hardware} ({each.backend})"] for each in devices]
    if not is_open:
        return _div(_tag("b", title), _table(headings, [[*row, "closed"] for row in rows]))
    observers = [_observer(device) for device in devices]
    try:
        workers = look_at(observers)
    finally:
        for observer in observers:
            observer.close()
    headings += ["Memory", "Clients", "Published"]
    rows = [[*row, each.state, *_figures(each)] for row, each in zip(rows, workers, strict=True)]
    errors = [_tag("p", each.error) for each in workers if each.error]
    return _div(_tag("b", title), _table(headings, rows), *errors)


def _observer(device: Device) -> Observer:
    """With a session of its own, which neither waits behind our calls nor uses up our errors."""
    target = dataclasses.replace(device._link.target, timeout=_PATIENCE, lease=0.0, lane=None)
    return Observer(device.address, lambda: attach({device.address: target}, list)[0], _PATIENCE)


def _figures(worker: WorkerStatus) -> list[str]:
    if (report := worker.report) is None:
        return ["", "", ""]
    memory = f"{format_size(report.allocated)} of {format_size(report.limit)}"
    return [memory, str(len(report.clients)), str(report.published_count)]


def tensor_html(x: Tensor) -> str:
    facts = [f"shape {x.shape}", str(x.dtype), format_size(x.nbytes)]
    if x.is_sparse:
        facts.append(f"sparse, nnz {x.nnz}")
    if x.sharded_dim is None:
        facts.append(f"on {_place(x.shards[0])}")
        shards = ""
    else:
        table = _table(["Worker", "Shape"], [(_place(each), each.shape) for each in x.shards])
        shards = f"<details>{_tag('summary', f'sharded on dim {x.sharded_dim}')}{table}</details>"
    try:
        values = _values(x)
    except (Error, ValueError) as error:  # The second is for a closed cluster.
        values = _tag("pre", f"Its values cannot be read: {error}")
    return _div(_tag("b", "Tensor "), _tag("span", ", ".join(facts)), values, shards)


def _place(x: Tensor) -> str:
    return x.device.address if isinstance(x.device, Device) else repr(x.device)


def _values(x: Tensor) -> str:
    if isinstance(x._data, Sparse) or x.ndim != 2 or not x.numel():
        return _tag("pre", printing.summary(x) if x.is_sparse else printing.elements(x))
    rows, columns = printing.positions(x)
    if max(len(rows), len(columns)) > _MAX_SIDE:
        return _tag("pre", printing.elements(x))
    values = printing.edges(x)
    # Formatted together, all elements get the same precision and notation.
    text = np.array2string(values.ravel(), threshold=values.size, separator="\0")
    cells = np.reshape([cell.strip() for cell in text[1:-1].split("\0")], values.shape).tolist()
    body = [
        [_GAP if None in (row, at) else cell for at, cell in zip(columns, line, strict=True)]
        for row, line in zip(rows, cells, strict=True)
    ]
    return _table(["", *map(_label, columns)], body, map(_label, rows))


def _label(position: int | None) -> object:
    return _GAP if position is None else position


def _table(
    headings: Iterable[object], rows: Iterable[Iterable[object]], labels: Iterable[object] = ()
) -> str:
    head = "".join(_tag("th", each) for each in headings)
    starts = (_tag("th", each) for each in labels)
    lines = (next(starts, "") + "".join(_tag("td", cell) for cell in row) for row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _tag(name: str, text: object) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"


def _div(*parts: str) -> str:
    return f"<div>{''.join(parts)}</div>"
