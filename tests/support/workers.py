"""Real worker daemons and client programs, as child processes."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil

import teletensor as tt
from tests.support import forked

TOKEN = "a token for tests"
_DAEMON = ("-m", "teletensor_worker")


class Worker:
    def __init__(self, log_path, arguments, env=None, launcher=_DAEMON):
        self._log_path = log_path
        arguments = [*map(str, [*launcher, *arguments])]
        with open(log_path, "w") as log:
            if env is None and "numpy" in arguments and forked.IS_AVAILABLE:
                self.process = forked.Forked(arguments, log_path)
            else:
                options = {"stdout": subprocess.PIPE, "stderr": log, "text": True, "env": env}
                self.process = subprocess.Popen([sys.executable, *arguments], **options)
        self.address = None

    def wait_until_ready(self):
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log()
        self.address = line.split()[-1]

    def log(self):
        return self._log_path.read_text()

    def connect(self, **options):
        return tt.connect(self.address, **{"token": TOKEN} | options)

    def freeze(self):
        freeze(self.process.pid)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        with self.process:
            self.process.kill()


class Workers:
    def __init__(self, folder):
        self._folder = folder
        self._started = []
        self.token_file = folder / "token"
        self.token_file.write_text(TOKEN)

    def start(self, *arguments, backend="numpy", bind="127.0.0.1:0", token=True, **options):
        access = ["--token-file", self.token_file] if token else []
        log_path = self._folder / f"worker{len(self._started)}.log"
        arguments = ["--bind", bind, "--backend", backend, *access, *arguments]
        worker = Worker(log_path, arguments, **options)
        self._started.append(worker)
        worker.wait_until_ready()
        return worker

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for worker in self._started:
            worker.kill()


def run_program(source, *arguments, **options):
    """Runs Python source in a new interpreter, which must end cleanly. Returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def pid_of(local_device):
    children = psutil.Process().children()
    return next(child.pid for child in children if local_device.address in child.cmdline())


def freeze(pid):
    """Waits, because the other threads go on until the one that gets the signal has had a turn."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
