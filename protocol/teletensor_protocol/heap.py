"""Makes the C heap fit for a stream of chunks."""

import functools

import numpy as np


@functools.cache
def keep_freed_chunks() -> None:
    """Stops glibc from giving each chunk's pages back, only to fault them in for the next.

    That takes longer than all of a chunk's copies together. glibc keeps up to twice the largest
    block that it has ever freed, if that was under 32 MiB. So it is enough to free one, untouched,
    as any program that works with arrays does sooner or later.
    """
    np.empty(30 << 20, np.uint8)
