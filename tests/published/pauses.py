"""Stops a real client between two of its requests."""

import contextlib
import functools
import itertools

import teletensor as tt
from teletensor_protocol import messages as m
from teletensor_protocol.messages import published as p


@contextlib.contextmanager
def pausing(cluster, count, interlude):
    """Calls `interlude` once, when `count` requests have run. Yields a list of what it returned."""
    sent, results = itertools.count(), []

    def hook(device):
        def send(session, request):
            if isinstance(request, p.Request) and next(sent) == count:
                for each in cluster.devices:
                    each._ask(each._link.live_session(), m.Noop(), m.Done)
                results.append(interlude())
            return tt.Device._send(device, session, request)

        return send

    for device in cluster.devices:
        device._send = hook(device)
    try:
        yield results
    finally:
        for device in cluster.devices:
            del device._send


class Killed(BaseException):
    pass


def kill(cluster):
    """The workers hear no more from it, and its sessions end."""
    cluster.close()
    raise Killed


@contextlib.contextmanager
def before(cluster, kind, interlude):
    """Calls `interlude` just before the cluster sends its first request of that kind."""
    waiting = [interlude]

    def send(device, session, request):
        if type(request) is kind and waiting:
            waiting.pop()()
        return tt.Device._send(device, session, request)

    for device in cluster.devices:
        device._send = functools.partial(send, device)
    try:
        yield
    finally:
        for device in cluster.devices:
            del device._send
