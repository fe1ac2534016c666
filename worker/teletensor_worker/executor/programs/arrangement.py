"""How a run's inputs lie: which of them overlap, and which start off the alignment.

The passes take inputs to be aligned and apart. So inputs that are not become views of a wider
*region*, and a program is compiled once for each such arrangement that it meets.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from teletensor_worker.errors import InvalidError
from teletensor_worker.executor.programs.definition import Definition
from teletensor_worker.ops.graph import ALIGNMENT


class Shift(NamedTuple):
    input: int
    region: int  # The input whose number the region takes.
    nbytes: int  # From the start of the region.


Arrangement = tuple[Shift, ...]  # It leaves out the inputs that are regions as they stand.


def arrange(
    definition: Definition, storages: Sequence[int], offsets: Sequence[int]
) -> tuple[Arrangement, list[int]]:
    """Also returns where each region starts in its storage."""
    starts = list(offsets)
    groups = _overlapping(definition, storages, offsets) if definition.written else []
    grouped = {member for group in groups for member in group}
    groups += [[at] for at, start in enumerate(offsets) if start % ALIGNMENT and at not in grouped]
    shifts = []
    for group in groups:
        region = group[0]
        starts[region] = offsets[region] - offsets[region] % ALIGNMENT
        for member in group:
            if offsets[member] % definition.itemsizes[member]:
                raise InvalidError("an input starts in the middle of an element")
            shifts.append(Shift(member, region, offsets[member] - starts[region]))
    return tuple(sorted(shifts)), starts


def _overlapping(
    definition: Definition, storages: Sequence[int], offsets: Sequence[int]
) -> list[list[int]]:
    """The groups that matter because a member is written, each in order of their offsets."""
    if len(set(storages)) == len(storages):
        return []
    sharing = defaultdict(list)
    for at, storage in enumerate(storages):
        if definition.sizes[at]:
            sharing[storage].append(at)
    groups: list[list[int]] = []
    for members in sharing.values():
        reach = 0
        for member in sorted(members, key=offsets.__getitem__):
            # A region reaches back to the alignment, and a write may copy all of it.
            if offsets[member] - offsets[member] % ALIGNMENT >= reach:
                groups.append([])
            groups[-1].append(member)
            reach = max(reach, offsets[member] + definition.sizes[member])
    return [g for g in groups if len(g) > 1 and any(member in definition.written for member in g)]
