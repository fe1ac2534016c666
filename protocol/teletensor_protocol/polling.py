"""How both ends wait for a frame."""

import os
import time
from typing import Any

import zmq

# Waking a sleeping core takes from tens to hundreds of microseconds, which is most of a small
# round trip. So a thread that expects a frame soon stays awake for this long.
_EAGER_SECONDS = 0.0015

_give_way = getattr(os, "sched_yield", lambda: None)


def poll(watched: list[tuple[Any, int]], seconds: float, *, eager: bool) -> list[tuple[Any, int]]:
    """Returns those of the (socket or file descriptor, events) pairs that are ready."""
    if eager:
        deadline = time.perf_counter() + _EAGER_SECONDS
        while time.perf_counter() < deadline:
            if ready := zmq.zmq_poll(watched, 0):
                return ready
            _give_way()  # With few cores, the sender may need this one.
    return zmq.zmq_poll(watched, int(seconds * 1000))
