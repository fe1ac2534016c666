"""Works out from the workers' reports which names have fewer copies than they should."""

from collections.abc import Sequence
from typing import NamedTuple

from teletensor._status.observer import WorkerStatus
from teletensor_protocol.messages.status import Replication


class Shortage(NamedTuple):
    name: str
    copies: int  # The fewest that any part has, on the workers that are up.
    replicas: int


def shortages(workers: Sequence[WorkerStatus]) -> list[Shortage]:
    reports = [each.report for each in workers if each.report]
    newest: dict[str, Replication] = {}
    sound: set[tuple[str, bytes]] = set()
    for report in reports:
        for each in report.replicated:
            newest[each.name] = max(each, newest.get(each.name, each), key=lambda one: one.number)
            if each.is_here:
                sound.add((each.name, report.worker))
    found = []
    for name, (_, _, holders, owners, _) in sorted(newest.items()):
        copies = min(sum((name, holders[rank]) in sound for rank in ranks) for ranks in owners)
        found.append(Shortage(name, copies, len(owners[0])))
    return [each for each in found if each.copies < each.replicas]
