"""Has the C library give freed memory back to the system.

glibc keeps freed blocks of up to 32 MiB for later, and larger ones cannot use the holes between
them. That saves page faults, but the holes count against a container as tensors do.
"""

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From malloc.h.
_LARGEST_KEPT = 4 << 20  # The temporaries of an op that works in blocks are smaller.


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """Other C libraries are left as they are."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_among_threads() -> None:
    """Call it before threads start: `give_back` cannot reach the end of a thread's own heap."""
    if glibc := _glibc():
        glibc.mallopt(_M_ARENA_MAX, 1)


def keep_little() -> None:
    """Larger blocks are then mapped one by one."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)


def give_back() -> None:
    """Returns the pages of the holes that there are now."""
    if glibc := _glibc():
        glibc.malloc_trim(ctypes.c_size_t(0))
