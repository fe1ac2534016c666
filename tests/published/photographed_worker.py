"""The real worker, which copies its state dir before each thing that it does to a file there.

Usage: `photographed_worker.py STATE_DIR ALBUM [ARGUMENTS]`. A copy is what a kill would have left.
"""

import itertools
import shutil
import sys
import threading
from pathlib import Path

from teletensor_worker import cli

STATE_DIR, ALBUM = sys.argv.pop(1), Path(sys.argv.pop(1))
numbers = itertools.count()
copying = threading.Lock()


def photograph(event, arguments):
    touches = event in ("open", "os.rename", "os.remove") and STATE_DIR in str(arguments[0])
    if touches and ALBUM.exists() and copying.acquire(blocking=False):
        shutil.copytree(STATE_DIR, ALBUM / f"{next(numbers):05}")
        copying.release()


sys.addaudithook(photograph)
sys.argv += ["--state-dir", STATE_DIR]
cli.main()
