"""Which requests a worker can be asked.

Every worker has those of the first release. Any other is optional: a worker names those that it has
in its welcome. So a request that is added to `messages.Request` needs nothing here.
"""

import typing

from teletensor_protocol import messages as m
from teletensor_protocol.schema import tag

_REQUIRED = frozenset(
    """
    call write read sharedwrite sharedread resize synchronize dismiss memory noop offer take
    findfiles openfile readfile skipfile createfile joinfile writefileheader writefile commitfile
    closefile lookupname holdname listnames stageversion storeversion claimname commitversion
    settleversion withdrawversion dropversion describeversion borrowversion status
    """.split()  # noqa: SIM905 (a list would take 35 lines)
)

REQUESTS: dict[str, type] = {
    tag(request): request for request in typing.get_args(m.Request) if request is not m.Unknown
}
_KNOWN = REQUESTS | {tag(m.Absent): m.Absent}  # It is no request, but is announced like one.
OPTIONAL = tuple(name for name in _KNOWN if name not in _REQUIRED)


def lacking(welcome: m.Welcome) -> frozenset[type]:
    """The requests that we know and the worker does not."""
    return frozenset(_KNOWN[name] for name in OPTIONAL if name not in welcome.requests)
