"""The real worker, whose builds wait at a gate: `building_worker.py FOLDER [ARGUMENTS]`.

A test makes a named pipe in the folder for each build that it wants to hold up: "neg" and "abs" for
those ops on a CPU, "kernel" for one of ours, "cupy" for one of CuPy's, and "plan" for cuDNN. The
first such build takes it away.
"""

import contextlib
import os
import sys
import threading
from pathlib import Path

from teletensor_protocol.ops import elementwise
from teletensor_worker import cli
from teletensor_worker.backends.aside import aside
from teletensor_worker.ops.registry import implements

FOLDER = Path(sys.argv.pop(1))


def wait_at(name):
    with contextlib.suppress(FileNotFoundError):
        taken = (FOLDER / name).rename(FOLDER / f"{name}.taken")
        taken.read_bytes()


def kind_of_kernel():
    return "kernel" if threading.current_thread().name.startswith("compiler") else "cupy"


def gated(name, function):
    def wait_and_call(*args, **options):
        wait_at(name())
        return function(*args, **options)

    return wait_and_call


def builds_first(row, function):
    @implements(row)
    def run(backend, outputs, x):
        with aside():
            wait_at(row.name)
        outputs[0][...] = function(x)


if "cupy" in sys.argv:
    from cupy_backends.cuda.libs import nvrtc

    from teletensor_worker.backends.cuda.cudnn import Cudnn

    os.environ["XDG_CACHE_HOME"] = os.environ["CUPY_CACHE_DIR"] = str(FOLDER / "cache")
    nvrtc.compileProgram = gated(kind_of_kernel, nvrtc.compileProgram)
    Cudnn._build = gated(lambda: "plan", Cudnn._build)
else:
    builds_first(elementwise.neg, lambda x: -x)
    builds_first(elementwise.abs_, abs)

cli.main()
