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
AWAKE_SECONDS = 0.0015 if HAS_SPARE_CORES else 0.0003

# A master that waits for a worker of its own stands in for a program that waits for its GPU. After
# this long, a wake-up is about a percent of the wait.
AWAKE_FOR_LOCAL_SECONDS = 0.006 if HAS_SPARE_CORES else AWAKE_SECONDS

# While a window of data is on its way, a late wake-up delays nothing, and libzmq's threads at both
# ends need a core each.
POLLS_IN_BULK = HAS_SPARE_CORES

# A thread that has given way waits out another's whole turn, where a sleeper would be woken at
# once. So with few cores, after a wait that long, threads sleep for a while.
_TURN_SECONDS = 0.001
_CROWDED_SECONDS = 0.1

_give_way = getattr(os, "sched_yield", lambda: None)
_crowded_until = 0.0


def poll(watched: Watched, seconds: float, *, awake: float) -> Sequence[tuple[object, int]]:
    """Returns those that are ready. It sleeps only after `awake` seconds."""
    global _crowded_until
    if awake and cores.COUNT > 1 and (now := time.perf_counter()) >= _crowded_until:
        deadline = now + awake
        while now < deadline:
            if ready := zmq.zmq_poll(watched, 0):
                return ready
            _give_way()  # On a busy machine, the sender may need this core.
            now = time.perf_counter()
        if now > deadline + _TURN_SECONDS and not HAS_SPARE_CORES:
            _crowded_until = now + _CROWDED_SECONDS
    return zmq.zmq_poll(watched, int(seconds * 1000))
