"""What this machine can test."""

import functools
import importlib.util
import shutil
import subprocess


@functools.cache
def has_gpu():
    """Asks the driver's tool, since CUDA in the test process would not survive a fork."""
    if not importlib.util.find_spec("cupy") or not shutil.which("nvidia-smi"):
        return False
    return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
