"""A GPU worker that keeps the peak of CuPy's pool in a file. Its first argument is that file."""

import sys

import cupy
import numpy as np

from teletensor_worker import cli

peak = np.memmap(sys.argv.pop(1), np.int64)
pool = cupy.get_default_memory_pool()


def allocate(nbytes):
    memory = pool.malloc(nbytes)
    peak[0] = max(peak[0], pool.used_bytes())
    return memory


cupy.cuda.set_allocator(allocate)
raise SystemExit(cli.main())
