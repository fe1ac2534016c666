"""Spreads a name evenly over a cluster's workers, from whatever copies are in reach."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teletensor._published import drafting
from teletensor._published.committing import bring_in
from teletensor._published.names import as_count, check_name
from teletensor._published.reading import HeldVersion, hold
from teletensor._published.rows import is_table
from teletensor._published.survey import NameSurvey
from teletensor._published.turns import Turn, in_turn
from teletensor._published.workers import Workers
from teletensor._sharded import cuts, moving
from teletensor._sharded.backing import Sharded
from teletensor._sharded.cuts import Pieces

if TYPE_CHECKING:
    from teletensor._core.backing import Backing
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor


def rebalance(devices: tuple[Device, ...], name: str, replicas: int | None) -> int:
    check_name("rebalance", name)
    wanted = None if replicas is None else as_count("rebalance", "replicas", replicas)
    workers = Workers("rebalance", devices)

    def write(turn: Turn) -> int | None:
        # A version that we cannot rule out may have been acknowledged, or read.
        held = hold(workers, name, adopts=True)
        count = held.contents.replicas if wanted is None else wanted
        drafting.check_replicas(workers, count)
        turn.allow_for(count * sum(item.layout.nbytes for item in held.contents.items))
        seen = _latest(held.survey)

        def fits(survey: NameSurvey) -> bool:
            return _latest(survey) == seen

        tensors, metadata = _arrange(devices, held, count), held.contents.metadata
        draft = drafting.draft_of(workers, name, tensors, count, metadata, fits)
        return bring_in(workers, held.survey, draft)

    return in_turn(workers, name, write)


def _latest(survey: NameSurvey) -> bytes | None:
    latest = survey.doubtful or survey.newest
    return latest.version.id if latest else None


def _arrange(
    devices: tuple[Device, ...], held: HeldVersion, replicas: int
) -> dict[str | None, Backing]:
    """A table is cut by rows, unless every worker is to have all of it.

    Other tensors that are held whole go, largest first, to the worker that has the least of them.
    """
    items = held.contents.items
    cuts_rows = replicas < len(devices) and is_table([item.layout for item in items])
    loads = dict.fromkeys(devices, 0)
    arranged: dict[int, Backing] = {}
    for at in sorted(range(len(items)), key=lambda at: -items[at].layout.nbytes):
        item, tensor = items[at], held.tensor(devices, at)
        if item.dim is not None or cuts_rows:
            dim = item.dim or 0
            spans = cuts.even_cut(devices, tensor.shape[dim])
            pieces = [_piece(tensor, dim, span) for span in spans]
            arranged[at] = Sharded.of(devices, Pieces(dim, pieces))
            continue
        # With a copy on every worker, the first ones stay together, as ops between them need.
        home = min(devices, key=loads.__getitem__) if replicas < len(devices) else devices[0]
        for device in drafting.ring(devices, home, replicas):
            loads[device] += tensor.nbytes
        whole = moving.on(tensor, home)
        arranged[at] = (
            Sharded.of(devices, Pieces(None, [whole])) if item.is_sharded else whole._data
        )
    return {item.key: arranged[at] for at, item in enumerate(items)}


def _piece(tensor: Tensor, dim: int, span: cuts.Span) -> Tensor:
    """A copy, since a view would keep all of the old part in memory."""
    return cuts.owned(moving.on(tensor.narrow(dim, span.start, span.length), span.device), tensor)
