"""teletensor-worker as an operator meets it."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import zmq

import teletensor as tt
from teletensor_protocol import auth, codec, limits
from teletensor_protocol import messages as m
from tests.support.workers import TOKEN, eventually


def test_it_logs_what_it_runs_on_and_stops_cleanly_on_sigterm(workers, backend):
    worker = workers.start("--memory-limit", "8GiB", backend=backend)
    with worker.connect() as cluster:
        x = tt.ones(3)
        assert x.sum().item() == 3
        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait(10) == 0
        with pytest.raises(tt.WorkerLostError, match="the worker was stopped"):
            x.numpy()
        for part in (f"running {backend}", cluster.devices[0].hardware, "8 GiB"):
            assert part in worker.log()
    assert TOKEN not in worker.log()


def test_it_makes_a_private_token_that_clients_find(workers, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    worker = workers.start(token=False)
    assert os.stat(tmp_path / ".config/teletensor/token").st_mode & 0o777 == 0o600
    with tt.connect(worker.address.removeprefix("tcp://")):
        assert tt.ones(2).tolist() == [1, 1]


def test_a_wrong_or_missing_token_is_refused(workers):
    address = workers.start().address
    for options in ({"token": "wrong"}, {}, {"insecure": True}):
        with pytest.raises(tt.AuthenticationError, match="TELETENSOR_TOKEN"):
            tt.connect(address, **options)
    with tt.connect(address, token={address.removeprefix("tcp://"): TOKEN}) as cluster:
        assert cluster.devices[0].address == address


def test_knowing_the_workers_public_key_is_not_enough(workers):
    worker = workers.start()
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, client.routing_id = 0, b"r" * 16
        client.curve_serverkey = auth.derive_keys(TOKEN).worker_public
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        client.connect(worker.address)
        client.send(codec.encode(m.Hello(limits.VERSIONS, b"k" * 16, None, 0, 0.0)))
        eventually(lambda: "refused a client" in worker.log())
        assert not client.poll(100)


def test_insecure_must_be_asked_for_at_both_ends(workers):
    worker = workers.start("--insecure", token=False)
    with pytest.raises(tt.AuthenticationError, match="insecure=True"):
        worker.connect()
    with tt.connect(worker.address, insecure=True):
        assert tt.ones(1).item() == 1


def test_nothing_listening():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(tt.ConnectError, match="cannot reach a worker"):
            tt.connect(f"127.0.0.1:{reserved.getsockname()[1]}", token=TOKEN, timeout=0.2)


@pytest.mark.parametrize("address", ["", "host:port", "http://host", "host:70000"])
def test_bad_addresses(address):
    with pytest.raises(ValueError, match="address"):
        tt.connect(address)


def test_a_worker_that_cannot_start_says_why_in_one_line(workers, tmp_path):
    taken = workers.start().address
    for arguments, reason in [
        (["--bind", taken, "--token-file", workers.token_file], "cannot listen on"),
        (["--token-file", tmp_path / "missing"], "cannot get the token"),
        (["--memory-limit", "much"], "is not a size"),
    ]:
        command = [sys.executable, "-m", "teletensor_worker", "--backend", "numpy", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode != 0
        assert reason in done.stderr.splitlines()[-1]
        assert "Traceback" not in done.stderr
