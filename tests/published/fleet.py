"""CPU workers with state dirs, which start in a moment and come back at the same address."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

import teletensor as tt
from tests.support.workers import eventually, freeze

TIMEOUT = 0.4


@contextlib.contextmanager
def zygote():
    command = [sys.executable, Path(__file__).with_name("zygote.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        yield process


class Member:
    def __init__(self, zygote, folder, album):
        self._zygote, self._album, self._log = zygote, album, folder.with_suffix(".log")
        self.folder, self.address, self.process = folder, "127.0.0.1:0", None
        self.start()

    def start(self, *extra):
        arguments = ["--backend", "numpy", "--insecure", "--bind", self.address]
        arguments += ["--state-dir", self.folder, *extra]
        print(
            json.dumps([self._log, self._album, [*map(str, arguments)]], default=str),
            file=self._zygote.stdin,
        )
        self.process = psutil.Process(int(self._zygote.stdout.readline()))
        line = self._zygote.stdout.readline()
        assert line.startswith("listening on "), self.log()
        self.address = line.split()[-1]

    def log(self):
        return self._log.read_text()

    def kill(self):
        if self.process:
            self.process.kill()
            eventually(lambda: not self.process.is_running())
            self.process = None

    def restart(self, *extra):
        self.kill()
        self.start(*extra)

    def freeze(self):
        freeze(self.process.pid)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def limit_files(self, nbytes=psutil.RLIM_INFINITY):
        """No file may then grow past so many bytes."""
        self.process.rlimit(psutil.RLIMIT_FSIZE, (nbytes, psutil.RLIM_INFINITY))

    def files(self):
        return {path.name: path.stat().st_size for path in self.folder.iterdir()}


class Fleet(contextlib.ExitStack):
    def __init__(self, zygote, folder):
        super().__init__()
        self._zygote, self.folder, self.members = zygote, folder, []

    def start(self, count, album=None):
        for _ in range(count):
            folder = self.folder / f"worker{len(self.members)}"
            self.members.append(member := Member(self._zygote, folder, album))
            self.callback(member.kill)
        return self.members[-count:]

    def album(self):
        """See zygote.py."""
        return self.folder / "album"

    def connect(self, *members, timeout=10, **options):
        addresses = [each.address for each in members or self.members]
        return self.enter_context(tt.connect(*addresses, insecure=True, timeout=timeout, **options))
