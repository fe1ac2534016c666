"""Forks a real worker for each line of JSON, which saves their imports.

A line is `[log file, album, arguments]`. Each worker prints its process id, and then what any worker
prints. While its album exists, it copies its state dir there before each thing that it does to a
file. Such a copy is what a kill would have left.
"""

import itertools
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import teletensor_worker.backends.cpu.backend
import teletensor_worker.server.daemon  # noqa: F401
from teletensor_worker import cli


def photograph(state_dir, album):
    numbers, copying = itertools.count(), threading.Lock()

    def hook(event, arguments):
        touches = event in ("open", "os.rename", "os.remove") and state_dir in str(arguments[0])
        if touches and album.exists() and copying.acquire(blocking=False):
            shutil.copytree(state_dir, album / f"{next(numbers):05}")
            copying.release()

    sys.addaudithook(hook)


signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if os.fork() == 0:
        log, album, sys.argv[1:] = json.loads(line)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
        if album:
            photograph(sys.argv[sys.argv.index("--state-dir") + 1], Path(album))
        print(os.getpid(), flush=True)
        try:
            cli.main()
        finally:
            print("ended", flush=True)
            os._exit(1)
