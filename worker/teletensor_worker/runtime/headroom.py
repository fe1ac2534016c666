"""Keeps an op's scratch memory within what the machine has left.

Linux grants memory that it does not have, and kills the process that then touches it. A few bytes
on the wire can ask NumPy for that much, as by converting an expanded view. With RLIMIT_DATA lowered
the allocation fails instead, and that is a MemoryError for one command. A GPU needs none of this,
since it grants only what it has. On other systems, nothing is capped.
"""

import functools
import mmap
import re
import sys

import numpy as np

try:
    import resource

    _CAN_CAP = sys.platform == "linux"
except ImportError:
    _CAN_CAP = False

# Another thread that meets the cap would abort the process, so some room is always granted. As much
# again is held back, for what the kernel counts against a container besides our own pages.
_MARGIN = 64 << 20
_FREE = re.compile(rb"\n(?:MemAvailable|SwapFree): +(\d+) kB")


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


def _resident_and_mapped() -> tuple[int, int]:
    pages = _read("/proc/self/statm").split()
    return int(pages[1]) * mmap.PAGESIZE, int(pages[5]) * mmap.PAGESIZE


@functools.cache
def _warm_up_blas() -> None:
    """OpenBLAS maps a buffer at its first large product, and exits if it cannot."""
    np.ones((128, 128)) @ np.ones((128, 128))


def available(total_memory: int) -> int:
    """How much more this process can touch. `total_memory` may be a container's limit."""
    room = total_memory
    if sys.platform == "linux":
        machine = sum(map(int, _FREE.findall(_read("/proc/meminfo")))) << 10
        room = min(machine, total_memory - _resident_and_mapped()[0])
    return max(room - _MARGIN, _MARGIN)


class Cap:
    """Until it is lifted, the process can map at most `nbytes` more than it has now."""

    def __init__(self, nbytes: int) -> None:
        if _CAN_CAP:
            _warm_up_blas()
            self._before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            cap = _resident_and_mapped()[1] + nbytes
            if soft == resource.RLIM_INFINITY or cap < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))

    def lift(self) -> None:
        if _CAN_CAP:
            resource.setrlimit(resource.RLIMIT_DATA, self._before)
