"""The ZeroMQ contexts that connections share. Each takes five descriptors and two threads."""

import contextlib
import errno
import os
import socket
import threading

import zmq

from teletensor._base.errors import ConnectError
from teletensor_protocol import cores
from teletensor_protocol.sockets import Context

_MOST = min(cores.COUNT, 4)  # Each encrypts on one core.
_DESCRIPTORS = 12  # For a context and a connection, with some to spare.

_users: dict[Context, int] = {}
_lock = threading.Lock()  # No thread that runs signal handlers takes it.


def check_descriptors() -> None:
    """Raises OSError if there are too few, where libzmq would abort the process."""
    with contextlib.ExitStack() as stack:
        for _ in range(_DESCRIPTORS):
            stack.enter_context(socket.socket())


def shortage(error: OSError | zmq.ZMQError) -> ConnectError:
    cure = "; close some, or raise the limit with `ulimit -n`" * (error.errno == errno.EMFILE)
    return ConnectError(f"this process cannot open another connection: {error.strerror}{cure}")


def acquire() -> Context:
    with _lock:
        if len(_users) < _MOST:
            _users[zmq.Context()] = 0
        context = min(_users, key=_users.__getitem__)
        _users[context] += 1
    return context


def release(context: Context) -> None:
    """The caller's sockets must be closed."""
    with _lock:
        _users[context] -= 1
        if _users[context]:
            return
        del _users[context]
    context.destroy(linger=0)


def _forget_all() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_users)  # Collecting them would warn.
    _users.clear()


_inherited: list[Context] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
