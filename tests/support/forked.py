"""Starts workers as forks of a process that has imported them, in a tenth of the time."""

import multiprocessing
import os
import runpy
import subprocess
import sys

IS_AVAILABLE = sys.platform == "linux"

_PRELOADED = ["teletensor_worker.cli", "teletensor_worker.backends.cpu.backend", __name__]


def _run(arguments, env, folder, stdout, log_path):
    os.dup2(stdout.fileno(), 1)
    stdout.close()
    with open(log_path, "w") as log:
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class Forked:
    """As much of `subprocess.Popen` as the tests use. `arguments` are those of `python`."""

    def __init__(self, arguments, log_path):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        ours, theirs = context.Pipe(duplex=False)
        with ours, theirs:
            args = arguments, dict(os.environ), os.getcwd()
            self._process = context.Process(target=_run, args=(*args, theirs, log_path))
            self._process.start()
            self.stdout = open(os.dup(ours.fileno()))  # noqa: SIM115
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("the worker", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stdout.close()
        self.wait()
