"""How both ends wait for a frame."""

import os
import time
from collections.abc import Sequence
from typing import TypeAlias

import zmq

from teletensor_protocol import cores
from teletensor_protocol.sockets import Socket

Watched: TypeAlias = "list[tuple[Socket | int, int]]"  # Sockets or descriptors, with events.

# Waking a sleeping core takes from tens to hundreds of microseconds, which is most of a small
# round trip. So a thread that expects a frame soon stays awake for this long. With few cores it
# does so only for one round trip's length, since others may need its core.
HAS_SPARE_CORES = cores.COUNT >= 8
_EAGER_SECONDS = 0.0015 if HAS_SPARE_CORES else 0.0003

_give_way = getattr(os, "sched_yield", lambda: None)


def poll(watched: Watched, seconds: float, *, eager: bool) -> Sequence[tuple[object, int]]:
    """Returns those that are ready."""
    if eager and cores.COUNT > 1:
        deadline = time.perf_counter() + _EAGER_SECONDS
        while time.perf_counter() < deadline:
            if ready := zmq.zmq_poll(watched, 0):
                return ready
            _give_way()  # On a busy machine, the sender may need this core.
    return zmq.zmq_poll(watched, int(seconds * 1000))
