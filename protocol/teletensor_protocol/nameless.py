"""Memory with no name in any file system, which is gone with the last process that holds it."""

import ctypes
import os
import sys

_CLOSE_ON_EXEC = 1


def nameless_file(nbytes: int) -> int:
    """A descriptor for so many zeros, which take no room until they are used.

    It comes through the C library, since some builds of Python, conda's too, lack `memfd_create`.
    """
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "memfd_create"):
        raise OSError("this system has no memfd_create")
    if (fd := libc.memfd_create(b"teletensor", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    try:
        os.ftruncate(fd, nbytes)
    except BaseException:
        os.close(fd)
        raise
    return int(fd)
