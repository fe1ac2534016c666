"""What a request reads and writes, which decides whether it can change places with another."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from teletensor_protocol import messages as m
from teletensor_protocol.messages import files, programs, published
from teletensor_worker.executor.programs import Programs

CATALOG = "catalog"  # Read by whatever names a published tensor.

_READERS = (m.Read, m.SharedRead, m.Offer, files.WriteFile, published.Part)
_STORAGE_FIELDS = ("storage", "column")
# Requests that agree in one of these keep their order.
_SUBJECT_FIELDS = ("handle", "name", "receiver", "source")


class Footprint(NamedTuple):
    """Ids of storages and programs, and subjects such as `("handle", 3)`."""

    reads: set[Hashable]
    writes: set[Hashable]

    def clashes_with(self, other: "Footprint") -> bool:
        return not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.reads.isdisjoint(other.writes)
        )

    def add(self, other: "Footprint") -> None:
        self.reads.update(other.reads)
        self.writes.update(other.writes)


def footprint(request: m.Request, known: Programs) -> Footprint:
    if isinstance(request, m.Call | m.ShiftedCall):
        return Footprint({x for x in request.inputs if type(x) is int}, {*request.outputs})
    if isinstance(request, programs.RunProgram):
        written = known.written_inputs(request)
        return Footprint({request.program, *request.inputs}, {*request.outputs, *written})
    if isinstance(request, programs.DefineProgram | programs.ExtendProgram):
        return Footprint(set(), {request.program})
    if isinstance(request, programs.ExplainProgram):
        return Footprint({request.program}, set())
    result = Footprint({CATALOG} if isinstance(request, published.Request) else set(), set())
    for record, field, value in _fields(request):
        if field in _STORAGE_FIELDS:
            (result.reads if isinstance(record, _READERS) else result.writes).add(value)
        elif field == "storages":
            result.writes.update(value)
        elif record is request and field in _SUBJECT_FIELDS:
            result.writes.add((field, value))
    return result


def _fields(record: Any) -> Iterator[tuple[object, str, Any]]:
    """Those of the records inside it too."""
    for field, value in zip(getattr(record, "_fields", ()), record, strict=False):
        yield record, field, value
    for value in record:
        if isinstance(value, tuple):
            yield from _fields(value)
