"""The clusters that are open. The newest is where tensors go by default."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

# This registers the exit handler that lets go of zero-copy frames. Handlers run last to first, and
# `_close_all` must have stopped the sending of those frames by then.
import zmq.utils.garbage  # noqa: F401

if TYPE_CHECKING:
    from teletensor._cluster.cluster import Cluster

_open: list[Cluster] = []  # Oldest first.
_starting_default = threading.RLock()  # Or a signal handler could wait for the code under it.
_open_default: Callable[[], Cluster]


def set_opener(opener: Callable[[], Cluster]) -> None:
    """Says how to open a cluster when one is needed and none is open."""
    global _open_default
    _open_default = opener


def push(cluster: Cluster) -> None:
    _open.append(cluster)


def discard(cluster: Cluster) -> bool:
    """Returns whether it was open."""
    try:
        _open.remove(cluster)
    except ValueError:
        return False
    return True


def open_clusters() -> list[Cluster]:
    return list(_open)


def newest() -> Cluster | None:
    for cluster in _open[-1:]:
        return cluster
    return None


def default_cluster() -> Cluster:
    """The newest open cluster. With none, it opens one."""
    for cluster in _open[-1:]:
        return cluster
    with _starting_default:
        for cluster in _open[-1:]:
            return cluster
        return _open_default()


@atexit.register
def _close_all() -> None:
    for cluster in _open[::-1]:
        cluster.close()


def _forget_all() -> None:
    global _starting_default
    _starting_default = threading.RLock()
    while _open:
        for device in _open.pop()._devices:
            device._link.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
