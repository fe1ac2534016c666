"""Forks a real worker for each line of JSON: `[log file, arguments]`. It saves their imports.

Each worker prints its process id, and then what any worker prints.
"""

import json
import os
import signal
import sys

import teletensor_worker.backends.cpu.backend
import teletensor_worker.server.daemon  # noqa: F401
from teletensor_worker import cli

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if os.fork() == 0:
        log, sys.argv[1:] = json.loads(line)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
        print(os.getpid(), flush=True)
        try:
            cli.main()
        finally:
            print("ended", flush=True)
            os._exit(1)
