"""What the fault tests share, besides fixtures."""

import contextlib
import os
import secrets
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import zmq

import teletensor as tt
from teletensor_protocol import auth, codec, limits
from teletensor_protocol import messages as m
from tests.support.workers import TOKEN

TIMEOUT = 1.0
BOUND = TIMEOUT + 2  # What is promised.
MiB = 2**20


def connect(*ends, **options):
    """Attaches to workers or proxies."""
    addresses = [end.address for end in ends]
    return tt.connect(*addresses, **{"token": TOKEN, "timeout": TIMEOUT} | options)


def start_rigged(workers, gate, *arguments, **options):
    launcher = [Path(__file__).with_name("rigged_worker.py"), gate]
    return workers.start(*arguments, launcher=launcher, **options)


@contextlib.contextmanager
def raises_within(seconds, error, match):
    started = time.monotonic()
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert time.monotonic() - started < seconds


@contextlib.contextmanager
def running(source, worker=None, *arguments):
    """A client program, which finds `worker` in its environment."""
    env = os.environ | {"TELETENSOR_TOKEN": TOKEN}
    if worker is not None:
        env["TELETENSOR_WORKERS"] = worker.address
    command = [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def raw_client(worker, key=None):
    """A socket that has been welcomed, and follows none of the protocol's other rules."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo, socket.rcvhwm, socket.sndhwm = 0, 30_000, 1, 16
        socket.routing_id = b"r" + secrets.token_bytes(16)
        for option, value in auth.derive_keys(TOKEN).client_options().items():
            socket.set(option, value)
        socket.connect(worker.address)
        key = key or secrets.token_bytes(16)
        socket.send(codec.encode(m.Hello(limits.VERSIONS, key, None, 0, 0.0)))
        assert isinstance(codec.decode_to_master(socket.recv())[0], m.Welcome)
        yield socket
