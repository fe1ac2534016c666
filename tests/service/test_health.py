"""The health check. tests/compose runs it as Docker does, during a long op too."""

import os
import subprocess
import sys

from teletensor_protocol import auth
from teletensor_protocol.address import Address
from teletensor_worker.health import is_serving
from tests.support.workers import TOKEN


def test_it_passes_only_for_a_live_worker_with_our_token_and_leaves_no_trace(workers):
    worker = workers.start()
    address, keys, log = Address.parse(worker.address), auth.derive_keys(TOKEN), worker.log()
    assert all(is_serving(address, keys, 10) for _ in range(20))
    assert worker.log() == log
    assert not is_serving(address, auth.derive_keys("another token"), 0.2)
    assert not is_serving(address, None, 0.2)
    worker.freeze()
    assert not is_serving(address, keys, 0.2)


def test_the_command_says_why_it_fails(workers):
    worker = workers.start()
    for token, timeout, status, said in [(TOKEN, 10, 0, ""), ("wrong", 0.1, 1, "no worker with")]:
        done = subprocess.run(
            [sys.executable, "-m", "teletensor_worker.health", worker.address, f"--{timeout=}"],
            env=os.environ | {"TELETENSOR_TOKEN": token},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr[:14]) == (status, said)
