"""Large files: how much memory the master needs, and what it shows meanwhile."""

import contextlib
import json
import os
import pty
import shutil
import struct
import sys
import termios

import pytest

import teletensor as tt
from teletensor._files import progress
from tests.support.workers import run_program

LARGE = """
import re, sys
from pathlib import Path
import teletensor as tt

def resident(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

folder = Path(sys.argv[1])
with tt.local(2, backend=sys.argv[2]) as cluster:
    before = resident("VmRSS")
    x = tt.load(folder / "a.safetensors", device=cluster.sharded(1))
    tt.save(x, folder / "a.npz")
    del x
    x = tt.load(folder / "a.npz", name="x", device=cluster.sharded(0))
    print(resident("VmHWM") - before, x.diagonal().sum().item())  # Mapped pages count too.
"""


@pytest.mark.slow
def test_a_file_ten_times_the_masters_memory_loads_and_saves_in_silence(backend, tmp_path):
    side = 10_000
    size, marks = 4 * side * side, range(side - 1, 0, -101)
    header = json.dumps({"x": {"dtype": "I32", "shape": [side, side], "data_offsets": [0, size]}})
    with open(tmp_path / "a.safetensors", "wb") as file:
        start = file.write(struct.pack("<Q", len(header)) + header.encode())
        for at in marks:  # On the diagonal. The rest is a hole.
            file.seek(start + 4 * at * (side + 1))
            file.write(struct.pack("<i", at))
    peak, trace = map(int, run_program(LARGE, tmp_path, backend).split())
    shutil.rmtree(tmp_path)
    print(f"the master's peak grew by {peak >> 20} MiB")
    assert trace == sum(marks)
    assert peak < size / 10


def shown_by(action, monkeypatch, size=(24, 80)):
    """What `action` writes to a standard error that is a terminal."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, size)
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        action()
    shown = b""
    with contextlib.suppress(OSError):  # That is how a terminal ends.
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    return shown.decode()


def test_a_terminal_shows_a_bar_for_long_transfers_only(disk, small_blocks, monkeypatch, capfd):
    x = tt.ones(2500, device=disk.cluster.sharded())

    def save_and_load():
        disk.save(x, "a.npy")
        disk.load("a.npy")

    monkeypatch.setattr(progress, "_LONG_SECONDS", 3600)
    assert shown_by(save_and_load, monkeypatch) == ""
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0)
    for size in ((24, 80), (0, 0)):
        shown = shown_by(save_and_load, monkeypatch, size)
        assert all(words in shown for words in ("save a.npy", "load a.npy", "%|", "/10.0k"))
    save_and_load()
    assert capfd.readouterr() == ("", "")


def test_a_bar_leaves_no_process_or_thread():
    printed = run_program("""
        import multiprocessing, os, pty, sys, threading, psutil
        from teletensor._files.progress import Progress

        multiprocessing.set_start_method("forkserver")  # The default from Python 3.14 on.
        screen, terminal = pty.openpty()
        sys.stderr = open(terminal, "w")
        with Progress("load", 1 << 30) as progress:
            progress.advance(1)
        print(b"load" in os.read(screen, 99), psutil.Process().children(), threading.active_count())
    """)
    assert printed == "True [] 1\n"
