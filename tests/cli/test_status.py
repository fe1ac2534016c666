import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

import teletensor as tt
from teletensor._cli import options
from teletensor_protocol.address import Address
from tests.faults.rig import running, start_rigged
from tests.support.workers import eventually

COMMAND = [sys.executable, "-m", "teletensor"]


@pytest.fixture
def look(teletensor):
    def look(*arguments, status=0):
        ran = teletensor("status", "--json", *arguments)
        assert ran.status == status, ran
        return json.loads(ran.out)["workers"]

    return look


@contextlib.contextmanager
def watching(*arguments, stdout=subprocess.PIPE):
    command = [*COMMAND, "status", "--watch", "--interval", "0.05", *arguments]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_shows_memory_and_clients_but_not_itself(pair, backend, look, teletensor, monkeypatch):
    monkeypatch.setenv("TELETENSOR_WORKERS", f"{pair[0].address}, {pair[1].address}")
    with pair[0].connect() as cluster:
        held = [tt.zeros(256), tt.zeros(768)]
        cluster.synchronize()
        first, second = look()
        table = teletensor("status").out
        del held
    hardware = cluster.devices[0].hardware

    assert first["address"] == pair[0].address
    assert (first["state"], first["backend"], first["hardware"]) == ("up", backend, hardware)
    assert (first["allocated"], first["limit"]) == (4096, 64 << 20)
    (client,) = first["clients"]
    assert f"{client['name']} connected" in pair[0].log()
    assert list(client.values())[1:] == [4096, 2, 0, None]
    assert (second["address"], second["allocated"], second["clients"]) == (pair[1].address, 0, [])

    lines = [" ".join(line.split()) for line in table.splitlines()]
    names = [worker.address.removeprefix("tcp://") for worker in pair]
    assert lines[1].startswith(f"{names[0]} up {hardware} 4 KiB 64 MiB 1 0 ")
    assert lines[2].startswith(f"{names[1]} up {hardware} 0 B 64 MiB 0 0 ")
    assert lines[5:] == [f"{names[0]} {client['name']} 4 KiB 2 0 open"]


def test_closed_frozen_and_foreign_workers_are_down_beside_one_that_is_up(pair, look, teletensor):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{closed.getsockname()[1]}", pair[0].address, pair[1].address]
        pair[0].freeze()
        try:
            seen = look("--timeout", 1, *addresses, status=1)
        finally:
            pair[0].thaw()
    assert [each["state"] for each in seen] == ["down", "down", "up"]
    assert "refused" in seen[0]["error"]
    assert "timed out" in seen[1]["error"]
    assert list(seen[0]) == list(seen[2])

    ran = teletensor("status", "--insecure", pair[0].address)
    assert (ran.status, ran.err) == (1, "teletensor: 1 of 1 workers is down\n")
    assert "wants a token. Set TELETENSOR_TOKEN" in ran.out
    assert ran.out.endswith("and do not pass --insecure\n")


def test_a_wrong_token_is_explained_in_the_shells_terms(pair, look, monkeypatch):
    monkeypatch.setenv("TELETENSOR_TOKEN", "a guess")
    assert "refused the token. Set TELETENSOR_TOKEN" in look(pair[0].address, status=1)[0]["error"]


def test_each_worker_behind_a_name_is_up_or_down_alone(pair, look, monkeypatch):
    look_up, port = socket.getaddrinfo, int(pair[0].address.rpartition(":")[2])

    def getaddrinfo(host, *args, **kwargs):
        listed = ["127.0.0.2", "127.0.0.1"] if host == "pool" else [host]
        return [entry for each in listed for entry in look_up(each, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with socket.socket() as closed:
        closed.bind(("127.0.0.2", port))
        seen = look("--timeout", 1, f"pool:{port}", status=1)
    assert [(each["address"], each["state"]) for each in seen] == [
        (pair[0].address, "up"),
        (f"tcp://127.0.0.2:{port}", "down"),
    ]


def test_a_long_op_a_vanished_client_and_a_restart_as_watch_sees_them(workers, look, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    worker = start_rigged(workers, gate)
    with watching("--json", "--timeout", "1", worker.address) as watch:

        def sees(condition):
            eventually(lambda: condition(json.loads(watch.stdout.readline())["workers"][0]), 60)

        sees(lambda seen: seen["state"] == "up")
        assert look(worker.address)[0]["clients"] == []  # Nor does it count another observer.

        with worker.connect():
            x = -tt.ones(1)
            with open(gate, "wb", buffering=0) as opened:  # So the op has started.
                (seen,) = look("--timeout", 60, worker.address)
                assert (seen["state"], seen["clients"][0]["queued"] > 0) == ("up", True)
                opened.write(b".")
            assert x.item() == -1

        vanish = "import os, teletensor; teletensor.connect(lease=1000); os._exit(0)"
        with running(vanish, worker) as client:
            client.wait()
        sees(lambda seen: any(0 < (c["lease_left"] or 0) <= 1000 for c in seen["clients"] or []))

        worker.kill()
        sees(lambda seen: seen["state"] == "down")
        workers.start(bind=worker.address)
        sees(lambda seen: seen["state"] == "up" and seen["clients"] == [])

        watch.send_signal(signal.SIGINT)
        assert (watch.communicate()[1], watch.returncode) == ("", 130)


def test_a_narrow_terminal_loses_no_column(pair, teletensor, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "40")
    headings, row = teletensor("status", pair[0].address).out.splitlines()[:2]
    assert "UPTIME" in headings
    assert row.startswith(pair[0].address.removeprefix("tcp://"))


def test_a_closed_pipe_ends_it_quietly(pair):
    with watching(pair[0].address) as watch:
        assert any("WORKER" in line for line in watch.stdout)
        watch.stdout.close()
        assert (watch.stderr.read(), watch.wait()) == ("", 141)


def test_watch_redraws_a_terminal_and_gives_the_cursor_back(pair, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with (
        open(ours, "rb", buffering=0) as terminal,
        watching(pair[0].address, stdout=theirs) as watch,
    ):
        os.close(theirs)
        drawn = b""
        while drawn.count(b"WORKER") < 2:
            drawn += terminal.read(4096)
        watch.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while more := terminal.read(4096):
                drawn += more
        assert (watch.stderr.read(), watch.wait()) == ("", 130)
    cursor_up, hide, show = b"\x1b[1A", b"\x1b[?25l", b"\x1b[?25h"
    assert cursor_up in drawn
    assert drawn.rindex(show) > drawn.rindex(hide)


def test_with_no_address_it_looks_at_this_machine_and_starts_nothing(look, refused, monkeypatch):
    assert options.THIS_MACHINE == ("127.0.0.1", 7711)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(options, "THIS_MACHINE", address := Address(*closed.getsockname()))
        (seen,) = look("--timeout", 0.1, status=1)
        assert (seen["address"], seen["state"]) == (str(address), "down")
        assert f"cannot reach a worker at {address}" in refused("var", "name", "--timeout", 0.1)


def test_bad_arguments_get_one_line(refused):
    assert "not an address" in refused("status", "a b", status=2)
    assert "not an address" in refused("var", "name", "--workers", "a b", status=2)
    assert "--timeout: nan is not between" in refused("status", "--timeout", "nan", status=2)
    assert "invalid choice" in refused("stats", status=2)
