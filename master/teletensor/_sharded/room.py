"""How many turns an op takes, so that its temporaries fit in the memory that workers have free."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from teletensor._client import transfers
from teletensor._sharded import cuts
from teletensor_protocol import messages as m

if TYPE_CHECKING:
    from teletensor._core.device import Device

_UNCHECKED_BYTES = 1 << 20  # So few are made in less time than it takes to ask whether they fit.
_MOST_TURNS = 32  # Each costs commands for every pair of workers, and more would save little.


def turns(devices: Iterable[Device], temporaries: int, results: int = 0) -> int:
    """Both counts are the bytes that one worker would take in a single turn. It may wait."""
    if temporaries <= _UNCHECKED_BYTES:
        return 1
    room = _least_free(cuts.reachable(list(dict.fromkeys(devices)))) - results
    return min(math.ceil(temporaries / max(room, 1)), _MOST_TURNS)


def _least_free(devices: Sequence[Device]) -> int:
    waits = []
    for device in devices:
        session = device._link.live_session()
        pending = device._send(session, m.Memory())
        waits.append(functools.partial(device._receive, session, pending, m.Usage))
    devices[0]._link.round_trips += 1
    return min(usage.limit - usage.allocated for usage, _ in transfers.wait_for_all(waits))
