"""The real worker, which logs each op that waits for the device: `busy_worker.py [ARGUMENTS]`.

A kernel's second call is made while the GPU spins, until the host tells it to stop. If the GPU gave
up first, the host was waiting for it. A first call may wait, since it loads code and makes plans.
"""

import itertools
import os
import sys

import cupy
import numpy as np

from teletensor_worker import cli
from teletensor_worker.executor.plan import Planner

PATIENCE_NS = int(float(os.environ.get("PATIENCE_SECONDS", "1")) * 1e9)
SPIN = cupy.RawKernel(
    """extern "C" __global__ void spin(volatile int* words, long long patience) {
      long long start, now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      while (!words[0] && now - start < patience);
      words[1] = !words[0];
    }""",
    "spin",
)


def watched(function, description):
    calls = itertools.count(1)

    def call(*args):
        stream = cupy.cuda.get_current_stream()
        if next(calls) != 2 or stream.is_capturing():
            return function(*args)
        pinned = cupy.cuda.alloc_pinned_memory(8)
        words = np.frombuffer(pinned, np.int32, 2)
        words[:] = 0
        SPIN((1,), (1,), (np.uint64(pinned.ptr), np.int64(PATIENCE_NS)))
        try:
            return function(*args)
        finally:
            words[0] = 1
            stream.synchronize()
            if words[1]:
                print("waited:", description, file=sys.stderr, flush=True)

    return call


def watched_kernel(planner, op, outputs, inputs, attrs, make=Planner._kernel):
    kernel = make(planner, op, outputs, inputs, attrs)
    if outputs is None or op.rule.__module__.endswith("lapack"):  # It returns a size, or may wait.
        return kernel
    operands = [(str(x.dtype), x.shape) if hasattr(x, "offset") else str(x) for x in inputs]
    description = f"{op.name} of {operands} with {attrs}"
    launch = kernel.launch and watched(kernel.launch, description)
    return kernel._replace(run=watched(kernel.run, description), launch=launch)


Planner._kernel = watched_kernel
cli.main()
